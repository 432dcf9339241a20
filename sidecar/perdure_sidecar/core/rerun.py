"""Rerun: a new instance that begins with part of a finished one's history."""

from collections.abc import Sequence
from copy import copy
from itertools import takewhile

from perdure.instants import Instant, after, from_timestamp, to_timestamp
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core.actions import default_child_id, issue
from perdure_sidecar.core.draft import Draft
from perdure_sidecar.core.errors import InvalidRequest, NotFound
from perdure_sidecar.core.executions import open_execution
from perdure_sidecar.core.instance import Instance
from perdure_sidecar.core.ledger import NEVER_SECONDS, Ledger, TaskKey
from perdure_sidecar.core.records import Status
from perdure_sidecar.core.spans import context_of_action

_RERUNNABLE = ("taskScheduled", "timerCreated", "childWorkflowInstanceCreated")


def history_to_rerun(
    source: Instance | None, request: pb.RerunWorkflowFromEventRequest, new_id: str
) -> list[pb.HistoryEvent]:
    """The new instance's history: what had finished before the target event, then the work that was
    still open, then the target."""
    source_id = request.sourceInstanceID
    if source is None or source.summary.status == Status.PURGED:
        raise NotFound(f"workflow instance does not exist with ID {source_id!r}")
    if source.live:
        raise InvalidRequest(
            f"{source_id!r} is not in a terminal state. Wait for it, or terminate it first."
        )
    if source.summary.parent_id is not None:
        raise refusal_of_child(source.summary.parent_id, "", is_root=False)
    events = source.history.events()
    position = find_target(events, source_id, request.eventID)
    settled, open_work = _partition(events[:position])
    target = events[position]
    open_work += _timers_of_the_same_turn(events[position + 1 :])
    for event in (*open_work, target):
        if event.HasField("childWorkflowInstanceCreated"):
            event.childWorkflowInstanceCreated.instanceId = default_child_id(new_id, event.eventId)
    _retarget(target, request)
    return [*settled, *open_work, target]


def refusal_of_child(ancestor_id: str, other_app: str, *, is_root: bool) -> InvalidRequest:
    """Only a root can be rerun. The ancestor is the highest one that is known."""
    ancestor = f"{ancestor_id!r} in app {other_app!r}" if other_app else repr(ancestor_id)
    remedy = f"rerun the root of its tree, {ancestor}."
    if not is_root:
        remedy = (
            f"rerun the root of its tree, which is {ancestor} or a workflow above it. That "
            "instance cannot be read: it may have been purged, or its app may be down."
        )
    return InvalidRequest(f"cannot rerun from child-workflows: {remedy}")


def begin_rerun(draft: Draft, history: Sequence[pb.HistoryEvent]) -> None:
    """Begins a rerun. No turn runs until some of the work that it schedules has an outcome."""
    history = list(map(copy, history))
    started = pb.ExecutionStartedEvent()
    started.CopyFrom(next(e for e in history if e.HasField("executionStarted")).executionStarted)
    started.ClearField("workflowInstance")
    start = open_execution(draft, started)
    header = draft.header
    header.phase, header.begun, header.first_turn_at = Status.RUNNING, True, draft.now

    settled, open_work = _partition(history[:-1])
    for event in settled:
        draft.record(start if event.HasField("executionStarted") else event)
        if event.workflowStarted.version.name:
            header.version_name = event.workflowStarted.version.name
    starting_point = from_timestamp(history[-1].timestamp)
    for event in (*open_work, history[-1]):
        if event.HasField("timerCreated"):
            _keep_time_left(event.timerCreated, starting_point, draft.now)
        event.timestamp.CopyFrom(start.timestamp)
        body = getattr(event, str(event.WhichOneof("eventType")))
        trace = context_of_action(start.executionStarted, event.eventId, draft.policy)
        if trace is not None and not event.HasField("timerCreated"):
            body.parentTraceContext.CopyFrom(trace)
        issue(draft, event)


def _keep_time_left(timer: pb.TimerCreatedEvent, then: Instant, now: Instant) -> None:
    if timer.fireAt.seconds < NEVER_SECONDS:
        left = max(0, from_timestamp(timer.fireAt) - then)
        timer.fireAt.CopyFrom(to_timestamp(min(now + left, after(0, NEVER_SECONDS))))


def _timers_of_the_same_turn(later: Sequence[pb.HistoryEvent]) -> list[pb.HistoryEvent]:
    """Left out, they would be created again by the old turn's clock, and so be overdue at once."""
    same_turn = takewhile(lambda event: not event.HasField("workflowStarted"), later)
    timers = (event for event in same_turn if event.HasField("timerCreated"))
    return [event for event in timers if event.timerCreated.fireAt.seconds < NEVER_SECONDS]


def find_target(events: Sequence[pb.HistoryEvent], source_id: str, event_id: int) -> int:
    position = next((i for i, event in enumerate(events) if event.eventId == event_id), None)
    if position is None:
        raise NotFound(f"{source_id!r} does not have history event with ID '{event_id}'")
    kind = events[position].WhichOneof("eventType")
    if kind == "detachedWorkflowInstanceCreated":
        raise InvalidRequest(
            f"Event {event_id} started a detached workflow. Rerun that instance itself."
        )
    if kind not in _RERUNNABLE:
        raise NotFound(
            f"Event {event_id} ({kind}) is not an event that can be rerun. Choose an activity, "
            "a timer or a child workflow."
        )
    return position


def _partition(
    events: Sequence[pb.HistoryEvent],
) -> tuple[list[pb.HistoryEvent], list[pb.HistoryEvent]]:
    ledger = Ledger()
    for position, event in enumerate(events):
        ledger.note(event, "", position)

    def is_open(event: pb.HistoryEvent) -> bool:
        match event.WhichOneof("eventType"):
            case "taskScheduled":
                local = TaskKey("", event.eventId) in ledger.activities
                return local or event.eventId in ledger.remote_activities
            case "timerCreated":
                return event.eventId in ledger.timers or event.eventId in ledger.event_waits.open
            case "childWorkflowInstanceCreated":
                return event.eventId in ledger.open_children
        return False

    return [e for e in events if not is_open(e)], [e for e in events if is_open(e)]


def _retarget(target: pb.HistoryEvent, request: pb.RerunWorkflowFromEventRequest) -> None:
    kind = str(target.WhichOneof("eventType"))
    body = getattr(target, kind)
    body.rerunParentInstanceInfo.instanceID = request.sourceInstanceID
    if request.HasField("newChildWorkflowInstanceID"):
        if kind != "childWorkflowInstanceCreated":
            raise InvalidRequest(
                f"Event {target.eventId} is not a child workflow, so it takes no child instance ID."
            )
        body.instanceId = request.newChildWorkflowInstanceID
    if request.overwriteInput:
        if kind == "timerCreated":
            raise InvalidRequest(f"Event {target.eventId} is a timer, so it takes no input.")
        body.ClearField("input")
        if request.HasField("input"):
            body.input.CopyFrom(request.input)
