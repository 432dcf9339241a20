"""An app whose workflow calls an activity of the app `payments`, and tells how that ended."""

import json
import sys
import threading

import dapr.ext.workflow as wf


def attempt(ctx, activity):
    try:
        return (yield ctx.call_activity(activity, input=21, app_id="payments"))
    except wf.TaskFailedError as error:
        return error.details.error_type


def work():
    runtime = wf.WorkflowRuntime()
    runtime.register_workflow(attempt)
    for name in ("charge", "refund"):
        runtime.register_activity(lambda _ctx, amount: 2 * amount, name=name)
    runtime.start()
    threading.Event().wait()


def call(activity):
    client = wf.DaprWorkflowClient()
    instance_id = client.schedule_new_workflow(attempt, input=activity)
    state = client.wait_for_workflow_completion(instance_id, timeout_in_seconds=120)
    print(json.dumps(json.loads(state.serialized_output)))


if __name__ == "__main__":
    {"work": work, "call": call}[sys.argv[1]](*sys.argv[2:])
