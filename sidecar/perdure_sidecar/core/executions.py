"""How an execution begins and ends."""

from collections.abc import Iterable, Sequence
from copy import copy

from perdure.instants import after, from_timestamp
from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb
from perdure.workflow import SUGGESTION_EVENT
from perdure_sidecar.core import children, deliveries, generations, retention, starts
from perdure_sidecar.core.draft import Draft
from perdure_sidecar.core.envelopes import ref_of
from perdure_sidecar.core.instance import Detail
from perdure_sidecar.core.ledger import NEVER_SECONDS
from perdure_sidecar.core.messages import copy_fields, failure
from perdure_sidecar.core.propagation import propagated_history
from perdure_sidecar.core.records import UNREADABLE, Status
from perdure_sidecar.core.spans import join_trace

MAX_QUOTED_CHARACTERS = 500


def open_execution(
    draft: Draft,
    started: pb.ExecutionStartedEvent,
    *,
    by_client: bool = False,
    keep_events: bool = False,
) -> pb.HistoryEvent:
    """Replaces any earlier execution under the id, and returns the new start event.

    The caller puts that event in the inbox or in history.
    """
    # Clients tell executions apart by this time, so it rises even if the hosts' clocks differ.
    created_at = max(draft.now, draft.created_at + 1) if draft.exists else draft.now
    draft.wipe(keep_events=keep_events)
    chosen = started.workflowInstance.executionId.value  # Only a detached workflow's start has one.
    draft.execution_id = draft.new_id() if chosen in ("", UNREADABLE) else chosen
    draft.name, draft.created_at = started.name, created_at
    draft.header.phase = Status.PENDING
    event = draft.event()
    event.executionStarted.CopyFrom(started)
    event.executionStarted.workflowInstance.instanceId = draft.id
    event.executionStarted.workflowInstance.executionId.value = draft.execution_id
    event.router.sourceAppID = draft.policy.app_id  # Python and Java learn their app id from it.
    join_trace(event.executionStarted, draft.execution_id, draft.policy, by_client=by_client)
    draft.set_detail(Detail.START, draft.stored(event))
    return event


def begin(draft: Draft, start: st.Start) -> None:
    draft.enqueue(open_execution(draft, start.event, by_client=not start.HasField("origin")))
    if start.HasField("origin"):
        draft.header.origin.CopyFrom(start.origin)
        draft.header.parent_first_execution_id = start.parent_first_execution_id
        draft.header.inherited_priority = start.inherited_priority
    if start.HasField("propagated"):
        draft.set_detail(Detail.PROPAGATED, draft.stored(copy(start.propagated)))
    start_at = from_timestamp(start.event.scheduledStartTimestamp)
    if start_at > draft.now:
        draft.header.start_at = min(start_at, after(0, NEVER_SECONDS))
    else:
        starts.become_due(draft)


def start_event(draft: Draft) -> pb.ExecutionStartedEvent:
    return pb.HistoryEvent.FromString(draft.details.get(Detail.START, b"")).executionStarted


def continue_as_new(draft: Draft, action: pb.CompleteWorkflowAction) -> None:
    keep_stragglers(draft)
    started = pb.ExecutionStartedEvent(name=draft.name)
    copy_fields(start_event(draft), started, "parentInstance", "tags")
    if action.HasField("result"):
        started.input.CopyFrom(action.result)
    # Java returns carried-over events out of order. Python and JavaScript keep their order but drop
    # their timestamps, so a stable sort suits all three.
    carried = sorted(action.carryoverEvents, key=lambda event: from_timestamp(event.timestamp))
    events = [
        copy(event)
        for event in carried
        if event.HasField("eventRaised") and event.eventRaised.name != SUGGESTION_EVENT
    ]
    children.remember_apps(draft, children.started_apps(draft, draft.ledger.children))
    old_header, old_details, earlier = draft.header, draft.details, generations.following(draft)

    # Events that no turn has taken yet go to the new execution. Late outcomes are dropped.
    start = open_execution(draft, started, keep_events=True)
    draft.advance_clock(from_timestamp(start.timestamp))
    draft.put_first([start, *events])
    draft.header.phase = Status.RUNNING
    draft.header.generations.CopyFrom(earlier)
    draft.header.started_at, draft.header.timeout = old_header.started_at, old_header.timeout
    draft.header.times_out_at = old_header.times_out_at
    kept = ("origin", "parent_first_execution_id", "inherited_priority", "rerun_of")
    copy_fields(old_header, draft.header, *kept)
    for detail in (Detail.CUSTOM_STATUS, Detail.PROPAGATED):
        draft.set_detail(detail, old_details.get(detail))


def end(draft: Draft, outcome: pb.ExecutionCompletedEvent, event_id: int = -1) -> None:
    event = draft.event(event_id)
    event.executionCompleted.CopyFrom(outcome)
    event.router.sourceAppID = draft.policy.app_id
    raw = draft.stored(event)
    draft.record(event, raw)
    draft.set_detail(Detail.END, raw)
    for number in list(draft.inbox):
        draft.dequeue(number)

    header, status = draft.header, Status(outcome.workflowStatus)
    header.phase, header.ended_at, header.suspended = status, draft.now, False
    header.left_children = children.has_had_any(draft)
    clear_stall(draft)
    header.ClearField("start_at")
    header.queued, header.times_out_at = False, 0
    kept = draft.policy.retention_of(draft.name, status)
    if kept is not None and not (draft.damage and header.tampering):
        retention.expire_after(draft, kept)
    if header.HasField("origin"):
        notify_origin(draft, header.origin, event.executionCompleted)


def clear_stall(draft: Draft) -> None:
    draft.header.ClearField("stall")
    draft.header.ClearField("expires_at")


def failed(error_type: str, message: str) -> pb.ExecutionCompletedEvent:
    return pb.ExecutionCompletedEvent(
        workflowStatus=pb.ORCHESTRATION_STATUS_FAILED, failureDetails=failure(error_type, message)
    )


def notify_origin(draft: Draft, origin: st.Origin, outcome: pb.ExecutionCompletedEvent) -> None:
    """Queues a notice of this instance's end for the workflow that started it.

    A detached workflow sends one too, without its outcome. Once that is acknowledged, the start can
    no longer be sent again, so its receipt may expire.
    """
    notice = st.Notice(execution_id=origin.execution_id, action_id=origin.action_id)
    if not origin.execution_id:
        notice.child_id = draft.id
    if not origin.detached:
        notice.event.CopyFrom(child_outcome(draft, origin.action_id, _with_cause(draft, outcome)))
        notice.event.router.targetAppID = origin.app_id
    draft.send(st.Command(app_id=origin.app_id, instance_id=origin.instance_id, notice=notice))


def _with_cause(draft: Draft, outcome: pb.ExecutionCompletedEvent) -> pb.ExecutionCompletedEvent:
    """A failure always has details, since the Go SDK takes one without them for a success."""
    status = Status(outcome.workflowStatus)
    if status == Status.COMPLETED or outcome.HasField("failureDetails"):
        return outcome
    child = f"Child workflow {draft.id!r}"
    if status != Status.TERMINATED:
        return failed("WorkflowFailed", f"{child} ended as {status.name}, with no reason.")
    reason = "" if ref_of(outcome.result) else outcome.result.value
    if len(reason) > MAX_QUOTED_CHARACTERS:
        reason = reason[:MAX_QUOTED_CHARACTERS] + "..."
    return failed("WorkflowTerminated", f"{child} was terminated{f': {reason}' if reason else '.'}")


def child_outcome(
    draft: Draft, action_id: int, outcome: pb.ExecutionCompletedEvent
) -> pb.HistoryEvent:
    event = draft.event()
    event.router.sourceAppID = draft.policy.app_id
    if outcome.workflowStatus == pb.ORCHESTRATION_STATUS_COMPLETED:
        event.childWorkflowInstanceCompleted.taskScheduledId = action_id
        copy_fields(outcome, event.childWorkflowInstanceCompleted, "result")
    else:
        event.childWorkflowInstanceFailed.taskScheduledId = action_id
        copy_fields(outcome, event.childWorkflowInstanceFailed, "failureDetails")
    return event


def keep_stragglers(draft: Draft) -> None:
    """Moves unfinished activities to the outbox, so that they run after their execution ends.

    A scheduled activity always runs, even if its workflow does not wait for it.
    """
    history: Sequence[bytes] = ()
    for key, task in list(draft.ledger.activities.items()):
        if task.outbox_number is not None:
            continue
        scheduled = pb.HistoryEvent.FromString(task.scheduled)
        straggler = st.Straggler(execution_id=key.execution_id, scheduled=scheduled)
        if scope := scheduled.taskScheduled.historyPropagationScope:
            history = history or draft.raw_history()
            straggler.propagated.CopyFrom(propagate(draft, scope, history[: task.position + 1]))
        draft.keep_straggler(straggler)
        deliveries.follow_straggler(draft, key)


def drop_activities(draft: Draft) -> None:
    """Drops this instance's own activities, and keeps those that it runs for another app."""
    for key in [key for key, task in draft.ledger.activities.items() if not task.caller]:
        draft.drop_activity(key)
    for number in [n for n, message in draft.outbox.items() if message.kind == "activity"]:
        draft.drop_message(number)


def propagate(
    draft: Draft, scope: "pb.HistoryPropagationScope.ValueType", events: Iterable[bytes]
) -> pb.PropagatedHistory:
    return propagated_history(
        scope,
        list(events),
        draft.details,
        app_id=draft.policy.app_id,
        instance_id=draft.id,
        name=draft.name,
    )
