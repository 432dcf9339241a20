"""Takes orders. It calls an activity of `payments`, and starts a child workflow in `shipping`."""

import signal

import dapr.ext.workflow as wf

runtime = wf.WorkflowRuntime()


@runtime.workflow
def process_order(ctx: wf.DaprWorkflowContext, order: dict):
    receipt = yield ctx.call_activity("charge", input=order["amount"], app_id="payments")
    parcel = yield ctx.call_child_workflow(
        "ship", input=order["address"], instance_id=f"{ctx.instance_id}-parcel", app_id="shipping"
    )
    return f"{receipt}; {parcel}"


if __name__ == "__main__":
    runtime.start()
    signal.pause()
