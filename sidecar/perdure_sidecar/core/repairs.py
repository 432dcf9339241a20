"""What an operator's retry and resolve do to an instance."""

from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb
from perdure.wire.deliveries_pb2 import Deliveries
from perdure_sidecar.core import (
    deliveries,
    delivery_keys,
    executions,
    hand_overs,
    stalls,
    tampering,
    tasks,
)
from perdure_sidecar.core.draft import Draft
from perdure_sidecar.core.errors import InvalidRequest, NoSuchInstance, WorkflowError
from perdure_sidecar.core.ledger import TaskKey, other_app
from perdure_sidecar.core.messages import failure

RESOLVED_BY_HAND = "ResolvedByHand"
_LISTED = 20


def retry(draft: Draft) -> None:
    """Lets held work go out once more. It keeps its count, so one more crash stalls it again."""
    was_stalled, released = draft.header.HasField("stall"), False
    for key in list(draft.ledger.activities):
        record = deliveries.of_activity(draft, key)
        if record is not None and record.HasField("held"):
            hand_overs.store(draft, key, Deliveries(lost=record.lost, newest=True))
            released = True
    for task_id, app_id in _held_elsewhere(draft):
        deliveries.forget(draft, delivery_keys.of_task_id(task_id))
        draft.send(st.Command(app_id=app_id, instance_id=draft.id, retry=st.Retry()))
    if not (was_stalled or released or draft.damage):
        if not draft.exists:
            raise NoSuchInstance.named(draft.id)
        raise InvalidRequest(
            f"Instance {draft.id!r} is not stalled, so there is nothing to retry. Use `perdure "
            "workflow explain` to see what it waits for, or rerun it if it has failed."
        )
    stall = draft.header.stall
    if stall.reason == pb.WORKER_KEEPS_CRASHING and not stall.HasField("action_id"):
        executions.clear_stall(draft)
        draft.header.turn_deliveries.newest = True
    stalls.show_holds(draft)


def resolve(draft: Draft, request: st.Resolve) -> st.Command:
    """Gives an open activity its outcome, and raises a `WorkflowError` if there is none.

    Returns the command that frees the activity's slot, which names its execution and its app.
    """
    if tampering.is_blocked(draft.header):
        raise tampering.refusal(draft.header)
    response = pb.ActivityResponse(instanceId=draft.id, taskId=request.task_id)
    if request.HasField("error"):
        response.failureDetails.CopyFrom(failure(RESOLVED_BY_HAND, request.error))
    elif request.HasField("output"):
        response.result.CopyFrom(request.output)
    key = TaskKey(request.execution_id or draft.execution_id, request.task_id)
    app_id = draft.policy.app_id
    if key.execution_id == draft.execution_id and key.task_id in draft.ledger.remote_activities:
        scheduled = _scheduled(draft)[key.task_id]
        app_id = other_app(scheduled)
        tasks.record_for_other_app(draft, scheduled, response)
    else:
        if key not in draft.ledger.activities and not request.execution_id:
            stragglers = draft.ledger.stragglers()
            key = next((each for each in stragglers if each.task_id == key.task_id), key)
        if key not in draft.ledger.activities:
            raise _not_open(draft, request.task_id)
        result = st.Result(execution_id=key.execution_id, response=response)
        tasks.record_result(draft, result, by_hand=True)
    stalls.show_holds(draft)
    done = st.Resolve(task_id=key.task_id, execution_id=key.execution_id)
    return st.Command(app_id=app_id, instance_id=draft.id, resolve=done)


def _scheduled(draft: Draft) -> dict[int, pb.HistoryEvent]:
    events = map(pb.HistoryEvent.FromString, draft.raw_history())
    return {event.eventId: event for event in events if event.HasField("taskScheduled")}


def _held_elsewhere(draft: Draft) -> list[tuple[int, str]]:
    remote = draft.ledger.remote_activities
    held = [task_id for task_id in remote if delivery_keys.of_task_id(task_id) in draft.details]
    scheduled = _scheduled(draft) if held else {}
    return [(task_id, other_app(scheduled[task_id])) for task_id in held]


def _not_open(draft: Draft, task_id: int) -> WorkflowError:
    if not draft.exists:
        return NoSuchInstance.named(draft.id)
    own = (key.task_id for key in draft.ledger.activities if key.execution_id == draft.execution_id)
    scheduled = _scheduled(draft)
    found = sorted(each for each in (*own, *draft.ledger.remote_activities) if each in scheduled)
    named = (f"task {i} ({scheduled[i].taskScheduled.name[:200]!r})" for i in found[:_LISTED])
    listed = ", ".join(named) + (", and more" if found[_LISTED:] else "")
    others = f"These are open: {listed}." if found else "It has none."
    return InvalidRequest(
        f"Task {task_id} is not an open activity of instance {draft.id!r}. {others}"
    )
