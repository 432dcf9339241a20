"""The tests' app, on the stock SDK. Each command prints its findings as lines of JSON."""

import itertools
import json
import signal
import sys
import threading
import time
import uuid
from datetime import timedelta

import dapr.ext.workflow as wf
import grpc

TIMEOUT_SECONDS = 200


def order(ctx, number):
    doubled = yield wf.when_all([ctx.call_activity(double, input=number + n) for n in range(3)])
    yield ctx.create_timer(timedelta(seconds=2))
    shipped = yield ctx.call_child_workflow(ship, input=sum(doubled))
    return shipped + (yield ctx.wait_for_external_event("tip"))


def ship(ctx, number):
    return (yield ctx.call_activity(double, input=number))


def crowd(ctx, size):
    return (yield wf.when_all([ctx.call_activity(linger) for _ in range(size)]))


def long_job(ctx, seconds):
    return (yield ctx.call_activity(toil, input=seconds))


def toil(ctx, seconds):
    """It notes its runs in the log, since the workflow hears of only one of them."""
    tell({"began": time.time(), "id": ctx.workflow_id})
    time.sleep(seconds)
    tell({"ended": time.time(), "id": ctx.workflow_id})
    return seconds


def double(ctx, number):
    return 2 * number


def linger(ctx):
    began = time.time()
    time.sleep(0.5)
    return began, time.time()


def start_worker():
    runtime = wf.WorkflowRuntime(maximum_thread_pool_workers=32)
    for workflow in (order, ship, crowd, long_job):
        runtime.register_workflow(workflow)
    for activity in (double, linger, toil):
        runtime.register_activity(activity)
    runtime.start()
    return runtime


def tell(finding):
    print(json.dumps(finding) + "\n", end="", flush=True)  # One write, as threads share the log.


def finished(client, instance_id):
    state = client.wait_for_workflow_completion(instance_id, timeout_in_seconds=TIMEOUT_SECONDS)
    assert state.runtime_status.name == "COMPLETED", state
    return json.loads(state.serialized_output)


def until_acknowledged(call, *arguments, **options):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while True:
        try:
            return call(*arguments, **options)
        except grpc.RpcError as error:
            if error.code() is grpc.StatusCode.ALREADY_EXISTS:
                return None  # An earlier try was stored, and its answer was lost.
            if error.code() is not grpc.StatusCode.UNAVAILABLE or time.monotonic() > deadline:
                raise
            time.sleep(0.2)


def work():
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    runtime = start_worker()
    stop.wait()
    runtime.shutdown()


def work_once():
    runtime = start_worker()
    ship_one("once")
    runtime.shutdown()


def ship_one(instance_id):
    client = wf.DaprWorkflowClient()
    tell(finished(client, client.schedule_new_workflow(ship, input=21, instance_id=instance_id)))


def start_long_jobs(seconds, *instance_ids):
    client = wf.DaprWorkflowClient()
    for each in instance_ids:
        until_acknowledged(
            client.schedule_new_workflow, long_job, input=int(seconds), instance_id=each
        )
    tell(len(instance_ids))


def start_waiting(instance_id):
    client = wf.DaprWorkflowClient()
    until_acknowledged(client.schedule_new_workflow, order, input=0, instance_id=instance_id)
    tell(client.wait_for_workflow_start(instance_id).runtime_status.name)


def tip(instance_id):
    client = wf.DaprWorkflowClient()
    until_acknowledged(client.raise_workflow_event, instance_id, "tip", data=1)
    tell(until_acknowledged(finished, client, instance_id))


def outputs(*instance_ids):
    client = wf.DaprWorkflowClient()
    tell([until_acknowledged(finished, client, each) for each in instance_ids])


def status(instance_id):
    state = wf.DaprWorkflowClient().get_workflow_state(instance_id)
    tell(state and state.runtime_status.name)


def peak():
    """The most activities that ran at once, out of eight that were all due."""
    client = wf.DaprWorkflowClient()
    spans = finished(client, client.schedule_new_workflow(crowd, input=8))
    tell(max(sum(began <= instant < ended for began, ended in spans) for instant, _ in spans))


def load():
    """Places orders until standard input ends, and then tells how each one turned out."""
    client, run = wf.DaprWorkflowClient(), uuid.uuid4().hex[:8]
    stop = threading.Event()
    threading.Thread(target=lambda: (sys.stdin.read(), stop.set()), daemon=True).start()
    for number in itertools.count():
        instance_id = f"{run}-{number}"
        until_acknowledged(
            client.schedule_new_workflow, order, input=number, instance_id=instance_id
        )
        until_acknowledged(client.raise_workflow_event, instance_id, "tip", data=1)
        tell({"placed": number})
        if stop.wait(0.3):
            break
    outputs = [until_acknowledged(finished, client, f"{run}-{n}") for n in range(number + 1)]
    tell({"outputs": outputs})


if __name__ == "__main__":
    offered = work, work_once, ship_one, start_long_jobs, outputs, start_waiting, tip
    commands = {each.__name__: each for each in (*offered, status, peak, load)}
    commands[sys.argv[1]](*sys.argv[2:])
