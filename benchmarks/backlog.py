"""Queues 100,000 activities behind a global limit, and measures memory, order and fairness.

The workers speak the protocol directly, since an SDK would spend minutes on replay.
"""

import argparse
import asyncio
import tempfile
import time
from collections import Counter
from itertools import accumulate

import grpc

from benchmarks.usage import peak_mib
from perdure.wire import taskhub_pb2 as pb
from tests.support.cluster import Cluster

LIMIT = 99


class Worker:
    def __init__(self, address, width, opened, log):
        self._channel = grpc.aio.insecure_channel(address)
        self._width = width
        self._opened = opened
        self._log = log
        self._outcomes = Counter()
        self.order = []

    def call(self, method, request):
        path = f"/TaskHubSidecarService/{method}"
        return self._channel.unary_unary(path)(request.SerializeToString())

    async def run(self):
        request = pb.GetWorkItemsRequest(capabilities=[pb.WORKER_CAPABILITY_STATEFUL_HISTORY])
        stream = self._channel.unary_stream("/TaskHubSidecarService/GetWorkItems")
        async with asyncio.TaskGroup() as answers:
            async for raw in stream(request.SerializeToString()):
                item = pb.WorkItem.FromString(raw)
                answer = self._turn if item.HasField("workflowRequest") else self._activity
                answers.create_task(answer(item))

    async def _turn(self, item):
        request = item.workflowRequest
        instance_id = request.instanceId
        response = pb.WorkflowResponse(instanceId=instance_id, completionToken=item.completionToken)
        if any(event.HasField("executionStarted") for event in request.newEvents):
            for number in range(self._width):
                task = response.actions.add(id=number).scheduleTask
                task.name, task.input.value = "send", f'"message {number}"'
        self._outcomes[instance_id] += sum(e.HasField("taskCompleted") for e in request.newEvents)
        if self._outcomes[instance_id] == self._width:
            response.actions.add(id=-1).completeWorkflow.workflowStatus = 1
        await self.call("CompleteWorkflowTask", response)

    async def _activity(self, item):
        request = item.activityRequest
        instance_id = request.workflowInstance.instanceId
        self.order.append(int(instance_id) * self._width + request.taskId)
        self._log.append(self)
        await self._opened.wait()
        response = pb.ActivityResponse(
            instanceId=instance_id, taskId=request.taskId, completionToken=item.completionToken
        )
        await self.call("CompleteActivityTask", response)


async def total(sidecars, metric):
    return sum(await asyncio.gather(*(asyncio.to_thread(s.metric, metric) for s in sidecars)))


async def measure(cluster, sidecars, options):
    opened, log = asyncio.Event(), []
    workers = [Worker(s.grpc_address, options.width, opened, log) for s in sidecars]
    running = [asyncio.create_task(worker.run()) for worker in workers]
    while any(sidecar.placement[0] == 0 for sidecar in sidecars):  # noqa: ASYNC110
        await asyncio.sleep(0.1)
    await asyncio.sleep(1)  # Shards follow the workers.
    count = options.activities // options.width
    for number in range(count):
        start = pb.CreateInstanceRequest(instanceId=str(number), name="mailing")
        await workers[0].call("StartInstance", start)
    while await total(sidecars, "limit_waiting") + len(log) < count * options.width:  # noqa: ASYNC110
        await asyncio.sleep(0.5)
    print(f"{await total(sidecars, 'limit_waiting'):.0f} waiting, {len(log)} running", flush=True)

    began = time.monotonic()
    opened.set()
    for number in range(count):
        await workers[0].call(
            "WaitForInstanceCompletion", pb.GetInstanceRequest(instanceId=str(number))
        )
    print(f"drained {len(log)} in {time.monotonic() - began:.0f} s")
    for task in running:
        task.cancel()

    # In the first half every sidecar has a queue of its own, and takes no work from another.
    half = Counter(log[: len(log) // 2])
    for sidecar, worker in zip(sidecars, workers, strict=True):
        order = worker.order[LIMIT : half[worker]]
        overtaken = max(map(int.__sub__, accumulate(order, max), order), default=0)
        print(
            f"sidecar: peak {peak_mib(sidecar.pid):.0f} MiB, {half[worker] / half.total():.0%} "
            f"of the first half, none overtaken by one more than {overtaken} places younger"
        )
    for scheduler in cluster.schedulers:
        print(f"scheduler: peak {peak_mib(scheduler.pid):.0f} MiB")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.backlog", description=__doc__)
    parser.add_argument("--activities", type=int, default=100_000)
    parser.add_argument("--width", type=int, default=500, help="activities a workflow")
    parser.add_argument("--sidecars", type=int, default=3)
    parser.add_argument("--fast-path", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory, Cluster(directory) as cluster:
        sidecars = cluster.start_sidecars(
            options.sidecars,
            fast_path=options.fast_path,
            features=["WorkflowsFastPathWithLimits"],
            workflow={"globalMaxConcurrentActivityInvocations": LIMIT},
        )
        asyncio.run(measure(cluster, sidecars, options))


if __name__ == "__main__":
    main()
