"""Checks a healed app from outside, through the SDK and the histories."""

import json
import time
from collections import Counter
from contextlib import suppress

import grpc

from tests.chaos.replicas import each
from tests.support.hub import Hub, kinds, only

TIME_TO_FINISH = 120
"""Seconds. The slowest recovery, that of a dead host's claim, takes under half of it."""

OUTCOMES = {
    "taskScheduled": (("taskCompleted", "taskFailed"), "taskScheduledId"),
    "childWorkflowInstanceCreated": (
        ("childWorkflowInstanceCompleted", "childWorkflowInstanceFailed"),
        "taskScheduledId",
    ),
}


def audit(load):
    """Returns a line of totals, and everything that is wrong."""
    app = load.app
    with app.client() as client, Hub(app.replicas[0].sidecar.grpc_address) as hub:
        stored = set(client.iter_workflow_instance_ids())
        problems = [
            f"{instance_id} was acknowledged, and is lost"
            for instance_id, order in load.orders.items()
            if order.acknowledged and instance_id not in stored
        ]
        orders = {i: order for i, order in load.orders.items() if i in stored}
        for instance_id, order in orders.items():
            if order.shape == "events":
                client.raise_workflow_event(instance_id, "item", data="end")

        deadline = time.monotonic() + TIME_TO_FINISH

        def check(instance_id):
            with suppress(TimeoutError, grpc.RpcError):
                left = max(1, int(deadline - time.monotonic()))
                client.wait_for_workflow_completion(instance_id, timeout_in_seconds=left)
            state = client.get_workflow_state(instance_id)
            if state.runtime_status.name != "COMPLETED":
                return [f"{instance_id} ({state.name}) is {state.runtime_status.name}"]
            found = list(history_problems(hub.history(instance_id)))
            if instance_id in orders:
                found += output_problems(orders[instance_id], json.loads(state.serialized_output))
            return [f"{instance_id} ({state.name}): {problem}" for problem in found]

        found = each(check, sorted(stored))
        late_children = set(client.iter_workflow_instance_ids()) - stored
        found += each(check, sorted(late_children))

    runs = Counter((i, body.task_id) for i, bodies in app.bodies().items() for body in bodies)
    totals = (
        f"{len(found)} workflows, {len(runs)} activities ({runs.total() - len(runs)} run again), "
        f"{len(load.calls)} calls ({sum(map(bool, load.calls))} failed)"
    )
    return totals, problems + [problem for of_one in found for problem in of_one]


def history_problems(history):
    for once in ("executionStarted", "executionCompleted"):
        if (count := kinds(history).count(once)) != 1:
            yield f"{count} {once} events"
    for request, (outcomes, link) in OUTCOMES.items():
        asked = sorted(event.eventId for event in history if event.HasField(request))
        answered = sorted(getattr(body, link) for kind in outcomes for body in only(history, kind))
        if asked != answered or len(set(asked)) != len(asked):
            yield f"{request} {asked} has the outcomes {answered}"
    fired = [timer.timerId for timer in only(history, "timerFired")]
    if len(set(fired)) != len(fired):
        yield f"a timer fired twice among {fired}"


def output_problems(order, output):
    if order.shape != "events":
        if output != order.number + 4:
            yield f"returned {output}, not {order.number + 4}"
    elif (
        len(set(output)) != len(output) or [n for n in output if n in order.events] != order.events
    ):
        yield f"heard the events {output}, and {order.events} were acknowledged"
