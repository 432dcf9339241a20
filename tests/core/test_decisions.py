"""The rules whose breaking would lose or double something, one at a time."""

import pytest

from perdure.instants import after
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core import room
from perdure_sidecar.core.errors import Unavailable
from perdure_sidecar.core.owed import owed
from perdure_sidecar.core.records import Section, Status
from perdure_sidecar.core.turn import Verdict
from tests.core import driver as do


@pytest.fixture
def core():
    core = do.Core(retention={Status.COMPLETED: 10})
    core.apply(do.start())
    return core


def inbox(core, instance_id="w"):
    return [pb.HistoryEvent.FromString(raw) for raw in core[instance_id].inbox.values()]


def test_a_turn_writes_only_what_it_adds(core):
    sizes = []
    for step in range(1, 100):
        core.answer(do.activity(step))
        sizes.append(sum(len(data) for *_, data in core.writes[-1].put))
        core.apply(do.result((core["w"].execution_id, step)))
    assert len(set(sizes[1:])) == 1


def test_a_thousand_actions_are_one_entry_of_one_write(core):
    core.answer(*map(do.activity, range(1000)))
    assert [section for section, *_ in core.writes[1].put] == [Section.HISTORY]
    assert len(owed(core.restored("w")).activities) == 1000


def test_the_first_outcome_stands(core):
    core.answer(do.activity(1))
    key = core["w"].execution_id, 1
    core.apply(do.result(key, "first"))
    core.apply(do.result(key, "second"))
    assert [event.taskCompleted.result.value for event in inbox(core)] == ['"first"']


def test_an_outcome_of_an_earlier_execution_settles_only_its_straggler(core):
    core.answer(do.activity(1))
    earlier = core["w"].execution_id, 1
    core.answer(do.finish("CONTINUED_AS_NEW"))
    core.answer(do.activity(1))
    current = core["w"].execution_id, 1
    assert list(owed(core["w"]).activities) == [earlier, current]
    core.apply(do.result(earlier))
    assert (list(owed(core["w"]).activities), inbox(core)) == ([current], [])


@pytest.mark.parametrize("overtaking", [do.suspend, do.terminate, lambda: do.purge(force=True)])
def test_an_overtaken_turn_writes_nothing(core, overtaking):
    prepared = core.prepare()
    core.apply(overtaking())
    writes = len(core.writes)
    assert core.answer(do.activity(1), to=prepared) is Verdict.SUPERSEDED
    assert len(core.writes) == writes


@pytest.mark.parametrize("ids", [[1], [2, 2]])
def test_an_answer_that_repeats_a_step_writes_nothing(core, ids):
    core.answer(do.activity(1))
    assert core.answer(*map(do.activity, ids)) is Verdict.STALE
    assert len(core.writes) == 2


def test_an_event_raised_during_the_last_turn_reaches_the_next_execution(core):
    prepared = core.prepare()
    core.apply(do.event("late"))
    core.answer(do.finish("CONTINUED_AS_NEW"), to=prepared)
    assert [event.eventRaised.name for event in inbox(core)] == ["", "late"]


def test_timers_fire_in_order_of_time_and_not_a_microsecond_early(core):
    core.answer(do.timer(1, after(core.now, 5)), do.timer(2, after(core.now, 4)))
    core.wait(3.999999)
    assert inbox(core) == []
    core.wait(2)
    assert [event.timerFired.timerId for event in inbox(core)] == [2, 1]
    assert owed(core["w"]).alarm is None


def test_a_notice_outlives_retention_and_the_reuse_of_its_senders_id(core):
    core.answer(do.child(1, "c"))
    core.deliver("w")
    core.answer(do.finish(), instance_id="c")
    core.wait(10, "c")
    assert core.status("c") == Status.PURGED
    core.apply(do.start(), "c")
    core.deliver("c")
    assert [event.WhichOneof("eventType") for event in inbox(core)] == [
        "childWorkflowInstanceCompleted"
    ]


def test_a_parents_terminate_spares_a_stranger_that_took_its_childs_id(core):
    core.answer(do.child(1, "c"))
    core.deliver("w")
    core.apply(do.terminate(), "c")
    core.apply(do.start(), "c")
    core.apply(do.terminate())
    core.deliver("w")
    assert core.status("c") == Status.PENDING


def test_a_full_inbox_refuses_an_event_and_leaves_no_receipt(core, monkeypatch):
    monkeypatch.setattr(room, "MAX_INBOX_EVENTS", 1)
    raised = core.with_receipt(do.event(), "e")
    with pytest.raises(Unavailable, match="unread events"):
        core.apply(raised)
    core.answer()
    core.apply(raised)
    assert len(inbox(core)) == 1


def test_a_terminate_for_one_workflow_reaches_its_next_generation_and_spares_the_ids_reuse(core):
    command = do.terminate()
    command.terminate.only_execution = core["w"].execution_id
    core.answer(do.finish("CONTINUED_AS_NEW"))
    assert core.apply(command).error == ""
    assert core.status() == Status.TERMINATED
    core.apply(do.start())
    assert core.apply(command).error == "NoSuchInstance"
    assert core.status() == Status.PENDING
