"""Whatever order the reports of hand-overs come in, only a loss alone stalls an activity."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as some

from perdure.instants import after
from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb
from perdure.wire.deliveries_pb2 import Deliveries, HandOver
from perdure_sidecar.core import deliveries, hand_overs, repairs
from perdure_sidecar.core.policy import ActivityPolicy, Policy
from perdure_sidecar.core.records import Status
from tests.core import driver as do

reports = some.builds(
    Deliveries, lost=some.integers(0, 6), out=some.booleans(), alone=some.booleans()
)


def with_an_activity(**policy):
    core = do.Core(activity_policies=(ActivityPolicy("*", **policy),))
    core.apply(do.start())
    core.answer(do.activity(1))
    return core, next(iter(core["w"].ledger.activities))


def report(core, key, state, deadline=0):
    hand_over = HandOver(
        execution_id=key.execution_id, task_id=key.task_id, deliveries=state, deadline=deadline
    )
    return core.change("w", lambda draft: hand_overs.note_activity(draft, hand_over))


@settings(max_examples=200, derandomize=True, deadline=None)
@given(some.lists(reports, max_size=8), some.integers(1, 5))
def test_the_count_never_falls_and_a_stall_needs_the_limit_and_a_run_alone(states, limit):
    core, key = with_an_activity(max_deliveries=limit)
    count = 0
    for number, state in enumerate(states):
        may_go = report(core, key, state)
        record = deliveries.of_activity(core.restored("w"), key)
        assert record.lost >= count
        count = record.lost
        assert may_go == (core.status() == Status.RUNNING)
        if not may_go:
            assert count >= limit
            assert any(earlier.alone for earlier in states[: number + 1])


@settings(max_examples=50, derandomize=True, deadline=None)
@given(some.lists(reports, max_size=4), some.booleans())
def test_an_outcome_leaves_no_record_and_no_deadline_behind(states, by_hand):
    core, key = with_an_activity(max_deliveries=2)
    details = set(core["w"].details)
    for state in states:
        report(core, key, state, deadline=after(core.now, 60))
    if by_hand:
        core.change("w", lambda draft: repairs.resolve(draft, st.Resolve(task_id=1)))
    else:
        core.apply(do.result(key))
    core.answer()

    stored = core.restored("w")
    assert (set(stored.details), stored.owed.alarm, core.status()) == (
        details,
        None,
        Status.RUNNING,
    )


@pytest.mark.parametrize(("seconds", "outcome"), [(9, "taskCompleted"), (11, "taskFailed")])
def test_an_answer_is_judged_by_its_deadline_even_if_no_alarm_has_fired(seconds, outcome):
    core, key = with_an_activity()
    report(core, key, Deliveries(out=True), deadline=after(core.now, 10))
    core.now = after(core.now, seconds)
    core.apply(do.result(key))

    [event] = map(pb.HistoryEvent.FromString, core["w"].inbox.values())
    assert event.WhichOneof("eventType") == outcome


def test_each_field_comes_from_the_first_policy_that_matches_and_sets_it():
    entries = (
        ActivityPolicy("charge*", timeout=5),
        ActivityPolicy("ship", timeout=1, max_deliveries=1),
        ActivityPolicy("*", timeout=60, on_missing="stall"),
    )
    policy = Policy("orders", activity_policies=entries)
    assert policy.for_activity("charge_card") == ActivityPolicy("charge_card", 5, None, "stall")
    assert policy.for_activity("Charge").timeout == 60
