"""One instance is left at each stage of its life, and then the sidecar is killed."""

from datetime import UTC, datetime, timedelta

import pytest

from tests.support.hub import Hub, kinds, new_id, only
from tests.support.raw_worker import RawWorker, Turn, child, finish, task, timer
from tests.support.waiting import eventually


@pytest.mark.parametrize("flip", [False, True], ids=["same gate", "gate flipped"])
def test_everything_acknowledged_or_committed_is_picked_up(sidecar, flip):
    with RawWorker(sidecar.grpc_address) as worker:
        # A result that is in the inbox and not yet in history.
        suspended = worker.begin()
        suspended.answer(task(1))
        activity = worker.activity()
        worker.suspend(suspended.instance_id)
        commits = sidecar.metric("state_commit_count")
        activity.answer("stored")
        eventually(lambda: sidecar.metric("state_commit_count") > commits)

        working = worker.begin()
        working.answer(task(1))
        running_activity = worker.activity()

        parent, child_id = worker.begin(), new_id()
        parent.answer(child(1, child_id))
        worker.turn(child_id)

        signalled = worker.begin()
        signalled.answer()
        worker.reaches(signalled.instance_id, "RUNNING")
        sleeping = worker.begin()
        worker.raise_event(signalled.instance_id, "paid")
        sleeping.answer(timer(1, 0.5))
        worker.reaches(sleeping.instance_id, "RUNNING")
        soon = datetime.now(UTC) + timedelta(seconds=0.5)
        scheduled = worker.start("scripted", scheduledStartTimestamp=soon)
        sidecar.kill()

    sidecar.fast_path ^= flip
    sidecar.start()
    with Hub(sidecar.grpc_address) as hub:
        assert hub.status(suspended.instance_id) == "SUSPENDED"
        hub.resume(suspended.instance_id)
        # The worker that outlived the sidecar delivers its result to the new one.
        running_activity.answer("late", via=hub)

    with RawWorker(sidecar.grpc_address) as worker:
        woken_by, activities = {}, []
        while len(woken_by) < 7:
            item = worker.take()
            if isinstance(item, Turn):
                woken_by[item.instance_id] = kinds(item.new)[1:]
                item.answer(finish())
            else:
                activities.append(item.instance_id)
        assert worker.rest() == []
        assert woken_by == {
            suspended.instance_id: ["taskCompleted"],
            working.instance_id: ["taskCompleted"],
            child_id: ["executionStarted"],
            parent.instance_id: ["childWorkflowInstanceCompleted"],
            signalled.instance_id: ["eventRaised"],
            sleeping.instance_id: ["timerFired"],
            scheduled: ["executionStarted"],
        }
        assert suspended.instance_id not in activities
        [late] = only(worker.history(working.instance_id), "taskCompleted")
        assert late.result.value == '"late"'
