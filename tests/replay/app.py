"""The app under test. Run as a program, it is the release that RELEASE names.

Each workflow of `CHANGES` takes the steps of `RECORDED` in the release that made the histories, and
its own in the release `changed`.
"""

import os
import sys
import threading
import urllib.error
import urllib.request
from datetime import timedelta

from dapr.ext.workflow import DaprWorkflowClient, WorkflowRuntime

from tests.support import app
from tests.support.sdk import QUIET

RECORDED = "reserve charge wait ship"
CHANGES = {
    "added": "reserve audit charge wait ship",
    "removed": "reserve wait ship",
    "reordered": "charge reserve wait ship",
    "appended": "reserve charge wait ship audit",
    "unwaited": "reserve charge ship",
    "delayed": "reserve timer charge wait ship",
    "raising": "reserve raise",
    "patched": "reserve patch charge wait patch ship",
    "dropped": None,
}
FATAL = {"added": "reserve exit", "removed": "reserve hang"}
LONG = 120


def register(runtime, release="recorded"):
    def taking(steps):
        def order(ctx, _):
            for step in steps.split():
                yield from take(ctx, step)

        return order

    def long(ctx, _):
        for number in range(LONG):
            yield ctx.call_activity("audit" if (release, number) == ("changed", 60) else "charge")

    def guarded(ctx, _):
        if release != "changed":
            yield from take(ctx, "patch")
        yield from take(ctx, "wait")

    def inspect_parent(ctx, _):
        [parent] = app.describe(ctx.get_propagated_history())
        yield ctx.call_activity("ship" if len(parent[3][0]) > 1000 else "audit")

    def pass_on(ctx, size):
        yield ctx.call_activity("repeat", input="x" * size)
        scope = app.PropagationScope.OWN_HISTORY
        yield ctx.call_child_workflow("inspect_parent", instance_id="heir", propagation=scope)

    app.register(runtime)
    for function in (long, guarded, inspect_parent, pass_on):
        runtime.register_workflow(function)
    for name in CHANGES:
        if steps := {"changed": CHANGES, "fatal": FATAL}.get(release, {}).get(name, RECORDED):
            runtime.register_workflow(taking(steps), name=name)
    for name in ("reserve", "charge", "ship", "audit"):
        body = (lambda: None) if __name__ != "__main__" else (lambda: os._exit(9))
        runtime.register_activity(lambda ctx, _, body=body: body(), name=name)


def take(ctx, step):
    match step:
        case "wait":
            yield ctx.wait_for_external_event("go")
        case "timer":
            yield ctx.create_timer(timedelta(days=1))
        case "patch":
            if ctx.is_patched("audit"):
                yield ctx.call_activity("audit")
        case "raise":
            raise KeyError("a customer's \x1b[2Jsecret")
        case "exit":
            os._exit(7)
        case "hang":
            threading.Event().wait()
        case _:
            yield ctx.call_activity(step)


def try_own_calls():
    try:
        DaprWorkflowClient(logger_options=QUIET).schedule_new_workflow("added")
    except Exception as error:
        print("gRPC:", error.code().name, error.details(), flush=True)
    try:
        urllib.request.urlopen(f"http://127.0.0.1:{os.environ['DAPR_HTTP_PORT']}/v1.0/state/a/b")
    except urllib.error.HTTPError as error:
        print("HTTP:", error.read().decode(), flush=True)


if __name__ == "__main__":
    if os.environ.get("OWN_CALLS"):
        try_own_calls()
    worker = WorkflowRuntime(logger_options=QUIET)
    register(worker, os.environ.get("RELEASE", "recorded"))
    worker.start()
    sys.stdin.read()
    os._exit(0)
