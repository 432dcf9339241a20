"""Workflows that these tests need beyond those of the simulation."""

from datetime import timedelta
from functools import cache
from itertools import count

from dapr.ext.workflow._durabletask import task

from tests.simulation import worker
from tests.simulation.workflows import step


def impatient(ctx, seconds):
    """Ends on its event, without waiting for its activity."""
    step(ctx, "slow", seconds)
    return (yield ctx.wait_for_external_event("approve"))


def parent(ctx, plan):
    child_id = plan.pop("child_id")
    return (yield ctx.call_sub_orchestrator("chain", input=plan, instance_id=child_id))


def busy_tree(ctx, durations):
    plans = [{"steps": 1, "seconds": seconds} for seconds in durations]
    yield task.when_all([ctx.call_sub_orchestrator("chain", input=plan) for plan in plans])


def heavy(ctx, ballast):
    yield ctx.wait_for_external_event("approve")
    return len(ballast)


def chat(ctx, timeout):
    for answered in count():
        try:
            yield ctx.wait_for_external_event("approve", timeout=timedelta(seconds=timeout))
        except TimeoutError:
            return answered
    return None


def order(ctx, _):
    yield step(ctx, "charge", name="charge")
    yield ctx.wait_for_external_event("approve")
    return (yield step(ctx, "ship", name="ship"))


def attempt(ctx, plan):
    """Runs one activity, and returns its result or the type of its error."""
    try:
        return (yield step(ctx, "done", plan["seconds"], plan["name"], plan.get("app")))
    except task.TaskFailedError as error:
        return error.details.error_type


def naps(ctx, plan):
    """Each generation waits for a child that sleeps."""
    yield ctx.call_sub_orchestrator("sleeper", input=plan["seconds"])
    if plan["rounds"] > 1:
        ctx.continue_as_new(plan | {"rounds": plan["rounds"] - 1})


@cache
def register():
    for workflow in (impatient, parent, busy_tree, heavy, chat, order, attempt, naps):
        worker._REGISTRY.add_orchestrator(workflow)
