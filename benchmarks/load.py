"""Closed-loop load through the stock SDK: each user starts a workflow and waits for its output.

Usage: python -m benchmarks.load PORT SIDECAR_PID SHAPE WORKFLOWS USERS. Prints one line of JSON.
"""

import asyncio
import json
import logging
import statistics
import sys
import time

import dapr.ext.workflow as wf
import psutil
from dapr.ext.workflow.aio import DaprWorkflowClient
from dapr.ext.workflow.logger import LoggerOptions

WARM_UP = 5
"""Workflows that run before the clock starts."""


def add_one(ctx, number):
    return number + 1


def chain(ctx, number):
    for _ in range(5):
        number = yield ctx.call_activity(add_one, input=number)
    return number


def fan_out(ctx, number):
    return sum((yield wf.when_all([ctx.call_activity(add_one, input=number) for _ in range(10)])))


SHAPES = {
    "chain": (chain, lambda number: number + 5),
    "fan-out": (fan_out, lambda number: 10 * (number + 1)),
}


def cpu_seconds(process):
    times = process.cpu_times()
    return times.user + times.system


async def measure(endpoint, sidecar, shape, workflows, users):
    client = DaprWorkflowClient(**endpoint)
    workflow, expected = SHAPES[shape]
    latencies = []

    async def user(numbers):
        for number in numbers:
            began = time.perf_counter()
            instance_id = await client.schedule_new_workflow(workflow, input=number)
            state = await client.wait_for_workflow_completion(instance_id, timeout_in_seconds=120)
            latencies.append(time.perf_counter() - began)
            if state.serialized_output != json.dumps(expected(number)):
                raise RuntimeError(f"A workflow gave the wrong output: {state}")

    await user(range(WARM_UP))
    latencies.clear()
    app, numbers = psutil.Process(), iter(range(workflows))
    sidecar_cpu, app_cpu, began = cpu_seconds(sidecar), cpu_seconds(app), time.perf_counter()
    await asyncio.gather(*(user(numbers) for _ in range(users)))
    return {
        "per_second": workflows / (time.perf_counter() - began),
        "p50_ms": statistics.median(latencies) * 1000,
        "sidecar_cpu_ms": (cpu_seconds(sidecar) - sidecar_cpu) / workflows * 1000,
        "app_cpu_ms": (cpu_seconds(app) - app_cpu) / workflows * 1000,
        "workflows_run": WARM_UP + workflows,
    }


def main(port, pid, shape, workflows, users):
    quiet = LoggerOptions(log_level=logging.ERROR)
    endpoint = {"host": "127.0.0.1", "port": port, "logger_options": quiet}
    runtime = wf.WorkflowRuntime(**endpoint)
    runtime.register_activity(add_one)
    runtime.register_workflow(SHAPES[shape][0])
    runtime.start()
    try:
        sidecar = psutil.Process(int(pid))
        figures = asyncio.run(measure(endpoint, sidecar, shape, int(workflows), int(users)))
    finally:
        runtime.shutdown()
    print(json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
