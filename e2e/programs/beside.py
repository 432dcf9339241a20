"""An app that uses state as well as workflows. Each command prints its finding as JSON."""

import os
import signal
import socket
import sys
import threading
import time
from contextlib import suppress

import dapr.ext.workflow as wf
import grpc
from dapr.clients import DaprClient
from shop import finished, tell, until_acknowledged

stopping, held = threading.Event(), []


def checkout(ctx, held_in):
    return (yield ctx.call_activity(save, input=held_in))


def save(ctx, held_in):
    """In the pod named `held_in`, it calls daprd only once that pod is stopping."""
    if held_in == os.environ["HOSTNAME"]:
        held.append(ctx.workflow_id)
        tell("waiting for SIGTERM")
        stopping.wait()
        time.sleep(1.5)  # A daprd that stopped along with the app would be gone by now.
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


def may_need_this_worker(instance_id):
    """A sidecar that is stopping answers no queries, and exits once it has the results."""
    with suppress(grpc.RpcError):
        state = wf.DaprWorkflowClient().get_workflow_state(instance_id)
        return state.runtime_status.name == "RUNNING"
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", int(os.environ["DAPR_GRPC_PORT"]))) == 0


def work():
    signal.signal(signal.SIGTERM, lambda *_: stopping.set())
    runtime = start_worker()
    stopping.wait()
    while any(map(may_need_this_worker, held)):  # The SDK's shutdown would drop a result.
        time.sleep(0.1)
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
