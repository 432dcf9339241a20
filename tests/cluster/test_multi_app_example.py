"""The three-app example, run as its page says: `perdure run`, each app on a store of its own."""

import json
import subprocess
import sys
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from pathlib import Path

import pytest

from tests.support.servers import HOST, free_port
from tests.support.sidecar import clean_environment
from tests.support.waiting import TIMEOUT_SECONDS, eventually

EXAMPLE = Path(__file__).parents[2] / "examples" / "multi_app"
ORDERS = [f"order-{number}" for number in range(12)]


class App:
    def __init__(self, name, cluster, directory):
        self.port, self.log = free_port(), directory / f"{name}.log"
        files, config = cluster.certificate(name), EXAMPLE / f"{name}.yaml"
        self._command = [
            *(sys.executable, "-m", "perdure_cli", "run", f"--app-id={name}"),
            *(f"--data-dir={directory / name}", f"--dapr-http-port={self.port}"),
            f"--scheduler-host-address={cluster.schedulers[0].address}",
            f"--dapr-internal-grpc-listen-address={HOST}",
            *(f"--tls-cert={files.cert}", f"--tls-key={files.key}", f"--tls-ca={files.ca}"),
            *([f"--config={config}"] if config.exists() else []),
            *("--", sys.executable, EXAMPLE / f"{name}.py"),
        ]
        self._process = None

    def start(self):
        with self.log.open("a") as log:
            self._process = subprocess.Popen(
                self._command, env=clean_environment(), stdout=log, stderr=log
            )
        eventually(lambda: self.call("GET", "healthz")[0] == 204)

    def stop(self):
        if self._process:
            self._process.terminate()
            self._process.wait(TIMEOUT_SECONDS)

    def call(self, method, path, body=None):
        try:
            with closing(HTTPConnection(HOST, self.port, timeout=TIMEOUT_SECONDS)) as connection:
                connection.request(method, f"/v1.0/{path}", body and json.dumps(body))
                response = connection.getresponse()
                return response.status, json.loads(response.read() or "{}")
        except ConnectionError:
            return None, {}

    def state(self, instance_id, app_id=""):
        return self.call("GET", f"workflows/dapr/{instance_id}?appID={app_id}")[1]


@pytest.fixture
def apps(cluster, tmp_path):
    with ExitStack() as stack:
        apps = [App(name, cluster, tmp_path) for name in ("orders", "payments", "shipping")]
        for app in apps:
            stack.callback(lambda app=app: print(app.log.exists() and app.log.read_text()[-3000:]))
            stack.callback(app.stop)
        yield apps


@pytest.mark.full_only
def test_orders_finish_across_a_restart_of_each_app(apps):
    orders, payments, shipping = apps
    orders.start()
    for order in ORDERS:
        path = f"workflows/dapr/process_order/start?instanceID={order}"
        assert orders.call("POST", path, {"amount": 7, "address": "Quay 1"})[0] == 202
    eventually(lambda: "No sidecar of app 'payments' is running" in orders.log.read_text())
    assert orders.state(ORDERS[0])["runtimeStatus"] == "RUNNING"

    payments.start()
    eventually(lambda: "charged" in payments.log.read_text())
    for app in (payments, orders):
        app.stop()
        app.start()
    shipping.start()
    eventually(lambda: orders.state(f"{ORDERS[0]}-parcel", "shipping").get("runtimeStatus"))
    shipping.stop()
    shipping.start()

    for order in ORDERS:
        path = f"workflows/dapr/{order}-parcel/raiseEvent/delivered?appID=shipping"
        eventually(lambda path=path: orders.call("POST", path)[0] == 202)
    for order in ORDERS:
        eventually(lambda order=order: orders.state(order).get("runtimeStatus") == "COMPLETED")
        output = orders.state(order)["properties"]["dapr.workflow.output"]
        assert json.loads(output) == "paid $7; delivered to Quay 1"
        assert f"charged $7 for {order}\n" in payments.log.read_text()
    gates = ["fast_path=true" in app.log.read_text().lower() for app in apps]
    assert gates == [True, False, False]
