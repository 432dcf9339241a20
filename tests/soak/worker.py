"""The app under soak, on the stock SDK. Usage: worker.py ADDRESS. It ends when its input does."""

import os
import sys
from datetime import timedelta

from dapr.ext.workflow import WorkflowRuntime, when_all

from tests.support.sdk import endpoint

DOCUMENT_BYTES = 20_000
"""Enough to be offloaded."""

runtime = WorkflowRuntime(**endpoint(sys.argv[1]))


@runtime.activity
def render(ctx, number):
    return f"{number} {os.urandom(DOCUMENT_BYTES // 2).hex()}"


@runtime.workflow
def part(ctx, number):
    return (yield ctx.call_activity(render, input=number))


@runtime.workflow
def order(ctx, plan):
    """Returns twice its number, plus one."""
    if "documents" not in plan:
        numbers = (plan["number"], plan["number"] + 1)
        documents = yield when_all([ctx.call_child_workflow(part, input=n) for n in numbers])
        return ctx.continue_as_new(plan | {"documents": documents})
    yield ctx.create_timer(timedelta(seconds=plan["nap"]))
    return sum(int(document.split()[0]) for document in plan["documents"])


@runtime.workflow
def eternal(ctx, rounds):
    """Continues as new, with a child each time, until it is told to stop. Returns its rounds."""
    yield ctx.call_child_workflow(part, input=rounds, instance_id=f"round-{rounds}")
    try:
        yield ctx.wait_for_external_event("stop", timeout=timedelta(seconds=2))
    except TimeoutError:
        return ctx.continue_as_new(rounds + 1, save_events=True)
    return rounds + 1


runtime.start()
sys.stdin.read()
os._exit(0)
