"""A range of history as JSON. Outcomes carry only an id, so each is named after its cause."""

from collections.abc import Iterator, Sequence
from typing import Any

from perdure.instants import from_timestamp
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.api.management.views import Json, failure, payload, reason_of, time_of
from perdure_sidecar.core.ledger import NEVER_SECONDS

_CAUSES = ("taskScheduled", "childWorkflowInstanceCreated", "timerCreated")


def described(
    history: Sequence[pb.HistoryEvent], start: int, limit: int, payload_limit: int, app_id: str
) -> Iterator[Json]:
    """Looks back from `start` only as far as the causes of these events lie."""
    causes: dict[int, pb.HistoryEvent] = {}
    unseen = start

    def cause_of(event_id: int) -> pb.HistoryEvent | None:
        nonlocal unseen
        while event_id not in causes and unseen:
            unseen -= 1
            if (earlier := history[unseen]).WhichOneof("eventType") in _CAUSES:
                causes.setdefault(earlier.eventId, earlier)
        return causes.get(event_id)

    for position in range(start, min(start + limit, len(history))):
        event = history[position]
        kind, body = _opened(event)
        if kind in _CAUSES:
            causes[event.eventId] = event
        resolves = getattr(body, "timerId" if kind == "timerFired" else "taskScheduledId", None)
        subject = event if resolves is None else cause_of(resolves) or event
        yield {
            "position": position,
            "type": kind,
            "eventId": event.eventId if event.eventId >= 0 else None,
            "at": time_of(from_timestamp(event.timestamp)),
            "scheduledId": resolves,
            **_identity(subject, app_id),
            **_contents(kind, body, payload_limit),
        }


def _opened(event: pb.HistoryEvent) -> tuple[str, Any]:
    kind = event.WhichOneof("eventType")
    return (kind, getattr(event, kind)) if kind else ("unknown", None)


def _identity(event: pb.HistoryEvent, app_id: str) -> Json:
    kind, body = _opened(event)
    name, origin, fire_at = getattr(body, "name", ""), None, None
    if kind == "timerCreated":
        origin = body.WhichOneof("origin")
        name = body.externalEvent.name or name
    if kind in ("timerCreated", "timerFired") and body.fireAt.seconds < NEVER_SECONDS:
        fire_at = time_of(from_timestamp(body.fireAt))
    call = body.activityRetry if kind == "timerCreated" else body
    target = event.router.targetAppID
    return {
        "name": name or None,
        "fireAt": fire_at,
        "timerOrigin": origin,
        "taskExecutionId": getattr(call, "taskExecutionId", "") or None,
        "instanceId": getattr(body, "instanceId", None),
        "appId": None if target in ("", app_id) else target,
    }


def _contents(kind: str, body: Any, payload_limit: int) -> Json:
    def field(name: str) -> Any:
        return getattr(body, name) if hasattr(body, name) and body.HasField(name) else None

    text, failed = field("input") or field("result"), field("failureDetails")
    status = detail = None
    if kind == "executionCompleted":
        status = pb.OrchestrationStatus.Name(body.workflowStatus)
        status = status.removeprefix("ORCHESTRATION_STATUS_")
    elif kind == "executionStalled":
        detail = body.description or reason_of(body.reason)
    return {
        "status": status,
        "detail": detail,
        "resolvedByHand": getattr(body, "resolvedByHand", False),
        "payload": None if text is None else payload(text, payload_limit),
        "failure": None if failed is None else failure(failed),
    }
