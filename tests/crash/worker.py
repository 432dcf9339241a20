"""The app of the crash tests, in a process of its own. Usage: worker.py ADDRESS DIRECTORY

Each run of an activity is written to DIRECTORY/journal. A step named `first` or `last` waits for a
file of that name in DIRECTORY. The process ends when its standard input does.
"""

import asyncio
import os
import sys
from datetime import timedelta
from pathlib import Path

from dapr.ext.workflow import WorkflowRuntime, when_all

from tests.support.sdk import endpoint

address, directory = sys.argv[1], Path(sys.argv[2])
journal = os.open(directory / "journal", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
runtime = WorkflowRuntime(**endpoint(address), maximum_concurrent_activity_work_items=1000)
gates = {}


async def appearance_of(path):
    while not os.path.exists(path):  # noqa: ASYNC110, ASYNC240
        await asyncio.sleep(0.01)


@runtime.activity
async def step(ctx, work):
    name, number = work
    key = f"{ctx.workflow_id}/{name}"
    os.write(journal, f"{key}\n".encode())
    if name in ("first", "last"):
        if name not in gates:
            gates[name] = asyncio.ensure_future(appearance_of(directory / name))
        await asyncio.shield(gates[name])
    return {"key": key, "number": number + 1}


def add_one(ctx, name, number):
    return (yield ctx.call_activity(step, input=[name, number]))["number"]


@runtime.workflow
def inner(ctx, number):
    return (yield from add_one(ctx, "inner", number))


@runtime.workflow
def order(ctx, plan):
    """Whatever its shape, it returns its number plus three."""
    shape, number = plan
    if shape != "continued":
        number = yield from add_one(ctx, "first", number)
    match shape:
        case "chain" | "continued":
            number = yield from add_one(ctx, "second", number)
        case "fan-out":
            parts = yield when_all([ctx.call_activity(step, input=[n, number]) for n in "abc"])
            number = sum(part["number"] for part in parts) // 3
        case "timer":
            yield ctx.create_timer(timedelta(seconds=1))
            number += 1
        case "child":
            number = yield ctx.call_child_workflow(inner, input=number)
        case "event":
            number += yield ctx.wait_for_external_event("add")
        case "continue":
            return ctx.continue_as_new(["continued", number])
    return (yield from add_one(ctx, "last", number))


runtime.start()
sys.stdin.read()
os._exit(0)
