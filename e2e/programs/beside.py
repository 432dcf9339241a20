"""An app that uses state as well as workflows. Each command prints its finding as JSON."""

import os
import signal
import sys
import threading
import time

import dapr.ext.workflow as wf
from dapr.clients import DaprClient
from shop import finished, tell, until_acknowledged

stopping = threading.Event()


def checkout(ctx, held_in):
    return (yield ctx.call_activity(save, input=held_in))


def save(ctx, held_in):
    """In the pod named `held_in`, it calls daprd only once that pod is ending."""
    if held_in == os.environ["HOSTNAME"]:
        tell("waiting for the pod to end")
        while not os.path.exists("/tmp/ending"):
            time.sleep(0.1)
        time.sleep(7)  # A daprd that was told to stop when the pod was would be gone by now.
    with DaprClient() as client:
        client.save_state("statestore", "saved-by", os.environ["HOSTNAME"])
        return client.get_state("statestore", "saved-by").text()


def start_worker():
    runtime = wf.WorkflowRuntime()
    runtime.register_workflow(checkout)
    runtime.register_activity(save)
    DaprClient().close()  # It waits until both sidecars are ready.
    runtime.start()
    return runtime


def work():
    signal.signal(signal.SIGTERM, lambda *_: stopping.set())
    runtime = start_worker()
    stopping.wait()
    runtime.shutdown()


def start(instance_id, held_in=""):
    schedule = wf.DaprWorkflowClient().schedule_new_workflow
    until_acknowledged(schedule, checkout, input=held_in, instance_id=instance_id)
    tell(instance_id)


def output(instance_id):
    tell(until_acknowledged(finished, wf.DaprWorkflowClient(), instance_id))


def work_once(shut_down=""):
    runtime = start_worker()
    start("once")
    output("once")
    runtime.shutdown()
    if shut_down:
        DaprClient().shutdown()


if __name__ == "__main__":
    commands = {each.__name__: each for each in (work, start, output, work_once)}
    commands[sys.argv[1]](*sys.argv[2:])
