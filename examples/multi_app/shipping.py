"""Ships parcels, and waits to hear that each has arrived."""

import signal

import dapr.ext.workflow as wf

runtime = wf.WorkflowRuntime()


@runtime.workflow
def ship(ctx: wf.DaprWorkflowContext, address: str):
    yield ctx.wait_for_external_event("delivered")
    return f"delivered to {address}"


if __name__ == "__main__":
    runtime.start()
    signal.pause()
