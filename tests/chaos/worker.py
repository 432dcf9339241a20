"""The app under chaos, on the stock SDK. Usage: worker.py ADDRESS DIRECTORY NAME

Each start of an activity is a line in DIRECTORY/journal. The process ends when its input does.
"""

import asyncio
import json
import os
import sys
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

from dapr.ext.workflow import WorkflowRuntime, when_all

from tests.support.sdk import endpoint

address, directory, host = sys.argv[1], Path(sys.argv[2]), sys.argv[3]
journal = os.open(directory / "journal", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
runtime = WorkflowRuntime(**endpoint(address), maximum_concurrent_activity_work_items=1000)


def note(ctx):
    line = json.dumps([ctx.workflow_id, ctx.task_id, host, time.time()])
    os.write(journal, f"{line}\n".encode())


@runtime.activity
async def add_one(ctx, number):
    note(ctx)
    await asyncio.sleep(0.5)  # So that a fault finds bodies running.
    return number + 1


@runtime.activity
async def work_for(ctx, plan):
    """Ends early once the file is there."""
    seconds, release = plan
    note(ctx)
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline and not os.path.exists(release):  # noqa: ASYNC110, ASYNC240
        await asyncio.sleep(0.25)


@runtime.workflow
def chain(ctx, number):
    for _ in range(4):
        number = yield ctx.call_activity(add_one, input=number)
    return number


@runtime.workflow
def fan_out(ctx, number):
    parts = yield when_all([ctx.call_activity(add_one, input=number + n) for n in range(12)])
    return parts[3] if parts == [number + n + 1 for n in range(12)] else parts


@runtime.workflow
def timers(ctx, number):
    for _ in range(2):
        yield ctx.create_timer(timedelta(seconds=2))
        number = (yield ctx.call_activity(add_one, input=number)) + 1
    return number


@runtime.workflow
def child(ctx, number):
    return (yield ctx.call_activity(add_one, input=number))


@runtime.workflow
def children(ctx, number):
    for _ in range(2):
        twins = yield when_all([ctx.call_child_workflow(child, input=number) for _ in range(2)])
        number = sum(twins) // 2 + 1
    return number


@runtime.workflow
def events(ctx, _):
    heard = []
    while (item := (yield ctx.wait_for_external_event("item"))) != "end":
        heard.append(item)
    return heard


@runtime.workflow
def alarm(ctx, at):
    yield ctx.create_timer(datetime.fromtimestamp(at, UTC))
    yield ctx.call_activity(add_one, input=0)


@runtime.workflow
def long_job(ctx, plan):
    yield ctx.call_activity(work_for, input=plan)


runtime.start()
sys.stdin.read()
os._exit(0)
