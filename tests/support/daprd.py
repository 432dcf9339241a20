"""A daprd for a sidecar to relay to: the real one that `DAPRD` names, or the stand-in."""

import sys

import yaml

from tests.support import upstream
from tests.support.http import call
from tests.support.servers import HOST, _Server, free_port

STAND_IN = (sys.executable, "-P", upstream.__file__)  # -P hides its neighbour, http.py.


class Daprd(_Server):
    """It has an in-memory state store and pub/sub. `port` is for gRPC."""

    def __init__(self, directory, program=STAND_IN, *, app_id="orders", token="", flags=()):
        super().__init__(directory)
        self.program, self.app_id, self.token, self.flags = program, app_id, token, list(flags)
        self.http_port = free_port()
        self.sidecar_flags = [
            f"--daprd-grpc-address={self.address}",
            f"--daprd-http-address={HOST}:{self.http_port}",
        ]

    @property
    def exit_status(self):
        return self._process.poll()

    def _command(self):
        resources, config = self.directory / "resources", self.directory / "config.yaml"
        resources.mkdir(exist_ok=True)
        kinds = {upstream.STORE: "state.in-memory", "pubsub": "pubsub.in-memory"}
        (resources / "components.yaml").write_text(
            yaml.safe_dump_all(
                _manifest("Component", name, type=kind, version="v1", metadata=[])
                for name, kind in kinds.items()
            )
        )
        # Dapr's default, mDNS, would announce the app on every network of the machine.
        names = {"connectionString": str(self.directory / "names.db")}
        resolver = {"component": "sqlite", "version": "v1", "configuration": names}
        config.write_text(yaml.safe_dump(_manifest("Configuration", "c", nameResolution=resolver)))
        return [
            *("env", f"DAPR_API_TOKEN={self.token}", f"DAPR_HOST_IP={HOST}", *self.program),
            *(f"--app-id={self.app_id}", f"--dapr-listen-addresses={HOST}"),
            *(f"--dapr-grpc-port={self.port}", f"--dapr-http-port={self.http_port}"),
            *(f"--dapr-internal-grpc-listen-address={HOST}", "--enable-metrics=false"),
            *(f"--resources-path={resources}", f"--config={config}", *self.flags),
        ]

    def _serving(self):
        return call(self.http_port, "GET", "/v1.0/healthz/outbound").status == 204


class EchoApp(_Server):
    """The app that a daprd invokes. `ports` has one for each protocol."""

    def __init__(self, directory):
        super().__init__(directory)
        self.ports = {"grpc": self.port, "http": free_port()}

    def _command(self):
        ports = (f"--dapr-{protocol}-port={port}" for protocol, port in self.ports.items())
        return [*STAND_IN, "--echo-app", *ports]

    def _serving(self):
        return call(self.ports["http"], "GET", "/").status == 200


def _manifest(kind, name, **spec):
    header = {"apiVersion": "dapr.io/v1alpha1", "kind": kind}
    return header | {"metadata": {"name": name}, "spec": spec}
