"""The ceiling: a sidecar that stores nothing, checks nothing and knows only activities.

It uses the same gRPC server and event loop as Perdure, so the gap between the two is the price of
durability and of everything else that Perdure does. Usage: python -m benchmarks.ceiling PORT
"""

import asyncio
import sys

import grpc
import uvloop
from dapr.ext.workflow._durabletask.internal import protos as pb
from google.protobuf.empty_pb2 import Empty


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

    async def hello(self, request, context):
        return Empty()

    async def start(self, request, context):
        instance = self.instances[request.instanceId] = Instance(request.instanceId, self.work)
        event = pb.HistoryEvent(eventId=-1)
        event.executionStarted.name = request.name
        event.executionStarted.input.CopyFrom(request.input)
        event.executionStarted.workflowInstance.instanceId = request.instanceId
        instance.inbox.append(event)
        instance.wake()
        return pb.CreateInstanceResponse(instanceId=request.instanceId)

    async def wait(self, request, context):
        outcome = await self.instances[request.instanceId].outcome
        del self.instances[request.instanceId]
        state = pb.WorkflowState(
            instanceId=request.instanceId,
            workflowStatus=outcome.workflowStatus,
            output=outcome.result,
        )
        return pb.GetInstanceResponse(exists=True, workflowState=state)

    async def history(self, request, context):
        return pb.GetInstanceHistoryResponse(events=self.instances[request.instanceId].history)

    async def turn_done(self, response, context):
        self.instances[response.instanceId].finish_turn(response.actions)
        return pb.CompleteTaskResponse()

    async def activity_done(self, response, context):
        instance = self.instances[response.instanceId]
        event = pb.HistoryEvent(eventId=-1)
        event.taskCompleted.taskScheduledId = response.taskId
        event.taskCompleted.result.CopyFrom(response.result)
        instance.inbox.append(event)
        instance.wake()
        return pb.CompleteTaskResponse()

    async def stream(self, request, context):
        while True:
            await context.write(await self.work.get())

    def handler(self):
        turn_done = (self.turn_done, pb.WorkflowResponse, pb.CompleteTaskResponse)
        unary = {
            "Hello": (self.hello, Empty, Empty),
            "StartInstance": (self.start, pb.CreateInstanceRequest, pb.CreateInstanceResponse),
            "WaitForInstanceCompletion": (self.wait, pb.GetInstanceRequest, pb.GetInstanceResponse),
            "GetInstanceHistory": (
                self.history,
                pb.GetInstanceHistoryRequest,
                pb.GetInstanceHistoryResponse,
            ),
            "CompleteOrchestratorTask": turn_done,
            "CompleteWorkflowTask": turn_done,
            "CompleteActivityTask": (
                self.activity_done,
                pb.ActivityResponse,
                pb.CompleteTaskResponse,
            ),
        }
        methods = {
            name: grpc.unary_unary_rpc_method_handler(call, ask.FromString, reply.SerializeToString)
            for name, (call, ask, reply) in unary.items()
        }
        methods["GetWorkItems"] = grpc.unary_stream_rpc_method_handler(
            self.stream, pb.GetWorkItemsRequest.FromString, pb.WorkItem.SerializeToString
        )
        return grpc.method_handlers_generic_handler("TaskHubSidecarService", methods)


async def serve(port):
    server = grpc.aio.server(handlers=[Ceiling().handler()])
    server.add_insecure_port(f"127.0.0.1:{port}")
    await server.start()
    await server.wait_for_termination()


if __name__ == "__main__":
    uvloop.run(serve(int(sys.argv[1])))
