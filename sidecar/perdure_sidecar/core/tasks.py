"""An activity as a worker receives it, and its outcome as history records it."""

from perdure.instants import Instant
from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core.draft import Draft
from perdure_sidecar.core.instance import Instance
from perdure_sidecar.core.ledger import Task, TaskKey
from perdure_sidecar.core.messages import copy_fields, new_event
from perdure_sidecar.core.policy import Policy
from perdure_sidecar.core.propagation import propagated_history


def activity_request(instance: Instance, key: TaskKey, policy: Policy) -> pb.ActivityRequest:
    task = instance.ledger.activities[key]
    scheduled = pb.HistoryEvent.FromString(task.scheduled).taskScheduled
    request = pb.ActivityRequest()
    request.taskId = key.task_id
    copy_fields(
        scheduled, request, "name", "version", "input", "parentTraceContext", "taskExecutionId"
    )
    owner = request.workflowInstance
    owner.instanceId, owner.executionId.value = instance.id, key.execution_id
    if task.propagated is not None:
        request.propagatedHistory.ParseFromString(task.propagated)
    elif scope := scheduled.historyPropagationScope:
        request.propagatedHistory.CopyFrom(
            propagated_history(
                scope,
                instance.history.raw_events()[: task.position + 1],
                instance.details,
                app_id=policy.app_id,
                instance_id=instance.id,
                name=instance.summary.name,
            )
        )
    return request


def key_of(result: st.Result) -> TaskKey:
    return TaskKey(result.execution_id, result.response.taskId)


def outcome_event(task: Task, response: pb.ActivityResponse, now: Instant) -> pb.HistoryEvent:
    scheduled = pb.HistoryEvent.FromString(task.scheduled)
    event = new_event(now)
    event.router.CopyFrom(scheduled.router)
    body: pb.TaskFailedEvent | pb.TaskCompletedEvent
    if response.HasField("failureDetails"):
        body = event.taskFailed
        body.failureDetails.CopyFrom(response.failureDetails)
    else:
        body = event.taskCompleted
        if response.HasField("result"):
            body.result.CopyFrom(response.result)
    body.taskScheduledId = response.taskId
    body.taskExecutionId = scheduled.taskScheduled.taskExecutionId
    return event


def record_result(draft: Draft, result: st.Result) -> None:
    """Records an activity's outcome, unless it already has one.

    A straggler's outcome is not recorded here. It is sent to the app that asked, or discarded.
    """
    key = key_of(result)
    task = draft.ledger.activities.get(key)
    if task is None:
        return
    if task.outbox_number is None:
        draft.enqueue(outcome_event(task, result.response, result.accepted_at or draft.now))
        return
    draft.drop_activity(key)
    if task.caller:
        event = outcome_event(task, result.response, draft.now)
        notice = st.Notice(execution_id=key.execution_id, action_id=key.task_id, event=event)
        draft.send(st.Command(app_id=task.caller, instance_id=draft.id, notice=notice))
