"""The OpenTelemetry Collector itself takes a sidecar's spans, and passes them on to be checked.

`make traces` runs it. It needs Go, since the Collector is built from its modules.
"""

import socket
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.support import traced_order
from tests.support.sdk import Client
from tests.support.server_install import cache_directory
from tests.support.servers import HOST, _Server, free_port
from tests.support.sidecar import Sidecar
from tests.support.trace_receiver import Receiver
from tests.support.waiting import eventually


@pytest.fixture(scope="module")
def program():
    built = cache_directory() / "opentelemetry-collector"
    source = Path(__file__).with_name("collector")
    subprocess.run(["go", "build", "-o", built, "."], cwd=source, check=True)
    return built


class Collector(_Server):
    """Sends what came in over OTLP on to `/otlp`, and what came in as Zipkin to `/zipkin`."""

    def __init__(self, directory, program, onward):
        super().__init__(directory)
        self._program, self._onward = program, onward
        self._ports = {"grpc": self.port, "http": free_port(), "zipkin": free_port()}
        self.addresses = {name: f"{HOST}:{port}" for name, port in self._ports.items()}

    def _command(self):
        listen = {name: {"endpoint": address} for name, address in self.addresses.items()}
        receivers = {"zipkin": listen.pop("zipkin"), "otlp": {"protocols": listen}}
        config = {
            "receivers": receivers,
            "exporters": {
                f"otlp_http/{name}": {
                    "traces_endpoint": f"{self._onward}/{name}",
                    "compression": "none",
                }
                for name in receivers
            },
            "service": {
                "telemetry": {"metrics": {"level": "none"}},
                "pipelines": {
                    f"traces/{name}": {"receivers": [name], "exporters": [f"otlp_http/{name}"]}
                    for name in receivers
                },
            },
        }
        (file := self.directory / "collector.yaml").write_text(yaml.safe_dump(config))
        return [self._program, "--config", file]

    def _serving(self):
        for port in self._ports.values():
            socket.create_connection((HOST, port)).close()
        return True


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_the_collector_receives_a_connected_trace(tmp_path, program, protocol):
    with Receiver() as receiver, Collector(tmp_path, program, receiver.http_url) as collector:
        otel = {"endpointAddress": collector.addresses[protocol], "protocol": protocol}
        tracing = {"samplingRate": "1", "otel": otel | {"isSecure": False}}
        tracing["zipkin"] = {"endpointAddress": collector.addresses["zipkin"]}
        with Sidecar(tmp_path, spec={"tracing": tracing}, fast_path=protocol == "grpc") as sidecar:

            def start():
                with Client(sidecar.grpc_address) as client:
                    return client.start("order", traced_order.CARD)

            seen = traced_order.run_across_a_restart(sidecar, start)
        eventually(lambda: len(receiver.spans) >= 16)
    for route in ("/otlp", "/zipkin"):
        traced_order.assert_connected(receiver.via(route), seen)
