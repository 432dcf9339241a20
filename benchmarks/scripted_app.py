"""A raw worker whose workflows are functions from a turn's new events to its actions.

It never replays, so the sidecar is all that is measured, however long a history grows.
"""

import asyncio
from collections import Counter
from contextlib import asynccontextmanager

from benchmarks import raw_app
from perdure.wire import taskhub_pb2 as pb


class Execution:
    """What a script sees of one execution, and the actions that it answers with."""

    def __init__(self, started):
        self.name, self.input = started.name, started.input.value
        self.seen = Counter()
        """How many events of each kind it has had, this turn's included."""
        self.is_new, self.raised, self.actions = True, [], []
        self._next_id = 0

    def act(self, **action):
        self.actions.append(pb.WorkflowAction(id=self._next_id, **action))
        self._next_id += 1

    def complete(self):
        self.act(completeWorkflow={"workflowStatus": pb.ORCHESTRATION_STATUS_COMPLETED})

    def continue_as_new(self, new_input, unread):
        self.act(
            completeWorkflow={
                "workflowStatus": pb.ORCHESTRATION_STATUS_CONTINUED_AS_NEW,
                "result": {"value": new_input},
                "carryoverEvents": unread,
            }
        )


class Worker(raw_app.Client):
    """Every activity returns as many bytes as its input says."""

    def __init__(self, channel, scripts, threads):
        super().__init__(channel)
        self._scripts = {script.__name__: script for script in scripts}
        self._executions = {}
        self._threads = asyncio.Semaphore(threads)

    def seen(self, kind):
        return sum(execution.seen[kind] for execution in self._executions.values())

    async def begin(self, instance_id, script, given):
        request = pb.CreateInstanceRequest(instanceId=instance_id, name=script.__name__)
        request.input.value = str(given)
        await self.call("StartInstance", request)

    async def raise_event(self, instance_id, payload="0"):
        request = pb.RaiseEventRequest(instanceId=instance_id, name="item")
        request.input.value = payload
        await self.call("RaiseEvent", request)

    async def status(self, instance_id):
        raw = await self.call("GetInstance", pb.GetInstanceRequest(instanceId=instance_id))
        status = pb.GetInstanceResponse.FromString(raw).workflowState.workflowStatus
        return pb.OrchestrationStatus.Name(status).removeprefix("ORCHESTRATION_STATUS_")

    async def run(self, tasks):
        request = pb.GetWorkItemsRequest(capabilities=[pb.WORKER_CAPABILITY_STATEFUL_HISTORY])
        stream = self.channel.unary_stream(f"{raw_app.SERVICE}/GetWorkItems")
        async for raw in stream(request.SerializeToString()):
            item = pb.WorkItem.FromString(raw)
            if item.HasField("workflowRequest"):
                tasks.create_task(self._turn(item))
            elif item.HasField("activityRequest"):
                tasks.create_task(self._activity(item))

    async def _turn(self, item):
        request = item.workflowRequest
        is_delta = request.HasField("cachedHistory")
        events = [*(() if is_delta else request.pastEvents), *request.newEvents]
        for event in events:
            if event.HasField("executionStarted"):
                self._executions[request.instanceId] = Execution(event.executionStarted)
                self._executions[request.instanceId].is_new = event in request.newEvents
        execution = self._executions[request.instanceId]
        execution.seen.update(event.WhichOneof("eventType") for event in events)
        execution.raised += (event for event in request.newEvents if event.HasField("eventRaised"))
        self._scripts[execution.name](execution)
        response = pb.WorkflowResponse(
            instanceId=request.instanceId,
            completionToken=item.completionToken,
            actions=execution.actions,
        )
        execution.is_new, execution.actions = False, []
        await self.call("CompleteWorkflowTask", response)

    async def _activity(self, item):
        request = item.activityRequest
        async with self._threads:
            response = pb.ActivityResponse(
                instanceId=request.workflowInstance.instanceId,
                taskId=request.taskId,
                result={"value": "x" * int(request.input.value)},
                completionToken=item.completionToken,
            )
            await self.call("CompleteActivityTask", response)


@asynccontextmanager
async def worker(sidecar, *scripts, threads=8):
    async with raw_app.client(sidecar) as link, asyncio.TaskGroup() as tasks:
        connected = Worker(link.channel, scripts, threads)
        running = tasks.create_task(connected.run(tasks))
        yield connected
        running.cancel()
