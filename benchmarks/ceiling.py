"""The ceiling: a sidecar that stores nothing, checks nothing and knows only activities.

It uses the same gRPC server and event loop as Perdure, so the gap between the two is the price of
durability and of everything else that Perdure does. Usage: python -m benchmarks.ceiling PORT
"""

import asyncio
import os
import socket
import sys

import uvloop
from dapr.ext.workflow._durabletask.internal import protos as pb
from google.protobuf.empty_pb2 import Empty

from perdure.manifests import ApiSpec
from perdure_sidecar.api.access import Access
from perdure_sidecar.api.grpc.limits import MessageLimits
from perdure_sidecar.api.grpc.methods import answer, streaming, unary
from perdure_sidecar.api.grpc.router import TASK_HUB, Router
from perdure_sidecar.api.grpc.servers import choose_server, create_server


class Instance:
    def __init__(self, instance_id, work):
        self.id, self.work = instance_id, work
        self.history, self.inbox, self.in_turn = [], [], None
        self.cached = 0
        self.outcome = asyncio.get_running_loop().create_future()

    def wake(self):
        if self.in_turn or not self.inbox:
            return
        started = pb.HistoryEvent(eventId=-1)
        started.workflowStarted.SetInParent()
        started.timestamp.GetCurrentTime()
        self.in_turn, self.inbox = [started, *self.inbox], []
        request = pb.WorkflowRequest(
            instanceId=self.id, pastEvents=self.history[self.cached :], newEvents=self.in_turn
        )
        if self.cached:
            request.cachedHistory.eventCount = self.cached
        self.cached = len(self.history)
        self.work.put_nowait(pb.WorkItem(workflowRequest=request))

    def finish_turn(self, actions):
        self.history += self.in_turn
        self.in_turn = None
        for action in actions:
            if action.HasField("scheduleTask"):
                self._schedule(action.id, action.scheduleTask)
            elif action.HasField("completeWorkflow"):
                self.outcome.set_result(action.completeWorkflow)
        self.wake()

    def _schedule(self, task_id, task):
        fields = {"name": task.name, "input": task.input, "taskExecutionId": task.taskExecutionId}
        scheduled = pb.TaskScheduledEvent(**fields)
        self.history.append(pb.HistoryEvent(eventId=task_id, taskScheduled=scheduled))
        owner = pb.WorkflowInstance(instanceId=self.id)
        request = pb.ActivityRequest(taskId=task_id, workflowInstance=owner, **fields)
        self.work.put_nowait(pb.WorkItem(activityRequest=request))


class Ceiling:
    def __init__(self):
        self.work = asyncio.Queue()
        self.instances = {}

    async def hello(self, request, call):
        return Empty()

    async def start(self, request, call):
        instance = self.instances[request.instanceId] = Instance(request.instanceId, self.work)
        event = pb.HistoryEvent(eventId=-1)
        event.executionStarted.name = request.name
        event.executionStarted.input.CopyFrom(request.input)
        event.executionStarted.workflowInstance.instanceId = request.instanceId
        instance.inbox.append(event)
        instance.wake()
        return pb.CreateInstanceResponse(instanceId=request.instanceId)

    async def wait(self, request, call):
        outcome = await self.instances[request.instanceId].outcome
        del self.instances[request.instanceId]
        state = pb.WorkflowState(
            instanceId=request.instanceId,
            workflowStatus=outcome.workflowStatus,
            output=outcome.result,
        )
        return pb.GetInstanceResponse(exists=True, workflowState=state)

    async def history(self, request, call):
        return pb.GetInstanceHistoryResponse(events=self.instances[request.instanceId].history)

    def turn_done(self, response, call):
        self.instances[response.instanceId].finish_turn(response.actions)

    def activity_done(self, response, call):
        instance = self.instances[response.instanceId]
        event = pb.HistoryEvent(eventId=-1)
        event.taskCompleted.taskScheduledId = response.taskId
        event.taskCompleted.result.CopyFrom(response.result)
        instance.inbox.append(event)
        instance.wake()

    async def stream(self, request, call):
        while True:
            await call.write((await self.work.get()).SerializeToString())

    def methods(self):
        methods = {
            "Hello": unary(Empty, self.hello),
            "StartInstance": unary(pb.CreateInstanceRequest, self.start),
            "WaitForInstanceCompletion": unary(pb.GetInstanceRequest, self.wait),
            "GetInstanceHistory": unary(pb.GetInstanceHistoryRequest, self.history),
            "CompleteOrchestratorTask": answer(pb.WorkflowResponse, self.turn_done),
            "CompleteWorkflowTask": answer(pb.WorkflowResponse, self.turn_done),
            "CompleteActivityTask": answer(pb.ActivityResponse, self.activity_done),
            "GetWorkItems": streaming(pb.GetWorkItemsRequest, self.stream),
        }
        return {TASK_HUB + name: method for name, method in methods.items()}


async def serve(port):
    router = Router(Ceiling().methods(), Access(ApiSpec(), ""))
    name = choose_server(os.environ.get("PERDURE_GRPC_SERVER", ""))
    server = create_server(name, router, MessageLimits(0))
    await server.start([socket.create_server(("127.0.0.1", port))])
    await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(serve(int(sys.argv[1])))
