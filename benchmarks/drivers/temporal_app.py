"""The load on Temporal. Its argument is the server's address."""

import asyncio
import sys
import uuid
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from benchmarks.drivers.closed_loop import CHAIN_LENGTH, FAN_OUT_WIDTH, serve

QUEUE = "benchmark"


@activity.defn
async def add_one(number: int) -> int:
    return number + 1


def call(number):
    return workflow.execute_activity(add_one, number, start_to_close_timeout=timedelta(minutes=1))


@workflow.defn
class Chain:
    @workflow.run
    async def run(self, number: int) -> int:
        for _ in range(CHAIN_LENGTH):
            number = await call(number)
        return number


@workflow.defn
class FanOut:
    @workflow.run
    async def run(self, number: int) -> int:
        return sum(await asyncio.gather(*(call(number) for _ in range(FAN_OUT_WIDTH))))


WORKFLOWS = {"chain": Chain, "fan-out": FanOut}


async def main(address):
    client = await Client.connect(address)

    def run(shape, number):
        entry = WORKFLOWS[shape].run
        return client.execute_workflow(entry, number, id=uuid.uuid4().hex, task_queue=QUEUE)

    # The other SDKs have no sandbox, so Temporal is not made to pay for one.
    async with Worker(
        client,
        task_queue=QUEUE,
        workflows=list(WORKFLOWS.values()),
        activities=[add_one],
        workflow_runner=UnsandboxedWorkflowRunner(),
    ):
        await serve(run)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
