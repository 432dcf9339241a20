"""A cluster goes from the release to the working tree and back, one process at a time, under load.

Schedulers go first in both directions, so each version of the scheduler serves each version of the
sidecar. One app takes the default path, and the other the fast path.
"""

from contextlib import ExitStack

import pytest

from tests.compatibility import trees
from tests.compatibility.load import Load
from tests.compatibility.trees import WORKING_TREE, program_of, released_tree, tree_of
from tests.support.cluster import Cluster, await_even_placement, start_together
from tests.support.deployment import Deployment

GRACE = "--dapr-graceful-shutdown-seconds=30"
"""Long enough, even on a busy machine, that no activity has to run twice."""


def replace(process, tree):
    assert tree_of(process) != tree
    assert process.stop() == 0
    process.program = program_of(tree)
    process.start()
    assert tree_of(process) == tree


def roll(cluster, loads, tree):
    for scheduler in cluster.schedulers:
        for load in loads:
            load.add_ledger_entry()
        replace(scheduler, tree)
        for load in loads:
            load.await_progress()
    for load in loads:
        for sidecar in load.sidecars:
            load.add_ledger_entry()
            with load.without(sidecar):
                replace(sidecar, tree)
            Deployment([sidecar]).await_workers(1)
            await_even_placement(load.sidecars)
            load.await_progress()


@pytest.mark.timeout(600)
def test_no_workflow_is_lost_doubled_or_stuck_by_an_upgrade_and_a_rollback(tmp_path):
    release = released_tree()
    with ExitStack() as stack:
        cluster = stack.enter_context(
            Cluster(tmp_path, schedulers=2, tls=True, program=program_of(release))
        )
        loads = []
        for app_id in ("default", "fast"):
            settings = {"app_id": app_id, "fast_path": app_id == "fast", "flags": [GRACE]}
            sidecars = [stack.push(cluster.sidecar(**settings)) for _ in range(2)]
            loads.append(stack.enter_context(Load(sidecars)))
        start_together(cluster.sidecars)
        assert {tree_of(each) for each in (*cluster.schedulers, *cluster.sidecars)} == {release}
        for load in loads:
            load.connect_workers()
            await_even_placement(load.sidecars)
            load.start()

        roll(cluster, loads, WORKING_TREE)
        roll(cluster, loads, release)

        for load in loads:
            load.finish_and_audit()


def test_a_clone_that_lacks_the_release_is_told_how_to_get_it(tmp_path, monkeypatch):
    monkeypatch.setenv("PERDURE_TEST_CACHE", str(tmp_path))
    monkeypatch.setattr(trees, "RELEASE", "1" * 40)
    with pytest.raises(RuntimeError, match="git fetch --unshallow"):
        released_tree()
