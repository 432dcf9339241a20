"""An app that is scaled to zero, and one that calls it."""

import signal
import sys
import threading
from datetime import timedelta

import dapr.ext.workflow as wf
from shop import double, finished, tell


def nap(ctx, seconds):
    yield ctx.create_timer(timedelta(seconds=seconds))
    return "rested"


def call(ctx, app_id):
    return (yield ctx.call_activity(double, input=21, app_id=app_id))


def work():
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    runtime = wf.WorkflowRuntime()
    runtime.register_workflow(nap)
    runtime.register_workflow(call)
    runtime.register_activity(double)
    runtime.start()
    stop.wait()
    runtime.shutdown()


def start(name, argument, *instance_ids):
    client, value = wf.DaprWorkflowClient(), int(argument) if name == "nap" else argument
    for instance_id in instance_ids:
        client.schedule_new_workflow(name, input=value, instance_id=instance_id)
        client.wait_for_workflow_start(instance_id)
    tell(None)


def outputs(*instance_ids):
    client = wf.DaprWorkflowClient()
    tell([finished(client, instance_id) for instance_id in instance_ids])


if __name__ == "__main__":
    {each.__name__: each for each in (work, start, outputs)}[sys.argv[1]](*sys.argv[2:])
