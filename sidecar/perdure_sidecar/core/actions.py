"""Turns the actions that a workflow returns from a turn into history events and outbox messages."""

from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core import imported, sent_events
from perdure_sidecar.core.children import origin_of
from perdure_sidecar.core.draft import Draft
from perdure_sidecar.core.errors import InvalidRequest, Unsupported
from perdure_sidecar.core.executions import child_outcome, failed, propagate, start_event
from perdure_sidecar.core.instance import origin_key
from perdure_sidecar.core.ledger import other_app
from perdure_sidecar.core.messages import copy_fields, failure, text
from perdure_sidecar.core.names import check_instance, check_target
from perdure_sidecar.core.spans import context_of_action

EVENT_OF_ACTION = {
    "scheduleTask": "taskScheduled",
    "createTimer": "timerCreated",
    "createChildWorkflow": "childWorkflowInstanceCreated",
    "createDetachedWorkflow": "detachedWorkflowInstanceCreated",
    "sendEvent": "eventSent",
}

_COPIED = {
    "scheduleTask": ("name", "version", "input", "taskExecutionId", "historyPropagationScope"),
    "createTimer": (
        *("fireAt", "name"),
        *("createTimer", "externalEvent", "activityRetry", "childWorkflowRetry"),
    ),
    "createChildWorkflow": (
        *("instanceId", "name", "version", "input"),
        *("historyPropagationScope", "retryParentInstanceInfo"),
    ),
    "createDetachedWorkflow": ("instanceId",),
}


def default_child_id(parent_id: str, action_id: int) -> str:
    return f"{parent_id}:{action_id & 0xFFFF:04x}"


def perform(draft: Draft, actions: list[pb.WorkflowAction]) -> None:
    """Records each action and queues its messages. All must be of a kind in `EVENT_OF_ACTION`."""
    if not actions:
        return
    started = start_event(draft) if draft.ledger.traced else None
    for action in actions:
        kind = str(action.WhichOneof("workflowActionType"))
        if kind == "sendEvent":
            sent_events.perform(draft, action)
            continue
        event = draft.event(action.id)
        body = getattr(event, EVENT_OF_ACTION[kind])
        copy_fields(getattr(action, kind), body, *_COPIED[kind])
        event.router.sourceAppID = draft.policy.app_id
        if action.HasField("router"):
            copy_fields(action.router, event.router, "targetAppID", "targetAppNamespace")
        if started and kind in ("scheduleTask", "createChildWorkflow"):
            trace = context_of_action(started, action.id, draft.policy)
            if trace is not None:
                body.parentTraceContext.CopyFrom(trace)
        if kind == "createChildWorkflow" and not body.instanceId:
            body.instanceId = default_child_id(draft.id, action.id)
        if kind == "createDetachedWorkflow":
            draft.record(event)
            _spawn(draft, event, action.createDetachedWorkflow)
        else:
            issue(draft, event)


def issue(draft: Draft, event: pb.HistoryEvent) -> None:
    draft.record(event)
    if not imported.deliver_early_outcome(draft, event):
        request(draft, event)


def request(draft: Draft, event: pb.HistoryEvent) -> None:
    """Asks for the work of a recorded event. If that is invalid, its failure goes to the inbox."""
    try:
        if event.HasField("taskScheduled"):
            _call_activity(draft, event)
        elif event.HasField("childWorkflowInstanceCreated"):
            _start_child(draft, event)
    except (InvalidRequest, Unsupported) as refusal:
        fail(draft, event, type(refusal).__name__, str(refusal))


def fail(draft: Draft, scheduled: pb.HistoryEvent, error_type: str, message: str) -> None:
    if scheduled.HasField("childWorkflowInstanceCreated"):
        draft.enqueue(child_outcome(draft, scheduled.eventId, failed(error_type, message)))
        return
    event = draft.event()
    event.taskFailed.taskScheduledId = scheduled.eventId
    event.taskFailed.taskExecutionId = scheduled.taskScheduled.taskExecutionId
    event.taskFailed.failureDetails.CopyFrom(failure(error_type, message))
    draft.enqueue(event)


def _call_activity(draft: Draft, event: pb.HistoryEvent) -> None:
    """Sends the activity to its app, if that is another one, to run under this instance's id."""
    router = event.router
    if not (router.targetAppID or router.targetAppNamespace):
        return
    check_target(draft.policy, router.targetAppID, router.targetAppNamespace)
    if not other_app(event):
        return
    activity = st.Straggler(
        execution_id=draft.execution_id, scheduled=event, caller=draft.policy.app_id
    )
    if scope := event.taskScheduled.historyPropagationScope:
        activity.propagated.CopyFrom(propagate(draft, scope, draft.raw_history()))
    _send(draft, event, st.Command(instance_id=draft.id, activity=activity))


def _start_child(draft: Draft, event: pb.HistoryEvent) -> None:
    child = event.childWorkflowInstanceCreated
    check_target(draft.policy, event.router.targetAppID, event.router.targetAppNamespace)
    check_instance(child.instanceId, child.name)
    start = st.Start(parent_first_execution_id=draft.header.generations.first_execution_id)
    copy_fields(child, start.event, "name", "version", "input", "parentTraceContext")
    start.event.parentInstance.CopyFrom(
        pb.ParentInstanceInfo(
            taskScheduledId=event.eventId,
            name=text(draft.name),
            workflowInstance=pb.WorkflowInstance(
                instanceId=draft.id, executionId=text(draft.execution_id)
            ),
            appID=draft.policy.app_id,
        )
    )
    if scope := child.historyPropagationScope:
        start.propagated.CopyFrom(propagate(draft, scope, draft.raw_history()))
    if draft.policy.workflow_policies and not other_app(event):
        inherited = draft.header.inherited_priority
        start.inherited_priority = draft.policy.priority_of(draft.name, inherited)
    if record := imported.of_this_execution(draft):
        start.children_since = record.children_since
    _send_start(draft, event, child.instanceId, start)


def _spawn(draft: Draft, event: pb.HistoryEvent, action: pb.CreateDetachedWorkflowAction) -> None:
    start = st.Start()
    copy_fields(
        action,
        start.event,
        *("name", "version", "input", "scheduledStartTimestamp", "tags", "parentTraceContext"),
    )
    copy_fields(action, start.event.workflowInstance, "executionId")
    start.origin.detached = True
    start.namespace = event.router.targetAppNamespace
    _send_start(draft, event, action.instanceId, start)


def _send_start(draft: Draft, event: pb.HistoryEvent, target_id: str, start: st.Start) -> None:
    start.origin.MergeFrom(origin_of(draft, event.eventId))
    _send(draft, event, st.Command(instance_id=target_id, start=start))


def _send(draft: Draft, scheduled: pb.HistoryEvent, command: st.Command) -> None:
    app_id = draft.policy.app_id
    command.app_id = other_app(scheduled) or app_id
    command.receipt = origin_key(app_id, draft.execution_id, scheduled.eventId)
    draft.send(command)
