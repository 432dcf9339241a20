"""A client and a worker that speak the protocol directly, take deltas and never replay.

They stand in for an SDK only where the sidecar alone is measured: it cannot tell the difference.
"""

import asyncio
import math
from collections import Counter
from contextlib import asynccontextmanager

import grpc

from perdure.wire import taskhub_pb2 as pb

SERVICE = "/TaskHubSidecarService"
ANSWERS_AT_ONCE = 50


class Client:
    def __init__(self, channel):
        self.channel = channel

    def call(self, method, request, timeout=None):
        call = self.channel.unary_unary(f"{SERVICE}/{method}")
        return call(request.SerializeToString(), timeout=timeout)

    async def start(self, instance_id, name, timeout=None):
        request = pb.CreateInstanceRequest(instanceId=instance_id, name=name, input={"value": "0"})
        await self.call("StartInstance", request, timeout)

    async def completes(self, instance_id):
        request = pb.GetInstanceRequest(instanceId=instance_id)
        state = pb.GetInstanceResponse.FromString(
            await self.call("WaitForInstanceCompletion", request)
        ).workflowState
        return state.workflowStatus == pb.ORCHESTRATION_STATUS_COMPLETED


class Worker(Client):
    """A workflow that it did not start ends at its next turn."""

    def __init__(self, channel):
        super().__init__(channel)
        self.longest_past = 0
        """The most past events that came with one turn."""
        self._widths, self._outcomes = {}, Counter()
        self._stops, self._held = {}, {}
        self._answering = asyncio.Semaphore(ANSWERS_AT_ONCE)

    async def fan_out(self, instance_id, width):
        self._widths[instance_id] = width
        await self.start(instance_id, "fan-out")
        if not await self.completes(instance_id):
            raise RuntimeError(f"A fan-out of {width} did not complete.")

    async def chain(self, instance_id, step):
        """Takes an endless chain to this step, whose activity it then holds."""
        held = self._held.get(instance_id)
        self._widths[instance_id], self._stops[instance_id] = math.inf, step
        reached = self._held[instance_id] = asyncio.get_running_loop().create_future()
        await (self._answer(held.result()) if held else self.start(instance_id, "chain"))
        await reached

    async def run(self, tasks):
        request = pb.GetWorkItemsRequest(capabilities=[pb.WORKER_CAPABILITY_STATEFUL_HISTORY])
        stream = self.channel.unary_stream(f"{SERVICE}/GetWorkItems")
        async for raw in stream(request.SerializeToString()):
            item = pb.WorkItem.FromString(raw)
            answer = self._turn if item.HasField("workflowRequest") else self._activity
            tasks.create_task(answer(item))

    async def _turn(self, item):
        request = item.workflowRequest
        instance_id, width = request.instanceId, self._widths.get(request.instanceId, 0)
        self.longest_past = max(self.longest_past, len(request.pastEvents))
        news = Counter(event.WhichOneof("eventType") for event in request.newEvents)
        self._outcomes[instance_id] += news["taskCompleted"]
        done, wanted = self._outcomes[instance_id], ()
        response = pb.WorkflowResponse(instanceId=instance_id, completionToken=item.completionToken)
        if done >= width:
            ending = response.actions.add(id=-1).completeWorkflow
            ending.workflowStatus = pb.ORCHESTRATION_STATUS_COMPLETED
        elif width == math.inf:
            wanted = [done] if news["executionStarted"] or news["taskCompleted"] else []
        elif news["executionStarted"]:
            wanted = range(width)
        for task_id in wanted:
            response.actions.add(id=task_id, scheduleTask={"name": "step", "input": {"value": "0"}})
        await self.call("CompleteWorkflowTask", response)

    async def _activity(self, item):
        request = item.activityRequest
        instance_id = request.workflowInstance.instanceId
        response = pb.ActivityResponse(
            instanceId=instance_id,
            taskId=request.taskId,
            result={"value": "1"},
            completionToken=item.completionToken,
        )
        if request.taskId == self._stops.get(instance_id):
            self._held[instance_id].set_result(response)
        else:
            await self._answer(response)

    async def _answer(self, response):
        async with self._answering:
            await self.call("CompleteActivityTask", response)


@asynccontextmanager
async def client(sidecar):
    options = [("grpc.max_receive_message_length", -1)]
    async with grpc.aio.insecure_channel(sidecar.grpc_address, options) as channel:
        yield Client(channel)


@asynccontextmanager
async def worker(sidecar):
    async with client(sidecar) as link, asyncio.TaskGroup() as tasks:
        connected = Worker(link.channel)
        running = tasks.create_task(connected.run(tasks))
        yield connected
        running.cancel()
