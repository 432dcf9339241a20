"""A worker that answers carelessly for every workflow but the bystander."""

import threading
import time
from collections import Counter

import grpc

from perdure.wire import taskhub_pb2 as pb
from tests.fuzz.client import HUB
from tests.fuzz.values import Values

BYSTANDER = "bystander"
CARELESS_ANSWERS = 300
"""In all. Every workflow then completes, or children and generations would never end."""


class Worker:
    """Answers from its own thread, until it is closed."""

    def __init__(self, caller, seed, prefix):
        self._caller, self._seed, self._prefix = caller, seed, prefix
        self.answered = Counter()
        self._stream = caller.channel.unary_stream(HUB + "GetWorkItems")(b"")
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def close(self):
        self._stream.cancel()
        self._thread.join()

    def _serve(self):
        try:
            for raw in self._stream:
                self._answer(pb.WorkItem.FromString(raw))
        except Exception as error:
            if not (isinstance(error, grpc.RpcError) and self._stream.cancelled()):
                self._caller.findings.append(f"The worker stopped: {error!r}")

    def _answer(self, item):
        if item.HasField("workflowRequest"):
            method, instance_id = "CompleteWorkflowTask", item.workflowRequest.instanceId
            answer = pb.WorkflowResponse(actions=_next_step(item.workflowRequest))
        else:
            request = item.activityRequest
            method, instance_id = "CompleteActivityTask", request.workflowInstance.instanceId
            answer = pb.ActivityResponse(taskId=request.taskId)
        answer.instanceId, answer.completionToken = instance_id, item.completionToken
        self.answered[instance_id] += 1
        count = self.answered[instance_id]
        if BYSTANDER not in instance_id and self.answered.total() <= CARELESS_ANSWERS:
            values = Values(
                f"{self._seed}/{instance_id}/{count}", self._prefix, self._caller.sidecar.app_id
            )
            careless = _careless(values, item, answer, values.chance(0.1))
            self._caller.grpc(HUB + method, values.serialized(careless))
        # A careless answer may have been refused, or be for other work. Otherwise this is a repeat.
        self._caller.grpc(HUB + method, answer.SerializeToString())


def _careless(values, item, proper, is_proper):
    request = item.workflowRequest
    if is_proper or (item.HasField("workflowRequest") and _is_replay(request)):
        return proper
    answer = values.message(type(proper))
    if not values.chance(0.05):
        answer.instanceId, answer.completionToken = proper.instanceId, proper.completionToken
    if item.HasField("activityRequest"):
        answer.taskId = answer.taskId if values.chance(0.05) else proper.taskId
    elif not values.chance(0.15):
        _make_plausible(values, request, answer)
    return answer


def _is_replay(request):
    """The sidecar checks a failure by sending the history with nothing new."""
    return len(request.newEvents) <= 1


def _make_plausible(values, request, answer):
    """Gives the actions new IDs and the recorded patches, or the turn would seldom be committed."""
    events = (*request.pastEvents, *request.newEvents)
    for _ in range(values.pick(0, 1, 3)):
        values.fill(answer.actions.add(), "")
    first = max(-1, *(event.eventId for event in events if event.eventId < 10**6)) + 1
    for number, action in enumerate(answer.actions):
        if action.HasField("workflowVersionNotAvailable") or action.HasField("terminateWorkflow"):
            action.scheduleTask.name = values.text("name")
        if action.HasField("completeWorkflow") and values.chance(0.4):
            action.completeWorkflow.workflowStatus = pb.ORCHESTRATION_STATUS_CONTINUED_AS_NEW
        action.id = first + number
    added = list(answer.version.patches)
    recorded = [patch for event in events for patch in event.workflowStarted.version.patches]
    answer.version.patches[:] = recorded + added


def _next_step(request):
    """The bystander waits for an event, an activity and a timer. Any other workflow just ends."""
    kinds = {event.WhichOneof("eventType") for event in request.newEvents}
    if _is_replay(request):
        return []
    if BYSTANDER not in request.instanceId or "timerFired" in kinds:
        ending = {"workflowStatus": pb.ORCHESTRATION_STATUS_COMPLETED}
        return [pb.WorkflowAction(id=2**31 - 1, completeWorkflow=ending)]
    if "taskCompleted" in kinds:
        timer = pb.WorkflowAction(id=1)
        timer.createTimer.fireAt.FromNanoseconds(time.time_ns() + 50 * 10**6)
        return [timer]
    if "eventRaised" in kinds:
        return [pb.WorkflowAction(id=0, scheduleTask={"name": "step"})]
    return []
