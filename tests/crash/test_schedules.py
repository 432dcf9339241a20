"""A schedule on each real store, and in a cluster, while every sidecar is killed."""

from datetime import datetime, timedelta

import pytest

from tests.compatibility.test_schedules import ask, run_ids
from tests.support.deployment import LAYOUTS
from tests.support.scale import sized
from tests.support.waiting import eventually

RUNS = 8


@pytest.mark.parametrize("layout", sized(usual=["redis-fast"], full=LAYOUTS))
def test_each_due_time_has_one_run_after_a_kill(pool, tmp_path, layout):
    with LAYOUTS[layout](tmp_path) as deployment:
        first, last = deployment.sidecars[0], deployment.sidecars[-1]
        ask(first, "create-schedule", name="tick", workflow="w", cron="@every 1s", repeats=RUNS)
        eventually(lambda: run_ids(last))
        deployment.restart()
        eventually(lambda: len(run_ids(last)) == RUNS)

        times = [datetime.fromisoformat(run_id.rpartition("_")[2]) for run_id in run_ids(last)]
        assert times == [times[0] + timedelta(seconds=n) for n in range(RUNS)]
        [listed] = ask(last, "schedules")["schedules"]
        assert (listed["status"], listed["runs"], listed["refused"]) == ("COMPLETED", RUNS, 0)
        assert sum(ask(last, "counts")["byStatus"].values()) == RUNS
        ask(last, "delete-schedule", name="tick")
        assert ask(first, "schedules")["schedules"] == []
