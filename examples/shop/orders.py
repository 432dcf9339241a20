"""Takes orders. Perdure runs the workflow, and daprd serves its activities' other calls."""

import json
import signal
from datetime import timedelta

import dapr.ext.workflow as wf
from dapr.clients import DaprClient
from dapr.clients.grpc._response import TopicEventResponse

runtime = wf.WorkflowRuntime()
RETRY = wf.RetryPolicy(first_retry_interval=timedelta(seconds=1), max_number_of_attempts=30)


@runtime.workflow
def place_order(ctx: wf.DaprWorkflowContext, basket: dict):
    order = {**basket, "id": ctx.instance_id, "status": "received"}
    yield ctx.call_activity(save_order, input=order, retry_policy=RETRY)

    reserved = yield ctx.call_activity(ask_warehouse, input=["reserve", order], retry_policy=RETRY)
    order["status"] = "out of stock"
    if reserved:
        paid = ctx.wait_for_external_event("paid")
        if (yield wf.when_any([paid, ctx.create_timer(timedelta(hours=1))])) == paid:
            order["status"] = "confirmed"
        else:
            yield ctx.call_activity(ask_warehouse, input=["release", order], retry_policy=RETRY)
            order["status"] = "not paid"

    yield ctx.call_activity(save_order, input=order, retry_policy=RETRY)
    yield ctx.call_activity(announce, input=order, retry_policy=RETRY)
    return order["status"]


@runtime.activity
def save_order(ctx: wf.WorkflowActivityContext, order: dict):
    with DaprClient() as dapr:
        dapr.save_state("statestore", order["id"], json.dumps(order))


@runtime.activity
def ask_warehouse(ctx: wf.WorkflowActivityContext, request: list):
    method, order = request
    with DaprClient() as dapr:
        return dapr.invoke_method("warehouse", method, json.dumps(order), http_verb="POST").json()


@runtime.activity
def announce(ctx: wf.WorkflowActivityContext, order: dict):
    with DaprClient() as dapr:
        dapr.publish_event(
            "pubsub", "orders", json.dumps(order), data_content_type="application/json"
        )


def tell_customer(message):
    order = message.data()
    print(f"Mail to the customer: {order['id']} is {order['status']}.")
    return TopicEventResponse("success")


if __name__ == "__main__":
    with DaprClient() as client:
        client.subscribe_with_handler("pubsub", "orders", tell_customer)
        runtime.start()
        signal.pause()
