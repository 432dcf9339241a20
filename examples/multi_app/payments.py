"""Charges cards for other apps' workflows, no faster than payments.yaml allows."""

import signal
import time

import dapr.ext.workflow as wf

runtime = wf.WorkflowRuntime()


@runtime.activity
def charge(ctx: wf.WorkflowActivityContext, amount: int):
    time.sleep(0.2)  # The payment provider.
    print(f"charged ${amount} for {ctx.workflow_id}", flush=True)
    return f"paid ${amount}"


if __name__ == "__main__":
    runtime.start()
    signal.pause()
