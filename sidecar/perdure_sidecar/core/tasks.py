"""An activity as a worker receives it, and what its answer does to the instance."""

from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core import deliveries, delivery_keys, outcomes, room
from perdure_sidecar.core.draft import Draft
from perdure_sidecar.core.instance import Instance, origin_key
from perdure_sidecar.core.ledger import Task, TaskKey
from perdure_sidecar.core.policy import Policy
from perdure_sidecar.core.propagation import propagated_history


def activity_request(instance: Instance, key: TaskKey, policy: Policy) -> pb.ActivityRequest:
    task = instance.ledger.activities[key]
    scheduled = pb.HistoryEvent.FromString(task.scheduled).taskScheduled
    request = pb.ActivityRequest()
    request.taskId, request.name = key.task_id, scheduled.name
    request.taskExecutionId = scheduled.taskExecutionId
    for field in ("version", "input", "parentTraceContext"):
        if scheduled.HasField(field):
            getattr(request, field).CopyFrom(getattr(scheduled, field))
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


def record_result(draft: Draft, result: st.Result, *, by_hand: bool = False) -> None:
    """Records an activity's outcome, unless it already has one. A late one becomes a timeout.

    A large one that finds the inbox full is not kept, and its activity runs again once there is
    room. The outcomes before it are already many times what a history can hold.
    """
    key, response, at = key_of(result), result.response, result.accepted_at or draft.clock
    task = draft.ledger.activities.get(key)
    if task is None:
        return
    entry = deliveries.entry_of(draft, key)
    if deliveries.is_overdue(draft, entry, at) and not by_hand:
        response = outcomes.timed_out(draft.id, key.task_id, task.name)
        at = draft.header.deadlines[entry]
    deliveries.forget(draft, entry)
    event = outcomes.outcome_event(task, response, at)
    event = _marked(event) if by_hand else event
    if task.outbox_number is not None:
        outcomes.end_straggler(draft, key, event)
    elif by_hand or room.takes_outcome(draft.backlog, event, draft.policy):
        draft.enqueue(event)


def record_for_other_app(
    draft: Draft, scheduled: pb.HistoryEvent, response: pb.ActivityResponse
) -> None:
    """Records an outcome that was given by hand for an activity that another app is to run."""
    task = Task(scheduled.taskScheduled.name, scheduled.SerializeToString(), position=0)
    deliveries.forget(draft, delivery_keys.of_task_id(response.taskId))
    request = origin_key(draft.policy.app_id, draft.execution_id, response.taskId)
    for number in draft.backlog.requests.get(request, ()):
        draft.drop_message(number)
    draft.enqueue(_marked(outcomes.outcome_event(task, response, draft.clock)))


def _marked(event: pb.HistoryEvent) -> pb.HistoryEvent:
    getattr(event, str(event.WhichOneof("eventType"))).resolvedByHand = True
    return event
