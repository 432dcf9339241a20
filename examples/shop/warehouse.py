"""Reserves stock for orders. It has no workflow, and is reached through service invocation."""

import json
import os
from http.server import BaseHTTPRequestHandler, HTTPServer

from dapr.clients import DaprClient

STOCK = {"kettle": 5, "teapot": 2}


def handle(method: str, order: dict) -> bool:
    """Reservations are kept by order, so an activity that runs twice reserves only once."""
    with DaprClient() as dapr:
        reservations = json.loads(dapr.get_state("statestore", order["item"]).data or "{}")
        reservations.pop(order["id"], None)
        if method == "reserve":
            if sum(reservations.values()) + order["quantity"] > STOCK.get(order["item"], 0):
                return False
            reservations[order["id"]] = order["quantity"]
        dapr.save_state("statestore", order["item"], json.dumps(reservations))
    print(f"{method}: {order['quantity']} x {order['item']} for {order['id']}")
    return True


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(404)  # daprd asks for subscriptions and actors, and this app has none.

    def do_POST(self):
        order = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        answer = json.dumps(handle(self.path.strip("/"), order)).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(answer)

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    HTTPServer(("127.0.0.1", int(os.environ["APP_PORT"])), Handler).serve_forever()
