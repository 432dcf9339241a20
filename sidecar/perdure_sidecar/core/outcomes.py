"""An activity's outcome, as history records it."""

from perdure.instants import Instant
from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core.draft import Draft
from perdure_sidecar.core.ledger import Task, TaskKey
from perdure_sidecar.core.messages import failure, new_event

ACTIVITY_TIMEOUT = "ActivityTimeout"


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


def timed_out(instance_id: str, task_id: int, name: str) -> pb.ActivityResponse:
    """The answer that stands in for a worker's once an activity's timeout has passed."""
    message = (
        f"Activity {name[:200]!r} did not finish within its timeout in activityPolicies. It may "
        "still be running."
    )
    details = failure(ACTIVITY_TIMEOUT, message)
    return pb.ActivityResponse(instanceId=instance_id, taskId=task_id, failureDetails=details)


def end_straggler(draft: Draft, key: TaskKey, event: pb.HistoryEvent) -> None:
    """A straggler's outcome is not recorded here. It is sent to the app that asked, if any."""
    caller = draft.ledger.activities[key].caller
    draft.drop_activity(key)
    if caller:
        notice = st.Notice(execution_id=key.execution_id, action_id=key.task_id, event=event)
        draft.send(st.Command(app_id=caller, instance_id=draft.id, notice=notice))
