"""What the .NET SDK needs on the wire. A raw worker plays it, as its source reads."""

import json

import pytest
from dapr.ext.workflow._durabletask.internal import protos as pb

from perdure.workflow import SUGGESTION_EVENT
from tests.support.hub import kinds, new_id, only
from tests.support.raw_worker import (
    DELTAS,
    DOTNET,
    DOTNET_1_16,
    continue_as_new,
    finish,
    send_event,
    task,
)
from tests.support.waiting import TIMEOUT_SECONDS


def stalled_once(connect, **sdk):
    """The first turn of a worker that connects after another has stalled the workflow."""
    wrong = connect()
    first = wrong.begin()
    first.answer(task(0))
    wrong.activity().answer()
    wrong.turn().answer(pb.WorkflowAction(workflowVersionNotAvailable={}))
    wrong.reaches(first.instance_id, "STALLED")
    wrong.close()
    return connect(**sdk).turn(first.instance_id)


def test_1_16_is_not_sent_the_event_of_a_stall(connect):
    turn = stalled_once(connect, **DOTNET_1_16)
    assert kinds(turn.past) == ["workflowStarted", "executionStarted", "taskScheduled"]
    assert "executionStalled" in kinds(turn.worker.history(turn.instance_id))
    turn.answer(finish("resumed"))
    assert turn.worker.output(turn.instance_id) == "resumed"


def test_a_delta_counts_only_the_events_that_the_worker_was_given(connect):
    turn = stalled_once(connect, capabilities=[DELTAS], **DOTNET)
    worker, cached = turn.worker, turn.past
    for action_id in (1, 2, 3):
        turn.answer(task(action_id))
        worker.activity().answer()
        turn = worker.turn()
        assert turn.request.cachedHistory.eventCount == len(cached)
        cached += turn.past
    history = worker.history(turn.instance_id)
    assert cached == [event for event in history if not event.HasField("executionStalled")]


def test_1_16_keeps_unread_events_by_sending_them_to_itself(connect):
    worker = connect(**DOTNET_1_16)
    first = worker.begin()
    own = first.instance_id
    worker.raise_event(own, "item", 3)
    unread = [
        send_event(0, own, 1),
        send_event(1, own, {}, SUGGESTION_EVENT),
        send_event(2, own, 2),
    ]
    first.answer(*unread, continue_as_new())

    second = worker.turn(own)
    assert (second.past, kinds(second.new)[:2]) == ([], ["workflowStarted", "executionStarted"])
    assert [json.loads(e.input.value) for e in only(second.new, "eventRaised")] == [1, 2, 3]
    second.answer()
    assert worker.rest() == []


def test_every_turn_has_the_execution_the_clock_and_the_app_that_1_17_reads(connect):
    worker = connect(**DOTNET)
    first = worker.begin()
    first.answer(task(0))
    worker.activity().answer()
    second = worker.turn()

    assert second.request.executionId.value == first.request.executionId.value != ""
    assert second.past[0].timestamp == first.new[0].timestamp
    assert second.past[1].router.sourceAppID


def test_the_sidecar_itself_enforces_suspend_and_terminate(connect):
    """1.17 runs on past either, unless it is the last event of a turn."""
    worker = connect(**DOTNET)
    for stop, status in ((worker.suspend, "SUSPENDED"), (worker.terminate, "TERMINATED")):
        turn = worker.begin()
        stop(turn.instance_id)
        turn.answer(task(0))
        assert worker.rest() == []
        assert worker.status(turn.instance_id) == status


@pytest.mark.parametrize("method", ["WaitForInstanceStart", "WaitForInstanceCompletion"])
def test_a_wait_and_a_stream_get_their_headers_at_once(connect, method):
    worker = connect(**DOTNET_1_16)
    assert worker.headers() is not None
    request = pb.GetInstanceRequest(instanceId=new_id())
    # Python's unary call shows its headers only together with its reply.
    wait = worker.channel.unary_stream(f"/TaskHubSidecarService/{method}")
    call = wait(request.SerializeToString(), timeout=TIMEOUT_SECONDS)
    call.initial_metadata()
    assert not call.done()
    call.cancel()
