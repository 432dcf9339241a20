"""A worker that does nothing by itself: the test takes each item and says what to answer.

It plays the Go, Java, JavaScript and .NET SDKs, and workers that are late or repeat themselves.
"""

import queue
import threading
from datetime import UTC, datetime, timedelta

import grpc
from dapr.ext.workflow._durabletask.internal import protos as pb

from tests.support.hub import Hub, new_id, payload, status_code
from tests.support.waiting import TIMEOUT_SECONDS

DELTAS = pb.WORKER_CAPABILITY_STATEFUL_HISTORY
HEALTH_PINGS = pb.WORKER_CAPABILITY_HEALTH_PING
JAVASCRIPT_AGENT = "dapr-js-sdk/workflow grpc-node-js/1.14.0"
JAVA = {"agent": "dapr-sdk-java/v1.17.1 grpc-java-netty/1.79.0"}
DOTNET = {"agent": "dapr-sdk-dotnet/v1.18.5 grpc-dotnet/2.76.0"}
DOTNET_1_16 = {"agent": "grpc-dotnet/2.71.0", "capabilities": [1]}


def task(action_id, value=None, name="step", **fields):
    body = pb.ScheduleTaskAction(name=name, input=payload(value), **fields)
    return pb.WorkflowAction(id=action_id, scheduleTask=body)


def timer(action_id, seconds=0, **fields):
    fields.setdefault("fireAt", datetime.now(UTC) + timedelta(seconds=seconds))
    return pb.WorkflowAction(id=action_id, createTimer=pb.CreateTimerAction(**fields))


def child(action_id, instance_id="", name="child", **fields):
    body = pb.CreateChildWorkflowAction(instanceId=instance_id, name=name, **fields)
    return pb.WorkflowAction(id=action_id, createChildWorkflow=body)


def detached(action_id, instance_id, value=None, name="detached", **fields):
    body = pb.CreateDetachedWorkflowAction(
        instanceId=instance_id, name=name, input=payload(value), **fields
    )
    return pb.WorkflowAction(id=action_id, createDetachedWorkflow=body)


def send_event(action_id, instance_id, value=None, name="item"):
    body = pb.SendEventAction(instance={"instanceId": instance_id}, name=name, data=payload(value))
    return pb.WorkflowAction(id=action_id, sendEvent=body)


def finish(value=None, status="COMPLETED", **fields):
    body = pb.CompleteWorkflowAction(
        workflowStatus=status_code(status), result=payload(value), **fields
    )
    return pb.WorkflowAction(id=-1, completeWorkflow=body)


def continue_as_new(value=None, **fields):
    return finish(value, "CONTINUED_AS_NEW", **fields)


class Turn:
    def __init__(self, worker, item):
        self.worker, self.token, self.request = worker, item.completionToken, item.workflowRequest
        self.instance_id = self.request.instanceId
        self.past, self.new = list(self.request.pastEvents), list(self.request.newEvents)

    def __repr__(self):
        return f"Turn({self.request})"

    def answer(self, *actions, via=None, method="CompleteWorkflowTask", **fields):
        sender = via or self.worker
        fields.setdefault("completionToken", "" if self.worker.javascript else self.token)
        response = pb.WorkflowResponse(instanceId=self.instance_id, actions=actions, **fields)
        sender.call(method, response)


class Activity:
    def __init__(self, worker, item):
        self.worker, self.token, self.request = worker, item.completionToken, item.activityRequest
        self.instance_id = self.request.workflowInstance.instanceId

    def __repr__(self):
        return f"Activity({self.request})"

    def answer(self, value=None, via=None, **fields):
        sender = via or self.worker
        fields.setdefault("completionToken", "" if self.worker.javascript else self.token)
        fields.setdefault("result", payload(value))
        response = pb.ActivityResponse(
            instanceId=self.instance_id, taskId=self.request.taskId, **fields
        )
        sender.call("CompleteActivityTask", response)


class RawWorker(Hub):
    def __init__(self, address, *, capabilities=(), javascript=False, agent=None):
        """Like the JavaScript SDK, a `javascript` worker names itself and echoes no tokens."""
        agent = JAVASCRIPT_AGENT if javascript else agent
        super().__init__(address, [("grpc.primary_user_agent", agent)] if agent else [])
        self.javascript = javascript
        self.received = 0
        self.pings = 0
        self.reconnected = False
        self.ended_with = None
        self._items = queue.Queue()
        self._starts = []
        self._request = pb.GetWorkItemsRequest(capabilities=capabilities)
        self._stream = self.stub.GetWorkItems(self._request, wait_for_ready=True)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def close(self):
        self._stream.cancel()
        super().close()
        self._reader.join(TIMEOUT_SECONDS)

    def begin(self, name="scripted", value=None, instance_id=None, **fields):
        """Starts an instance and returns its first turn, which the start call is waiting for."""
        instance_id = self.start_soon(name, value, instance_id, **fields)
        return self.turn(instance_id)

    def start_soon(self, name="scripted", value=None, instance_id=None, **fields):
        request = pb.CreateInstanceRequest(
            instanceId=instance_id or new_id(), name=name, input=payload(value), **fields
        )
        self._starts.append(self.stub.StartInstance.future(request, wait_for_ready=True))
        return request.instanceId

    def headers(self):
        """Waits for the stream's response headers."""
        return self._stream.initial_metadata()

    @property
    def last_start(self):
        return self._starts[-1]

    @property
    def has_work(self):
        return not self._items.empty()

    def take(self):
        try:
            return self._items.get(timeout=TIMEOUT_SECONDS)
        except queue.Empty:
            raise AssertionError(f"No work item came. Stream end: {self.ended_with}") from None

    def turn(self, instance_id=None):
        """The next item, which has to be a turn."""
        item = self.take()
        assert isinstance(item, Turn), item
        assert instance_id in (None, item.instance_id), item
        return item

    def activity(self):
        """The next item, which has to be an activity."""
        item = self.take()
        assert isinstance(item, Activity), item
        return item

    def rest(self):
        """What arrives before a new workflow has run an activity and finished.

        That is how a test sees that nothing more is coming, without guessing at a delay.
        """
        marker, others = self.start_soon("marker"), []

        def next_of_marker():
            while (item := self.take()).instance_id != marker:
                others.append(item)
            return item

        next_of_marker().answer(task(1))
        next_of_marker().answer()
        next_of_marker().answer(finish())
        self.finished(marker)
        while self.has_work:
            others.append(self._items.get())
        return others

    def _read(self):
        try:
            self._pump()
            # A sidecar may end the first JavaScript stream cleanly, which teaches it to reconnect.
            if self.javascript and not self.received:
                self.reconnected = True
                self._stream = self.stub.GetWorkItems(self._request)
                self._pump()
            self.ended_with = grpc.StatusCode.OK
        except grpc.RpcError as error:
            self.ended_with = error.code()

    def _pump(self):
        for item in self._stream:
            if item.HasField("healthPing"):
                self.pings += 1
                continue
            self.received += 1
            self._items.put((Turn if item.HasField("workflowRequest") else Activity)(self, item))
