"""Explains an instance: what it waits for, its last error and what fills its history."""

from collections.abc import Sequence
from itertools import islice

from perdure.instants import from_timestamp
from perdure.units import format_duration
from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core import sizes
from perdure_sidecar.core.failed_steps import failure_of, steps_of
from perdure_sidecar.core.instance import Instance
from perdure_sidecar.core.policy import Policy
from perdure_sidecar.core.records import Status
from perdure_sidecar.core.waiting import Surroundings, Waiting, timeout_of, unawaited, waits_of

MAX_WAITS = 100
MAX_CONTRIBUTORS = 8
MAX_MESSAGE = 2000
_ENDINGS = {Status.COMPLETED: "It completed", Status.FAILED: "It failed"}
_STEPS = {"activity": "activity", "child": "child workflow", "event": "the wait for"}
_STALLS = {
    "PATCH_MISMATCH": "the code lacks a patch that its history has",
    "VERSION_NOT_AVAILABLE": "no worker has its version",
    "PAYLOAD_SIZE_EXCEEDED": "it has outgrown a size limit",
    "STATE_UNREADABLE": "its stored state cannot be read",
    "HISTORY_TAMPERED": "its stored state does not match its signature",
    "REPLAY_DIVERGED": "the code no longer matches its history",
    "CODE_NOT_AVAILABLE": "no worker has the code that it needs",
    "WORKER_KEEPS_CRASHING": "its work keeps crashing the worker",
}


def explain(instance: Instance, around: Surroundings, policy: Policy) -> st.Explanation:
    news = [pb.HistoryEvent.FromString(raw) for raw in instance.inbox.values()]
    events = instance.history.events()
    actions = {
        e.eventId: e for e in events if e.eventId >= 0 and not e.HasField("executionCompleted")
    }
    waits = waits_of(instance, events, actions, around, policy)
    return st.Explanation(
        headline=_headline(instance, waits) + _failed_step(instance, events),
        waits=[*islice(waits, MAX_WAITS), *timeout_of(instance, policy)],
        more_waits=max(0, len(waits) - MAX_WAITS),
        last_error=_last_error([*events, *news], actions),
        history=_history_size(instance, around, policy),
        unawaited=islice(unawaited(instance, policy), MAX_WAITS),
    )


def _headline(instance: Instance, waits: Sequence[Waiting]) -> str:
    if not instance.live:
        status = instance.summary.status
        ended = _ENDINGS.get(status, f"It was {status.name.lower()}")
        if instance.header.timed_out:
            ended += f" by its timeout of {format_duration(instance.header.timeout)}"
        return f"{ended}, and still has work for app {waits[0].app_id!r}." if waits else f"{ended}."
    first, name = waits[0], waits[0].name
    headline = {
        "blob": "Stalled: an offloaded payload is unavailable",
        "stall": f"Stalled: {_STALLS.get(name, name)}",
        "suspended": "Suspended",
        "absent_app": f"Waiting for app {first.app_id!r}, which is not running",
        "store": "Waiting for the state store, which is refusing writes",
        "scheduler": "Waiting for the scheduler, which is unavailable",
        "worker": "Waiting for a worker to connect",
        "limit": "Held back by a concurrency limit",
        "max_running": "Waiting for a slot under maxRunning",
        "rate": "Held back by a rate limit",
        "start": "Waiting for its scheduled start",
        "turn": "Waiting for a worker to run the workflow's code",
        "activity": f"Waiting for activity {name!r}",
        "child": f"Waiting for child workflow {name!r}",
        "event": f"Waiting for event {name!r}" if name else "Waiting for an external event",
        "timer": "Waiting for a timer",
    }[first.kind]
    current = sum(wait.kind != "earlier_event" for wait in waits)
    others = 0 if first.kind in ("blob", "stall", "suspended") else current - 1
    also = f" ({others:,} other {'wait' if others == 1 else 'waits'})" if others else ""
    return f"{headline}{also}."


def _failed_step(instance: Instance, events: Sequence[pb.HistoryEvent]) -> str:
    if instance.summary.status != Status.FAILED:
        return ""
    if (failure := failure_of(events, steps_of(events))) is None:
        return ""
    step, start = failure.step, failure.rerun_from
    what = f"{_STEPS[step.kind]} {step.name[:200]!r}"
    words = f" The {'last ' if failure.is_doubtful else ''}step that failed is {what}."
    if instance.summary.parent_id is not None or instance.header.reruns:
        return words
    return f"{words} It can be rerun from event {start.event_id}."


def _last_error(
    events: Sequence[pb.HistoryEvent], actions: dict[int, pb.HistoryEvent]
) -> st.Explanation.LastError | None:
    for event in reversed(events):
        kind = event.WhichOneof("eventType")
        if kind not in ("taskFailed", "childWorkflowInstanceFailed", "executionCompleted"):
            continue
        body = getattr(event, kind)
        if not body.HasField("failureDetails"):
            continue
        source = "the workflow"
        if kind != "executionCompleted":
            asked = actions.get(body.taskScheduledId, pb.HistoryEvent())
            source = f"child workflow {asked.childWorkflowInstanceCreated.name!r}"
            if kind == "taskFailed":
                source = f"activity {asked.taskScheduled.name!r}"
        failure = body.failureDetails
        return st.Explanation.LastError(
            source=source,
            type=failure.errorType[:MAX_MESSAGE],
            message=failure.errorMessage[:MAX_MESSAGE],
            at=from_timestamp(event.timestamp),
        )
    return None


def _history_size(
    instance: Instance, around: Surroundings, policy: Policy
) -> st.Explanation.HistorySize:
    size = sizes.measure(instance, (), policy)
    full = sizes.fullness(size, policy, around.receive_limit)
    found = sizes.contributors(instance, (), full is None or full.bound.of_restored)
    is_large = instance.live and found and full and full.ratio >= policy.suggest_ratio
    return st.Explanation.HistorySize(
        events=instance.history.length,
        stored_bytes=size.stored,
        restored_bytes=size.restored,
        limit_bytes=full.bound.size if full else 0,
        ratio=full.ratio if full else 0,
        suggest_ratio=policy.suggest_ratio,
        warn_ratio=policy.warn_ratio,
        stall_ratio=sizes.STALL_PERCENT / 100,
        remedy=sizes.remedy(found[0], full, policy) if full and is_large else "",
        contributors=(
            st.Explanation.Contributor(
                label=each.label, bytes=each.size, share=each.share, count=each.occurrences
            )
            for each in found[:MAX_CONTRIBUTORS]
        ),
    )
