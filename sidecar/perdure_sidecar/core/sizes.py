"""How full a history is, and what fills it."""

from collections import Counter
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core import envelopes
from perdure_sidecar.core.instance import Detail, Instance
from perdure_sidecar.core.policy import DEFAULT_MAX_DISPATCH_SIZE, Policy
from perdure_sidecar.core.sdks import ReceiveLimit

STALL_PERCENT = 95
"""A workflow stalls above this share of a limit, to leave room for framing and a turn's first
event."""
NAMED_CONTRIBUTORS = 3
_BACKLOG = 10
_PROPAGATED = Detail.PROPAGATED
_LARGE_SHARE = 1 / 16
"""A payload that fills this share of a limit is reported as large."""


class Size(NamedTuple):
    """The bytes of a turn or an activity, which `fullness` compares with the limits.

    `stored` counts an offloaded payload as its envelope, and `restored` adds the payload itself.
    """

    stored: int
    restored: int


class Bound(NamedTuple):
    """A size limit, with the name and the remedy that warnings and stall messages give for it.

    `of_restored` says whether it applies to the restored size or to the stored size.
    """

    size: int
    name: str
    how_to_raise: str
    of_restored: bool


class Fullness(NamedTuple):
    """A size together with the limit that it is closest to.

    A turn uses the ratio to decide whether to suggest continuing as new, to warn or to stall.
    """

    size: int
    bound: Bound

    @property
    def ratio(self) -> float:
        return self.size / self.bound.size

    @property
    def stalls(self) -> bool:
        return self.size * 100 > self.bound.size * STALL_PERCENT


class Contributor(NamedTuple):
    """The total size of one kind of event in a history, such as one activity's outputs.

    Warnings, stall messages and explanations list the largest. The label never holds a payload.
    """

    label: str
    size: int
    share: float
    occurrences: int


def measure(instance: Instance, folded: Iterable[bytes], policy: Policy) -> Size:
    """The size of the instance's history together with everything that waits for a turn."""
    size = of_past(instance)
    for raw in (*instance.inbox.values(), *folded):
        size = with_event(size, raw, policy)
    return size


def of_past(instance: Instance) -> Size:
    """The size of a turn that has no new event, from running totals."""
    stored = instance.history.size
    restored = stored + instance.ledger.offloaded_size
    if propagated := instance.details.get(_PROPAGATED):
        refs = envelopes.refs_in_raw(pb.PropagatedHistory, [propagated])
        stored += len(propagated)
        restored += len(propagated) + sum(ref.size for ref in refs)
    return Size(stored, restored)


def with_event(size: Size, raw: bytes, policy: Policy) -> Size:
    stored = restored = len(raw)
    if policy.offload and stored >= policy.offload.threshold:
        stored = envelopes.TYPICAL_SIZE
    if envelopes.may_hold_one(raw):
        restored += _offloaded(pb.HistoryEvent.FromString(raw))
    return Size(size.stored + stored, size.restored + restored)


def fullness(size: Size, policy: Policy, receive_limit: ReceiveLimit) -> Fullness | None:
    """Compares a size with whichever limit it is closer to. Returns None if there is no limit."""
    if policy.max_body_size <= 0:
        return None
    of_body = Fullness(size.stored, _body_bound(policy.max_body_size))
    if policy.offload is None and size.restored == size.stored:
        return of_body
    of_dispatch = Fullness(size.restored, _dispatch_bound(policy, receive_limit))
    return of_dispatch if of_dispatch.ratio > of_body.ratio else of_body


def contributors(instance: Instance, folded: Iterable[bytes], restored: bool) -> list[Contributor]:
    """What fills the history, largest first. It parses every event, so ordinary turns avoid it."""
    sizes, counts, names = Counter[str](), Counter[str](), dict[int, str]()
    news = map(pb.HistoryEvent.FromString, (*instance.inbox.values(), *folded))
    for event in (*instance.history.events(), *news):
        label = _label(event, names)
        sizes[label] += event.ByteSize() + (_offloaded(event) if restored else 0)
        counts[label] += 1
    if raw := instance.details.get(Detail.PROPAGATED):
        label, history = "propagated history", pb.PropagatedHistory.FromString(raw)
        sizes[label], counts[label] = len(raw) + (_offloaded(history) if restored else 0), 1
    total = sizes.total()
    return [Contributor(label, n, n / total, counts[label]) for label, n in sizes.most_common()]


def remedy(largest: Contributor, full: Fullness, policy: Policy) -> str:
    if largest.size < largest.occurrences * full.bound.size * _LARGE_SHARE:
        return (
            "The cause is many small payloads: continue as new when that is suggested, or move "
            "the work into child workflows."
        )
    if largest.label.endswith(" failure"):  # Offload does not cover errors.
        return "The cause is large errors: raise shorter ones, or retry fewer times."
    cause = "one large payload" if largest.occurrences == 1 else "large payloads"
    return f"The cause is {cause}: {avoid_large_payloads(policy)}."


def avoid_large_payloads(policy: Policy) -> str:
    advice = "pass a reference to the data"
    return advice if policy.offload else f"{advice}, or enable WorkflowPayloadOffload"


def attribution(
    instance: Instance, folded: Iterable[bytes], full: Fullness, policy: Policy
) -> tuple[str, str]:
    """The largest contributors, and the remedy that fits them."""
    found = contributors(instance, folded, full.bound.of_restored)
    listed = "; ".join(map(_described, found[:NAMED_CONTRIBUTORS]))
    advice = remedy(found[0], full, policy)
    if len(instance.inbox) > _BACKLOG and instance.backlog.inbox_size > instance.history.size:
        advice += f" Most of it came at once, as {len(instance.inbox):,} unread events and results."
    if instance.header.inbox_full:
        advice += (
            " Its inbox is full, so its activities are held. One whose large result came since"
            " then will run again."
        )
    return f"Largest contributors: {listed}.", advice


@cache
def _body_bound(size: int) -> Bound:
    return Bound(size, "max gRPC body size", "raise --max-body-size and restart the sidecar", False)


def _dispatch_bound(policy: Policy, receive_limit: ReceiveLimit) -> Bound:
    setting = "payloadOffload.maxDispatchSize"
    chosen = policy.offload.max_dispatch_size if policy.offload else None
    if chosen or receive_limit.size >= DEFAULT_MAX_DISPATCH_SIZE:
        remedy = f"raise {setting} and restart the sidecar"
        return Bound(chosen or DEFAULT_MAX_DISPATCH_SIZE, setting, remedy, True)
    remedy = f"raise the worker's gRPC receive limit, set {setting} to it and restart the sidecar"
    return Bound(receive_limit.size, f"the receive limit of {receive_limit.sdk},", remedy, True)


def _offloaded(message: pb.HistoryEvent | pb.PropagatedHistory) -> int:
    return sum(ref.size for ref in envelopes.refs_in(message))


def _label(event: pb.HistoryEvent, names: dict[int, str]) -> str:
    """Names an event's contributor. `names` remembers each action, to label its outcome later."""
    kind = event.WhichOneof("eventType")
    match kind:
        case "taskScheduled":
            names[event.eventId] = f"activity {event.taskScheduled.name[:200]!r}"
            return f"{names[event.eventId]} input"
        case "childWorkflowInstanceCreated":
            names[event.eventId] = f"child {event.childWorkflowInstanceCreated.name[:200]!r}"
            return f"{names[event.eventId]} input"
        case "taskCompleted" | "childWorkflowInstanceCompleted":
            return f"{names.get(getattr(event, kind).taskScheduledId, 'task')} output"
        case "taskFailed" | "childWorkflowInstanceFailed":
            return f"{names.get(getattr(event, kind).taskScheduledId, 'task')} failure"
        case "eventRaised":
            return f"event {event.eventRaised.name[:200]!r}"
        case "executionStarted":
            return "workflow input"
        case "executionCompleted":
            failed = event.executionCompleted.HasField("failureDetails")
            return "workflow failure" if failed else "workflow output"
        case "timerCreated" | "timerFired":
            return "timers"
    return "turns and other bookkeeping"


def _described(each: Contributor) -> str:
    share = f"{each.share:.0%}"
    if each.occurrences == 1:
        return f"{each.label} {each.size:,} bytes ({share}, 1 occurrence)"
    return (
        f"{each.label} {each.size:,} bytes total ({share}, {each.occurrences:,} occurrences, "
        f"{each.size // each.occurrences:,} bytes each)"
    )
