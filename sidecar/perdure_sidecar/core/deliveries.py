"""Counts the hand-overs of work that ended with the worker lost, and keeps activities' deadlines.

A first hand-over writes nothing. Once one has been lost, or may have been because the instance has
a new owner, each later one is committed before it happens. The count therefore grows even if the
work kills the sidecar together with its worker.
"""

from contextlib import suppress

from google.protobuf.message import DecodeError

from perdure.instants import Instant
from perdure.wire import taskhub_pb2 as pb
from perdure.wire.deliveries_pb2 import Deliveries
from perdure_sidecar.core import delivery_keys, outcomes
from perdure_sidecar.core.draft import Draft
from perdure_sidecar.core.instance import Instance
from perdure_sidecar.core.ledger import TaskKey
from perdure_sidecar.core.policy import DEFAULT_MAX_DELIVERIES, Policy

SUSPECT_AFTER = 2
"""Work that has been lost this often is a suspect, and goes to a worker alone."""
LONGEST_BACKOFF = 30
"""As a multiple of the first."""


def stored(state: Instance | Draft, entry: int) -> Deliveries | None:
    """A record that cannot be decoded only loses a count, so it does not damage the instance."""
    if entry in state.details:
        with suppress(DecodeError):
            return Deliveries.FromString(state.details[entry])
    return None


def entry_of(state: Instance | Draft, key: TaskKey) -> int:
    return delivery_keys.of_task(key.task_id, state.ledger.activities[key])


def of_activity(state: Instance | Draft, key: TaskKey) -> Deliveries | None:
    return stored(state, entry_of(state, key))


def forget(draft: Draft, entry: int) -> None:
    draft.set_detail(entry, None)
    draft.header.deadlines.pop(entry, None)


def follow_straggler(draft: Draft, key: TaskKey) -> None:
    """Moves the record of an activity that has just become a straggler."""
    own = delivery_keys.of_task_id(key.task_id)
    if own in draft.details:
        draft.set_detail(entry_of(draft, key), draft.details[own])
        forget(draft, own)


def limit_for(policy: Policy, name: str) -> int:
    return policy.for_activity(name).max_deliveries or DEFAULT_MAX_DELIVERIES


def before_next(record: Deliveries) -> Deliveries:
    """The record as it stands when the work has to go out again, so an open hand-over was lost."""
    past = Deliveries()
    past.CopyFrom(record)
    past.lost, past.out = record.lost + record.out, False
    return past


def backoff(past: Deliveries, limit: int) -> int | None:
    """How many periods a suspect waits before it goes out alone. None if it is no suspect."""
    threshold = max(1, min(SUSPECT_AFTER, limit - 1))
    if past.lost < threshold:
        return None
    # The likeliest cause must reach the restarted worker before the work that it interrupted.
    return 0 if past.newest else min(LONGEST_BACKOFF, 1 << min(past.lost - threshold, 5))


def is_exhausted(known: Deliveries | None, report: Deliveries, limit: int) -> bool:
    """Whether the report reveals a loss, of work that ran alone, that reaches the limit."""
    if report.lost < limit or (known is not None and report.lost <= known.lost):
        return False
    if report.out:  # A new hand-over, so the one before it ended unseen.
        return known is not None and known.out and known.alone
    return report.alone


def is_overdue(draft: Draft, entry: int, at: Instant) -> bool:
    return draft.header.deadlines.get(entry, at + 1) <= at


def overdue(draft: Draft, until: Instant) -> list[pb.HistoryEvent]:
    """Times out the activities whose deadline is not after `until`.

    Returns the failures of the execution's own activities, which the caller puts in the inbox.
    """
    due = {entry: at for entry, at in draft.header.deadlines.items() if at <= until}
    if not due:
        return []
    events = []
    for key, task in list(draft.ledger.activities.items()):
        if (at := due.get(entry_of(draft, key))) is None:
            continue
        answer = outcomes.timed_out(draft.id, key.task_id, task.name)
        event = outcomes.outcome_event(task, answer, at)
        if task.outbox_number is None:
            events.append((at, event))
        else:
            outcomes.end_straggler(draft, key, event)
    for entry in sorted(due):
        forget(draft, entry)
    return [event for _, event in sorted(events, key=lambda pair: pair[0])]
