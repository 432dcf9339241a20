"""`sendEvent`, which only the .NET and Java SDKs have."""

import json

import pytest

from tests.support.hub import kinds, new_id, only
from tests.support.raw_worker import (
    DOTNET,
    JAVA,
    child,
    continue_as_new,
    finish,
    send_event,
    task,
)
from tests.support.waiting import eventually


def values(events):
    return [json.loads(raised.input.value) for raised in only(events, "eventRaised")]


def waiting(worker):
    turn = worker.begin()
    turn.answer()
    worker.reaches(turn.instance_id, "RUNNING")
    return turn.instance_id


def received(worker, instance_id, count):
    """Answers every turn with nothing, until the instance has had that many events."""
    seen = []
    while len(seen) < count:
        (turn := worker.turn()).answer()
        seen += values(turn.new) if turn.instance_id == instance_id else []
    return seen


@pytest.mark.parametrize("ending", [[], [finish()], [continue_as_new()]], ids=["on", "end", "new"])
def test_events_reach_another_instance_once_and_in_order(connect, ending):
    worker = connect(**DOTNET)
    target = waiting(worker)
    worker.begin().answer(*(send_event(n, target, n) for n in range(8)), *ending)

    assert received(worker, target, 8) == list(range(8))
    assert worker.rest() == []
    assert values(worker.history(target)) == list(range(8))


def test_dotnet_is_sent_the_record_of_an_event_that_it_sent_to_itself(connect):
    worker = connect(**DOTNET)
    first = worker.begin()
    first.answer(send_event(0, first.instance_id, "note"))

    second = worker.turn()
    sent = second.past[-1]
    assert (sent.eventId, sent.eventSent.instanceId) == (0, first.instance_id)
    assert values(second.new) == ["note"]


def test_java_asks_again_in_every_turn_and_is_never_shown_the_record(connect, hub):
    worker = connect(**JAVA)
    turn = worker.begin()
    own = turn.instance_id
    for step in (1, 2, 3):
        turn.answer(send_event(0, own, "once"), task(step))
        while (item := worker.take()).__class__ is turn.__class__:
            item.answer(send_event(0, own, "once"))
        item.answer()
        while "taskCompleted" not in kinds((turn := worker.turn()).new):
            turn.answer(send_event(0, own, "once"))
        assert "eventSent" not in kinds(turn.past)
    assert worker.history(own) == turn.past
    turn.answer(send_event(0, own, "once"), finish())

    hub.finished(own)
    history = hub.history(own)
    assert (len(only(history, "eventSent")), values(history)) == (1, ["once"])


def test_an_event_follows_the_start_of_the_child_that_it_is_for(connect):
    worker, child_id = connect(**DOTNET), new_id()
    worker.begin().answer(child(0, child_id), send_event(1, child_id, "hello"))
    assert received(worker, child_id, 1) == ["hello"]


def test_an_event_for_a_missing_or_finished_instance_is_dropped(connect, bare):
    worker = connect(**DOTNET)
    (done := worker.begin()).answer(finish())
    worker.finished(done.instance_id)
    sender, missing = worker.begin(), new_id()
    sender.answer(send_event(0, done.instance_id, 1), send_event(1, missing, 2), finish("sent"))

    assert worker.output(sender.instance_id) == "sent"
    eventually(lambda: missing in bare.logs)
    assert worker.rest() == []
    assert (worker.status(missing), values(worker.history(done.instance_id))) == (None, [])
