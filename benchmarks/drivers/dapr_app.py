"""The load through the stock Python SDK. Its argument is the sidecar's gRPC address."""

import asyncio
import json
import logging
import sys

import dapr.ext.workflow as wf
from dapr.ext.workflow.aio import DaprWorkflowClient
from dapr.ext.workflow.logger import LoggerOptions

from benchmarks.drivers.closed_loop import CHAIN_LENGTH, FAN_OUT_WIDTH, serve


def add_one(ctx, number):
    return number + 1


def chain(ctx, number):
    for _ in range(CHAIN_LENGTH):
        number = yield ctx.call_activity(add_one, input=number)
    return number


def fan_out(ctx, number):
    tasks = [ctx.call_activity(add_one, input=number) for _ in range(FAN_OUT_WIDTH)]
    return sum((yield wf.when_all(tasks)))


WORKFLOWS = {"chain": chain, "fan-out": fan_out}


async def drive(endpoint):
    client = DaprWorkflowClient(**endpoint)

    async def run(shape, number):
        instance_id = await client.schedule_new_workflow(WORKFLOWS[shape], input=number)
        state = await client.wait_for_workflow_completion(instance_id, timeout_in_seconds=120)
        return json.loads(state.serialized_output or "null")

    await serve(run)


def main(address):
    host, port = address.split(":")
    quiet = LoggerOptions(log_level=logging.ERROR)
    endpoint = {"host": host, "port": port, "logger_options": quiet}
    runtime = wf.WorkflowRuntime(**endpoint)
    runtime.register_activity(add_one)
    for workflow in WORKFLOWS.values():
        runtime.register_workflow(workflow)
    runtime.start()
    try:
        asyncio.run(drive(endpoint))
    finally:
        runtime.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
