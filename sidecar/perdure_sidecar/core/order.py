"""Chooses what a turn takes: the earliest of the things that have happened to an instance.

Every event carries the time at which it happened, by the instance's clock: when the owner accepted
it or, for a timer or a timeout, when it was due. `Draft` keeps the inbox in that order, and
`deadlines.catch_up` puts whatever has come due into it before anything else is decided.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from perdure.instants import Instant, from_timestamp
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core import sizes
from perdure_sidecar.core.draft import Draft
from perdure_sidecar.core.instance import Instance
from perdure_sidecar.core.ledger import TaskKey
from perdure_sidecar.core.messages import set_time, time_of
from perdure_sidecar.core.policy import Policy
from perdure_sidecar.core.sdks import ReceiveLimit
from perdure_sidecar.core.sizes import Size

MAX_EVENTS_PER_TURN = 1000
MAX_FOLDED_PER_TURN = 128
MAX_BYTES_PER_TURN = 16 << 20
SHARE_OF_ROOM = 1 / 4
"""A turn fills at most this share of the room that history has left, so that a workflow with a
backlog gets its chances to continue as new. A turn always takes one event, whatever its size."""
FIRST_RAISED_EVENTS = 8
"""After a continue-as-new, a turn takes this many raised events, or as many as history has events.
What a generation leaves unread is then in proportion to what it reads, whatever the backlog."""


class _News(NamedTuple):
    """An event that waits for a turn. `source` is its inbox number, or its task if it is folded."""

    at: Instant
    source: int | TaskKey
    raw: bytes
    event: pb.HistoryEvent


def may_fold(instance: Instance, outcome: bytes) -> bool:
    """An outcome that came after an alarm was due goes through the inbox, behind what that does."""
    alarm = instance.owed.alarm
    return alarm is None or time_of(outcome) < alarm.at


def earliest(
    instance: Instance, folded: Mapping[TaskKey, bytes], policy: Policy, limit: ReceiveLimit
) -> tuple[tuple[int | TaskKey, ...], Instant, Size]:
    """The sources of the next turn's events in order, the time of the last, and the turn's size."""
    size = past = sizes.of_past(instance)
    if len(instance.inbox) + len(folded) == 1:  # Nearly every turn, so it is kept cheap.
        [(source, raw)] = (folded or instance.inbox).items()
        return (source,), time_of(raw), sizes.with_event(past, raw, policy)
    taken: list[_News] = []
    raised: set[str] = set()
    folds, events, most_events = 0, 0, MAX_EVENTS_PER_TURN
    if instance.header.generations.earlier:
        most_events = max(FIRST_RAISED_EVENTS, instance.history.length)
    for news in _merged(instance, folded):
        grown = sizes.with_event(size, news.raw, policy)
        folds += isinstance(news.source, TaskKey)
        events += news.event.HasField("eventRaised")
        if taken and (
            len(taken) == MAX_EVENTS_PER_TURN
            or folds > MAX_FOLDED_PER_TURN
            or events > most_events
            or _is_too_much(past, grown, policy, limit)
            or _may_be_cancelled(instance, news.event, raised)
        ):
            break
        if news.event.HasField("eventRaised"):
            raised.add(news.event.eventRaised.name.casefold())
        taken.append(news)
        size = grown
    return tuple(news.source for news in taken), taken[-1].at if taken else 0, size


def record(draft: Draft, news: Iterable[bytes]) -> None:
    """Adds a turn's events to history, and drops the timeouts of the waits that they have ended.

    Had the turn been on time, those would never have fired. The Go SDK would take one for the
    timeout of the next wait for the same name.
    """
    for raw in news:
        cancelled = draft.record(pb.HistoryEvent.FromString(raw), raw)
        if cancelled is not None and cancelled in draft.backlog.fired:
            draft.dequeue(draft.backlog.fired[cancelled])


def date_carried_over(draft: Draft, carried: Sequence[pb.HistoryEvent]) -> None:
    """Gives unread events their times back, by which the next generation gets them in order.

    SDKs return them grouped by name, and most drop their times. A workflow reads the events of one
    name in order, so the unread ones are the last of that name in history.
    """
    if not carried:
        return
    unread = _by_name(sorted(carried, key=lambda event: from_timestamp(event.timestamp)))
    recorded = _by_name(map(pb.HistoryEvent.FromString, draft.raw_history()))
    for name, events in unread.items():
        for event, original in zip(reversed(events), reversed(recorded[name]), strict=False):
            event.timestamp.CopyFrom(original.timestamp)
    for event in carried:  # A time that a worker made up must not move the instance's clock.
        set_time(event, min(max(0, from_timestamp(event.timestamp)), draft.clock))


def _merged(instance: Instance, folded: Mapping[TaskKey, bytes]) -> Iterable[_News]:
    outcomes = sorted(_read(folded.items()), key=_time)
    return heapq.merge(_read(instance.inbox.items()), outcomes, key=_time)


def _read(entries: Iterable[tuple[int | TaskKey, bytes]]) -> Iterator[_News]:
    for source, raw in entries:
        event = pb.HistoryEvent.FromString(raw)
        yield _News(from_timestamp(event.timestamp), source, raw, event)


def _time(news: _News) -> Instant:
    return news.at


def _is_too_much(past: Size, grown: Size, policy: Policy, limit: ReceiveLimit) -> bool:
    if grown.restored - past.restored > MAX_BYTES_PER_TURN:
        return True
    before, full = sizes.fullness(past, policy, limit), sizes.fullness(grown, policy, limit)
    if before is None or full is None:
        return False
    return full.ratio - before.ratio > (sizes.STALL_PERCENT / 100 - before.ratio) * SHARE_OF_ROOM


def _may_be_cancelled(instance: Instance, event: pb.HistoryEvent, raised: set[str]) -> bool:
    """Whether it is the timeout of a wait that an event of this turn may end. See `record`."""
    if not (raised and event.HasField("timerFired")):
        return False
    waits, timer_id = instance.ledger.event_waits, event.timerFired.timerId
    return waits.is_cancellable(timer_id) and waits.open[timer_id].name.casefold() in raised


def _by_name(events: Iterable[pb.HistoryEvent]) -> dict[str, list[pb.HistoryEvent]]:
    named = defaultdict(list)
    for event in events:
        if event.HasField("eventRaised"):
            named[event.eventRaised.name.casefold()].append(event)
    return named
