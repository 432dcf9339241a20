"""How full a history is, and what fills it."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core import envelopes
from perdure_sidecar.core.instance import Detail, Instance
from perdure_sidecar.core.policy import DEFAULT_MAX_DISPATCH_SIZE, Policy

STALL_PERCENT = 95
"""Of a limit. The rest is room for framing and for the turn's own first event."""
NAMED_CONTRIBUTORS = 3
_BACKLOG = 10
_LARGE_SHARE = 1 / 16
"""Of a limit. A payload of this size is a problem by itself."""


class Reach(NamedTuple):
    """The largest message that an SDK's worker receives unless it is told otherwise."""

    sdk: str
    size: int


PYTHON_REACH = Reach("the Python SDK", 2**31)
UNKNOWN_REACH = Reach("this worker's SDK", 4 << 20)
_REACH_BY_USER_AGENT = {
    "grpc-node-js": Reach("the JavaScript SDK", 128 << 20),
    "grpc-go": Reach("the Go SDK", 4 << 20),
    "grpc-java": Reach("the Java SDK", 4 << 20),
    "grpc-python": PYTHON_REACH,
}


def reach_of(user_agent: str) -> Reach:
    known = (reach for name, reach in _REACH_BY_USER_AGENT.items() if name in user_agent)
    return next(known, UNKNOWN_REACH)


class Size(NamedTuple):
    stored: int
    restored: int


class Bound(NamedTuple):
    size: int
    name: str
    how_to_raise: str
    of_restored: bool


class Fullness(NamedTuple):
    size: int
    bound: Bound

    @property
    def ratio(self) -> float:
        return self.size / self.bound.size

    @property
    def stalls(self) -> bool:
        return self.size * 100 > self.bound.size * STALL_PERCENT


class Contributor(NamedTuple):
    label: str
    size: int
    share: float
    occurrences: int


def measure(instance: Instance, folded: Iterable[bytes], policy: Policy) -> Size:
    """Of its next turn, from running totals and what is new."""
    stored = instance.history.size
    restored = stored + instance.ledger.offloaded_size
    threshold = policy.offload.threshold if policy.offload else None
    for raw in (*instance.inbox.values(), *folded):
        stored += envelopes.TYPICAL_SIZE if threshold and len(raw) >= threshold else len(raw)
        restored += len(raw)
        if envelopes.may_hold_one(raw):
            restored += _offloaded(pb.HistoryEvent.FromString(raw))
    if propagated := instance.details.get(Detail.PROPAGATED):
        refs = envelopes.refs_in_raw(pb.PropagatedHistory, [propagated])
        stored += len(propagated)
        restored += len(propagated) + sum(ref.size for ref in refs)
    return Size(stored, restored)


def fullness(size: Size, policy: Policy, reach: Reach) -> Fullness | None:
    """Against whichever limit is nearer. None when there is no limit."""
    if policy.max_body_size <= 0:
        return None
    remedy = "raise --max-body-size and restart the sidecar"
    of_body = Fullness(
        size.stored, Bound(policy.max_body_size, "max gRPC body size", remedy, False)
    )
    if policy.offload is None and size.restored == size.stored:
        return of_body
    of_dispatch = Fullness(size.restored, _dispatch_bound(policy, reach))
    return of_dispatch if of_dispatch.ratio > of_body.ratio else of_body


def contributors(instance: Instance, folded: Iterable[bytes], restored: bool) -> list[Contributor]:
    """Largest first. This walks the history, so it is for warnings, stalls and explanations."""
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
    if len(instance.inbox) > _BACKLOG and instance.inbox_size > instance.history.size:
        advice += f" Most of it came at once, as {len(instance.inbox):,} unread events and results."
    return f"Largest contributors: {listed}.", advice


def _dispatch_bound(policy: Policy, reach: Reach) -> Bound:
    setting = "payloadOffload.maxDispatchSize"
    chosen = policy.offload.max_dispatch_size if policy.offload else None
    if chosen or reach.size >= DEFAULT_MAX_DISPATCH_SIZE:
        remedy = f"raise {setting} and restart the sidecar"
        return Bound(chosen or DEFAULT_MAX_DISPATCH_SIZE, setting, remedy, True)
    remedy = f"raise the worker's gRPC receive limit, set {setting} to it and restart the sidecar"
    return Bound(reach.size, f"the receive limit of {reach.sdk},", remedy, True)


def _offloaded(message: pb.HistoryEvent | pb.PropagatedHistory) -> int:
    return sum(ref.size for ref in envelopes.refs_in(message))


def _label(event: pb.HistoryEvent, names: dict[int, str]) -> str:
    """`names` gathers what each action was, for its outcome."""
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
