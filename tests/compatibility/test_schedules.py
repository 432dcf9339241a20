"""The first release has no schedules. After a rollback it must say so, and leave them whole."""

import json
from datetime import UTC, datetime, timedelta

from tests.compatibility.trees import program_of, released_tree
from tests.support.http import call
from tests.support.sidecar import PERDURE, Sidecar
from tests.support.waiting import eventually


def ask(sidecar, route, **body):
    sent = (json.dumps(body), {"Content-Type": "application/json"}) if body else ()
    reply = call(sidecar.http_port, "POST" if body else "GET", f"/perdure/v1/{route}", *sent)
    assert reply.status == 200, reply
    return reply.body


def run_ids(sidecar):
    return sorted(row["id"] for row in ask(sidecar, "instances?limit=1000")["instances"])


def test_a_schedule_waits_out_a_rollback_and_then_catches_up(tmp_path):
    with Sidecar(tmp_path) as sidecar:
        ask(sidecar, "create-schedule", name="tick", workflow="w", cron="@every 1s")
        eventually(lambda: run_ids(sidecar))
        sidecar.kill()

        sidecar.program = program_of(released_tree())
        sidecar.start()
        eventually(lambda: "is stored in format 2" in sidecar.logs)
        assert all(run_id.startswith("tick_") for run_id in run_ids(sidecar))
        rolled_back_until = datetime.now(UTC)
        sidecar.kill()

        sidecar.program = PERDURE
        sidecar.start()

        def due_times():
            stamps = (run_id.rpartition("_")[2] for run_id in run_ids(sidecar))
            return list(map(datetime.fromisoformat, stamps))

        eventually(lambda: due_times()[-1] > rolled_back_until)
        times = due_times()
        assert times == [times[0] + timedelta(seconds=n) for n in range(len(times))]
