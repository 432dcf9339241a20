"""The app that the size and offload tests run. As a program, it is a worker for one address."""

import hashlib
import sys
from collections import defaultdict
from datetime import timedelta

from dapr.ext.workflow import WorkflowRuntime, when_all

from perdure.workflow import continue_as_new_suggested
from tests.support.sdk import endpoint, fresh

KIB, MIB = 1 << 10, 1 << 20
PLAINTEXT = "plaintext-"

seen = defaultdict(list)
"""What the code of each instance saw, on every run and replay in this process."""


def text(size, seed=""):
    """Its JSON, which is what the sidecar measures, has exactly `size` bytes."""
    unit = f"{PLAINTEXT}{seed}."
    return (unit * (size // len(unit) + 1))[: size - 2]


def digest(value):
    return hashlib.sha256(value.encode()).hexdigest()


def produce(ctx, order):
    return text(*order)


def echo(ctx, value):
    return value


def call_model(ctx, conversation):
    return len(conversation)


def small(ctx, value):
    return (yield ctx.call_activity("echo", input=value))


def relay(ctx, value):
    """Takes its input through an activity and a child, and returns it if an event has it too."""
    value = yield ctx.call_activity("echo", input=value)
    value = yield ctx.call_child_workflow("small", input=value, instance_id=f"{ctx.instance_id}-c")
    event = yield ctx.wait_for_external_event("go")
    return event if event == value else "the event differs"


def mirror(ctx, value):
    event = yield ctx.wait_for_external_event("go")
    return event if event == value else "the event differs"


def collect(ctx, first):
    """Has a text produced for each event, until an empty one. Returns the digests of them all."""
    digests = [digest(first)]
    while True:
        ctx.set_custom_status(f"{PLAINTEXT}{len(digests)}")
        if not (order := (yield ctx.wait_for_external_event("more"))):
            return digests
        digests.append(digest((yield ctx.call_activity("produce", input=order))))


def report(ctx, size):
    result = yield ctx.call_activity("produce", input=[size, "report"])
    seen[ctx.instance_id].append(digest(result))
    yield ctx.call_child_workflow("small", input=result[:MIB], instance_id=f"{ctx.instance_id}-c")
    ctx.set_custom_status("waiting")
    yield ctx.wait_for_external_event("go")
    return digest(result)


def branching(ctx, _):
    """Each event is a number of steps. A step differs in kind once the suggestion has come."""
    answers = []
    while steps := (yield ctx.wait_for_external_event("steps")):
        for _ in range(steps):
            yield ctx.call_activity("produce", input=[256 * KIB])
            answers.append(continue_as_new_suggested(ctx))
            if answers[-1]:
                yield ctx.create_timer(timedelta(milliseconds=1))
            else:
                yield ctx.call_activity("echo")
        seen[ctx.instance_id].append(list(answers))
        ctx.set_custom_status(str(len(answers)))
    return answers


def heedless(ctx, renewed):
    """Never reads the suggestion in its first generation, so that the event is left unprocessed."""
    if not renewed:
        for _ in range(9):
            yield ctx.call_activity("produce", input=[256 * KIB])
        yield ctx.wait_for_external_event("go")
        return ctx.continue_as_new(True, save_events=True)
    kept = yield ctx.wait_for_external_event("kept")
    yield ctx.call_activity("echo")
    return [kept, continue_as_new_suggested(ctx)]


def renew(ctx, value):
    if isinstance(value, list):
        ctx.set_custom_status("renewed")
    ctx.continue_as_new([(yield ctx.wait_for_external_event("renew"))], save_events=True)


def endless(ctx, state):
    """Obeys the suggestion. In generation `last` it takes two steps, and waits to be stopped."""
    number, steps = len(state["steps"]), 0
    while not continue_as_new_suggested(ctx):
        if (number, steps) == (state["last"], 2):
            ctx.set_custom_status("resting")
            yield ctx.wait_for_external_event("stop")
            return [state["steps"], digest((yield ctx.wait_for_external_event("carried")))]
        yield ctx.call_activity("produce", input=[state["size"], f"{number}-{steps}"])
        steps += 1
        seen[ctx.instance_id].append(number)
    ctx.continue_as_new(state | {"steps": [*state["steps"], steps]}, save_events=True)


def agent(ctx, plan):
    """Sends the whole conversation with each call. Before call `pause`, it waits for an event."""
    conversation, total = text(400 * KIB), 0
    for step in range(plan["calls"]):
        if step == plan.get("pause"):
            ctx.set_custom_status("waiting")
            yield ctx.wait_for_external_event("go")
        total += yield ctx.call_activity("call_model", input=conversation)
        conversation += text(5 * KIB, step)
    return total


def gather(ctx, count):
    orders = ([20 * KIB, number] for number in range(count))
    results = yield when_all([ctx.call_activity("produce", input=order) for order in orders])
    ctx.set_custom_status("waiting")
    yield ctx.wait_for_external_event("go")
    return digest("".join(results))


def register(runtime):
    for activity in produce, echo, call_model:
        runtime.register_activity(fresh(activity), name=activity.__name__)
    for workflow in (
        *(small, relay, mirror, collect, report),
        *(branching, heedless, renew, endless, agent, gather),
    ):
        runtime.register_workflow(fresh(workflow), name=workflow.__name__)


if __name__ == "__main__":
    worker = WorkflowRuntime(**endpoint(sys.argv[1]))
    register(worker)
    worker.start()
    sys.stdin.read()
    worker.shutdown()
