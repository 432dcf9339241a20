"""Follows commits, and emits the spans that each one ends.

What it remembers is only a cache. It reads an execution's history when it first meets it, as after
a restart, and from then on only what each commit adds.
"""

import logging
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from perdure.instants import SECOND, Instant
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core.history import parse_chunks
from perdure_sidecar.core.instance import Detail, Instance
from perdure_sidecar.core.ledger import TaskKey
from perdure_sidecar.core.records import Status
from perdure_sidecar.core.spans import span_of
from perdure_sidecar.tracing.execution import Span, TracedExecution, error_of

log = logging.getLogger(__name__)

MAX_REMEMBERED = 50_000
"""Executions and their open actions together. Past it, the least recently active are forgotten."""
ERROR_LOG_INTERVAL = 60 * SECOND


@dataclass(slots=True)
class _Followed:
    execution_id: str
    traced: TracedExecution | None
    """None if it is not sampled."""
    position: int = 0
    """How much of its history has been read."""

    @property
    def weight(self) -> int:
        return 1 + (self.traced.weight if self.traced else 0)

    def read(self, instance: Instance) -> list[Span]:
        """Catches up with its history."""
        position, self.position = self.position, instance.history.length
        if self.traced is None or position == self.position:
            return []
        events = parse_chunks(instance.history.since(position))
        return [span for span in map(self.traced.note, events) if span]


class Recorder:
    """Derives spans from commits. The runtime calls `committed` after each one.

    That call never raises and does no I/O, so tracing cannot fail or block a workflow. Its memory
    is bounded by `MAX_REMEMBERED`.
    """

    def __init__(self, emit: Callable[[Span], None], now: Callable[[], Instant]) -> None:
        self._emit = emit
        self._now = now
        self._followed: OrderedDict[str, _Followed] = OrderedDict()
        self._weight = 0
        self._quiet_until: Instant = 0

    def committed(self, before: Instance | None, after: Instance | None) -> None:
        try:
            for span in self._spans(before, after):
                self._emit(span)
        except Exception:  # The commit is durable, so its caller must not get an error.
            if (now := self._now()) >= self._quiet_until:
                self._quiet_until = now + ERROR_LOG_INTERVAL
                fields = {"instance_id": (instance := after or before) and instance.id}
                log.exception("a commit could not be traced, so its spans are lost", extra=fields)

    def _spans(self, before: Instance | None, after: Instance | None) -> Iterator[Span]:
        same = before and after and before.execution_id == after.execution_id
        if before and before.live:
            if not (same and after and after.live):
                yield from self._ended(self._take(before), before, after)
            elif after.history.length > before.history.length:
                followed = self._take(before)
                yield from followed.read(after)
                self._keep(after.id, followed)
        if after and not same:
            followed = _follow(after)
            if followed.traced:
                yield from followed.traced.created(self._now())
            if Detail.END in after.details:  # It began and was terminated in one commit.
                yield from self._ended(followed, after, after)

    def _ended(
        self, followed: _Followed, before: Instance, after: Instance | None
    ) -> Iterator[Span]:
        if (traced := followed.traced) is None:
            return
        at = after.summary.updated_at if after else self._now()
        status, error, links = "PURGED", None, []
        kept = after and after.execution_id == before.execution_id and Detail.END in after.details
        if after and kept:
            yield from followed.read(after)
            status = after.summary.status.name
            if after.summary.status == Status.FAILED:
                end = pb.HistoryEvent.FromString(after.details[Detail.END])
                error = error_of(end.executionCompleted.failureDetails)
        for raw in before.inbox.values():  # An ending may discard these, and history with them.
            if span := traced.settle(pb.HistoryEvent.FromString(raw)):
                yield span
        if after and not kept and after.header.phase not in (Status.PENDING, Status.PURGED):
            status = "CONTINUED_AS_NEW"
            links = [ref] if (ref := span_of(_start_of(after).executionStarted)) else []
            for action_id in traced.open_activities():
                # One that is not carried over had its outcome folded into the last turn.
                if TaskKey(before.execution_id, action_id) not in after.ledger.activities:
                    yield traced.settle_unseen(action_id, at)
        yield from traced.end(at, status, error, links)

    def _take(self, instance: Instance) -> _Followed:
        if followed := self._followed.pop(instance.id, None):
            self._weight -= followed.weight
        if followed is None or followed.execution_id != instance.execution_id:
            followed = _follow(instance)
        followed.read(instance)  # Whoever committed those events has emitted their spans.
        return followed

    def _keep(self, instance_id: str, followed: _Followed) -> None:
        while self._followed and self._weight + followed.weight > MAX_REMEMBERED:
            self._weight -= self._followed.popitem(last=False)[1].weight
        self._followed[instance_id] = followed
        self._weight += followed.weight


def _follow(instance: Instance) -> _Followed:
    start = _start_of(instance)
    ref = span_of(start.executionStarted)
    traced = TracedExecution(ref, start) if ref and ref.sampled else None
    return _Followed(instance.execution_id, traced)


def _start_of(instance: Instance) -> pb.HistoryEvent:
    return pb.HistoryEvent.FromString(instance.details.get(Detail.START, b""))
