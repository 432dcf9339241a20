"""An order service for Kubernetes. Nothing here is specific to Perdure: it is the Dapr SDK.

python app.py work     runs workflows and activities until it is told to stop
python app.py order    places an order and waits for it, whichever replica runs it
"""

import argparse
import signal
import threading
from datetime import timedelta

import dapr.ext.workflow as wf

PRICES = {"laptop": 1200, "monitor": 300, "keyboard": 80}


def process_order(ctx: wf.DaprWorkflowContext, items: list[str]):
    prices = yield wf.when_all([ctx.call_activity(reserve, input=item) for item in items])
    yield ctx.call_activity(charge, input=sum(prices))
    yield ctx.create_timer(timedelta(seconds=1))
    return f"paid ${sum(prices)}, shipped {len(items)} items"


def reserve(ctx: wf.WorkflowActivityContext, item: str):
    print(f"{ctx.workflow_id}: reserved a {item}")
    return PRICES[item]


def charge(ctx: wf.WorkflowActivityContext, amount: int):
    print(f"{ctx.workflow_id}: charged ${amount}")


def work():
    runtime = wf.WorkflowRuntime()
    runtime.register_workflow(process_order)
    runtime.register_activity(reserve)
    runtime.register_activity(charge)

    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    runtime.start()
    stop.wait()
    runtime.shutdown()


def order():
    client = wf.DaprWorkflowClient()
    order_id = client.schedule_new_workflow(process_order, input=list(PRICES))
    state = client.wait_for_workflow_completion(order_id, timeout_in_seconds=120)
    state.raise_if_failed()
    print(f"Order {order_id} is {state.runtime_status.name}: {state.serialized_output}")


if __name__ == "__main__":
    commands = {"work": work, "order": order}
    parser = argparse.ArgumentParser()
    parser.add_argument("command", choices=commands)
    commands[parser.parse_args().command]()
