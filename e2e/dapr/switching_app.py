"""The worker of both apps of the switch-over, `orders` and `payments`.

With HOLD=1, `charge` never returns. Each activity adds a line to the file that RUNS names.
"""

import os
import threading
from datetime import timedelta

import dapr.ext.workflow as wf

runtime = wf.WorkflowRuntime(maximum_thread_pool_workers=16)


def ran(ctx, name):
    with open(os.environ["RUNS"], "a") as runs:
        print(ctx.workflow_id, name, file=runs)


@runtime.activity
def reserve(ctx, amount):
    ran(ctx, "reserve")
    return amount


@runtime.activity
def charge(ctx, amount):
    ran(ctx, "charge")
    if os.environ.get("HOLD"):
        threading.Event().wait()
    return -amount


@runtime.workflow
def approval(ctx, amount):
    reserved = yield ctx.call_activity(reserve, input=amount)
    return [reserved, (yield ctx.wait_for_external_event("go"))]


@runtime.workflow
def audit(ctx, _):
    yield ctx.wait_for_external_event("go")
    return ctx.get_propagated_history().get_app_ids()


@runtime.workflow
def order(ctx, amount):
    reserved = yield ctx.call_activity("reserve", input=amount, app_id="payments")
    child = {"app_id": "payments", "propagation": wf.PropagationScope.OWN_HISTORY}
    others = [
        ctx.call_activity("charge", input=amount, app_id="payments"),
        ctx.call_child_workflow("audit", instance_id=f"{ctx.instance_id}-audit", **child),
        ctx.call_child_workflow(approval, input=amount, instance_id=f"{ctx.instance_id}-approval"),
    ]
    return [reserved, *(yield wf.when_all(others))]


@runtime.workflow
def family(ctx, _):
    return (yield ctx.call_child_workflow(approval, input=1))


@runtime.workflow
def stranded(ctx, _):
    """No daprd runs the app `late`, so its first turn cannot send all of its work."""
    calls = [ctx.call_activity("reserve", input=1, app_id=app) for app in ("orders", "late")]
    return (yield wf.when_all(calls))


@runtime.workflow
def ticker(ctx, count):
    """It keeps writing for as long as daprd runs it."""
    yield ctx.create_timer(timedelta(milliseconds=300))
    if not os.environ.get("HOLD"):
        return count > 0
    ctx.continue_as_new(count + 1)


if __name__ == "__main__":
    runtime.start()
    threading.Event().wait()
