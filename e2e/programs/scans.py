"""A workflow with a 20 MiB activity result, on the stock SDK with its default limits."""

import hashlib
import os
import sys
import time

import dapr.ext.workflow as wf
from shop import TIMEOUT_SECONDS, finished, tell, until_acknowledged

SIZE = 20 << 20


def review(ctx):
    image = yield ctx.call_activity(scan)
    digest = hashlib.sha256(image.encode()).hexdigest()
    ctx.set_custom_status(digest)
    yield ctx.wait_for_external_event("approved")
    return {"size": len(image), "digest": digest}


def scan(ctx):
    return os.urandom(SIZE // 2).hex()  # Different if it runs again.


def begin(client, instance_id):
    """Tells the result's digest, once the workflow is waiting."""
    until_acknowledged(client.schedule_new_workflow, review, instance_id=instance_id)
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while True:
        state = until_acknowledged(client.get_workflow_state, instance_id)
        if state.serialized_custom_status:
            return state.serialized_custom_status.strip('"')
        assert state.runtime_status.name in ("PENDING", "RUNNING"), state
        assert time.monotonic() < deadline, state
        time.sleep(0.5)


def approve(client, instance_id):
    until_acknowledged(client.raise_workflow_event, instance_id, "approved")
    return until_acknowledged(finished, client, instance_id)


def purge(client, instance_id):
    until_acknowledged(client.purge_workflow, instance_id)


if __name__ == "__main__":
    runtime = wf.WorkflowRuntime()
    runtime.register_workflow(review)
    runtime.register_activity(scan)
    runtime.start()
    try:
        command = {each.__name__: each for each in (begin, approve, purge)}[sys.argv[1]]
        tell(command(wf.DaprWorkflowClient(), sys.argv[2]))
    finally:
        runtime.shutdown()
