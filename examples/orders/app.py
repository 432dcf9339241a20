"""An order, from checkout to the door. Nothing here is specific to Perdure: it is the Dapr SDK.

perdure run --app-id orders --config examples/orders/config.yaml -- python examples/orders/app.py
"""

import logging
import sys
import time
import uuid
from collections import Counter
from datetime import timedelta

import dapr.ext.workflow as wf
from dapr.ext.workflow.logger import LoggerOptions

APPROVAL_NEEDED_ABOVE = 1000
PAYMENT_RETRIES = wf.RetryPolicy(
    first_retry_interval=timedelta(milliseconds=200),
    backoff_coefficient=2,
    max_number_of_attempts=5,
)

quiet = LoggerOptions(log_level=logging.CRITICAL, log_handler=logging.NullHandler())
runtime = wf.WorkflowRuntime(logger_options=quiet)


# ---- Workflows. They are replayed from history, so all side effects belong in activities.


@runtime.workflow
def process_order(ctx: wf.DaprWorkflowContext, order: dict):
    # Fan-out: every item is reserved at the same time.
    prices = yield wf.when_all([ctx.call_activity(reserve, input=item) for item in order["items"]])
    total = sum(prices)

    # An event: the order sleeps, at no cost, until somebody answers or a day has passed.
    if total > APPROVAL_NEEDED_ABOVE:
        ctx.set_custom_status("awaiting approval")
        try:
            yield ctx.wait_for_external_event("approval", timeout=timedelta(days=1))
        except TimeoutError:
            return "cancelled: nobody approved it"
        ctx.set_custom_status("approved")

    # Retries: the payment provider is having a bad day.
    yield ctx.call_activity(charge, input=total, retry_policy=PAYMENT_RETRIES)

    # A child: shipping has its own history and its own ID.
    tracking = yield ctx.call_child_workflow(ship_order, input=order["address"])
    return f"paid ${total}, shipped as {tracking}"


@runtime.workflow
def ship_order(ctx: wf.DaprWorkflowContext, address: str):
    yield ctx.call_activity(pack)
    # A timer: it could as well be a week, and the app and the sidecar could restart meanwhile.
    yield ctx.create_timer(timedelta(seconds=1))
    return (yield ctx.call_activity(hand_to_courier, input=address))


# ---- Activities. Each runs at least once, and its result is recorded exactly once.

payment_attempts = Counter()


@runtime.activity
def reserve(ctx: wf.WorkflowActivityContext, item: dict):
    say(f"Reserved {item['name']} (${item['price']})")
    return item["price"]


@runtime.activity
def charge(ctx: wf.WorkflowActivityContext, amount: int):
    payment_attempts[ctx.workflow_id] += 1
    attempt = payment_attempts[ctx.workflow_id]
    if attempt < 3:
        say(f"Payment attempt {attempt} timed out; it will be retried")
        raise ConnectionError("the payment provider timed out")
    say(f"Charged ${amount} on attempt {attempt}")


@runtime.activity
def pack(ctx: wf.WorkflowActivityContext):
    say("Packed; the courier comes in a second")


@runtime.activity
def hand_to_courier(ctx: wf.WorkflowActivityContext, address: str):
    say(f"On its way to {address}")
    return f"parcel-{uuid.uuid4().hex[:6]}"


# ---- The customer and the manager.


def say(text: str):
    sys.stdout.write(f"{time.strftime('%H:%M:%S')}  {text}\n")
    sys.stdout.flush()


def place_and_approve(client: wf.DaprWorkflowClient) -> wf.WorkflowState:
    order_id = f"order-{uuid.uuid4().hex[:8]}"
    order = {
        "address": "12 Harbour Street",
        "items": [
            {"name": "a laptop", "price": 1200},
            {"name": "a monitor", "price": 300},
            {"name": "a keyboard", "price": 80},
        ],
    }
    say(f"Placing {order_id}")
    client.schedule_new_workflow(process_order, input=order, instance_id=order_id)

    while (state := client.get_workflow_state(order_id)).serialized_custom_status is None:
        state.raise_if_failed()
        time.sleep(0.1)
    say(f"The order is {state.serialized_custom_status}; a manager approves it")
    client.raise_workflow_event(order_id, "approval")
    return client.wait_for_workflow_completion(order_id, timeout_in_seconds=60)


def main():
    runtime.start()
    try:
        state = place_and_approve(wf.DaprWorkflowClient(logger_options=quiet))
    finally:
        runtime.shutdown()
    state.raise_if_failed()
    say(f"{state.instance_id} is {state.runtime_status.name}: {state.serialized_output}")


if __name__ == "__main__":
    main()
