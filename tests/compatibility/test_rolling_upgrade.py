"""A cluster goes from the release to the working tree and back, one process at a time, under load.

Schedulers go first in both directions, so each version of the scheduler serves each version of the
sidecar. Two sidecars take the fast path and one the default path, so the versions meet on both.
"""

from contextlib import ExitStack

import pytest

from tests.compatibility import trees
from tests.compatibility.load import Load
from tests.compatibility.trees import WORKING_TREE, program_of, released_tree, tree_of
from tests.support.cluster import Cluster, await_even_placement, start_together
from tests.support.http import call
from tests.support.waiting import eventually

SETTINGS = {
    # Long enough, even on a busy machine, that no activity has to run twice.
    "flags": ["--dapr-graceful-shutdown-seconds=30"],
    # Under limits, sidecars get permits from the schedulers and delegate activities to each other.
    "features": ["WorkflowsFastPathWithLimits"],
    "workflow": {
        "maxConcurrentActivityInvocations": 1,
        "globalMaxConcurrentActivityInvocations": 12,
    },
}


def replace(process, tree):
    assert tree_of(process) != tree
    assert process.stop() == 0
    process.program = program_of(tree)
    process.start()
    assert tree_of(process) == tree


def check_that_old_replicas_are_named(sidecars):
    new = [each for each in sidecars if tree_of(each) == WORKING_TREE]

    def named_by(sidecar):
        unanswered = call(sidecar.http_port, "GET", "/perdure/v1/limits").body["unanswered"]
        return sum("older release" in each["problem"] for each in unanswered)

    eventually(lambda: all(named_by(each) == len(sidecars) - len(new) for each in new))


def roll(cluster, load, tree):
    for scheduler in cluster.schedulers:
        load.add_ledger_entry()
        replace(scheduler, tree)
        load.await_progress()
    for sidecar in cluster.sidecars:
        with load.without(sidecar):
            replace(sidecar, tree)
        await_even_placement(cluster.sidecars)
        check_that_old_replicas_are_named(cluster.sidecars)
        load.add_ledger_entry()
        load.await_progress()


@pytest.mark.timeout(600)
def test_no_workflow_is_lost_doubled_or_stuck_by_an_upgrade_and_a_rollback(tmp_path):
    release = released_tree()
    with ExitStack() as stack:
        cluster = Cluster(tmp_path, schedulers=2, tls=True, program=program_of(release))
        stack.enter_context(cluster)
        for fast_path in (True, False, True):
            stack.push(cluster.sidecar(fast_path=fast_path, **SETTINGS))
        start_together(cluster.sidecars)
        assert {tree_of(each) for each in (*cluster.schedulers, *cluster.sidecars)} == {release}
        load = stack.enter_context(Load(cluster.sidecars))
        load.start()

        roll(cluster, load, WORKING_TREE)
        roll(cluster, load, release)

        load.finish_and_audit()


def test_a_clone_that_lacks_the_release_is_told_how_to_get_it(tmp_path, monkeypatch):
    monkeypatch.setenv("PERDURE_TEST_CACHE", str(tmp_path))
    monkeypatch.setattr(trees, "RELEASE", "1" * 40)
    with pytest.raises(RuntimeError, match="git fetch --unshallow"):
        released_tree()
