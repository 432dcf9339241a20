"""Fires the timers and activity timeouts that are due, whether or not their reminder has."""

from perdure.instants import Instant
from perdure_sidecar.core import deliveries
from perdure_sidecar.core.draft import Draft
from perdure_sidecar.core.messages import new_event


def is_due(draft: Draft) -> bool:
    """Whether `catch_up` may have anything to do. It is cheap enough to ask before every change."""
    alarm = draft.base.owed.alarm if draft.base else None
    return alarm is not None and alarm.at <= draft.clock


def catch_up(draft: Draft, not_before: Instant = 0) -> None:
    """Puts the timers and timeouts that are due in the inbox, each dated to when it was due.

    It comes before any other change, so a deadline does not depend on when its reminder fires.
    """
    now = draft.clock
    while (first := draft.ledger.first_timer()) and first[0].fire_at <= now:
        timer, timer_id = first
        event = new_event(max(timer.fire_at, not_before))
        event.timerFired.timerId = timer_id
        event.timerFired.fireAt.seconds = timer.seconds
        event.timerFired.fireAt.nanos = timer.nanos
        draft.enqueue(event)
    if draft.header.deadlines:
        _lift_those_met(draft)
        for event in deliveries.overdue(draft, now):
            draft.enqueue(event)


def _lift_those_met(draft: Draft) -> None:
    """An outcome that was accepted in time has met its deadline, however late it is stored."""
    for key, result in draft.accepted.items():
        if key in draft.ledger.activities:
            entry = deliveries.entry_of(draft, key)
            if not deliveries.is_overdue(draft, entry, result.accepted_at):
                draft.header.deadlines.pop(entry, None)
