"""The real daprd on loopback, with Dapr's scheduler and placement service."""

from contextlib import ExitStack

import yaml

from tests.support.http import call
from tests.support.servers import HOST, _Server, free_port


class _Service(_Server):
    """Dapr's scheduler or its placement service."""

    def __init__(self, directory, program, *flags):
        super().__init__(directory / program.name)
        self._health_port = free_port()
        self._arguments = [program, *flags]

    def _command(self):
        return [
            *("env", f"DAPR_HOST_IP={HOST}", *self._arguments),
            *(f"--listen-address={HOST}", f"--port={self.port}", "--enable-metrics=false"),
            *(f"--healthz-listen-address={HOST}", f"--healthz-port={self._health_port}"),
        ]

    def _serving(self):
        return call(self._health_port, "GET", "/healthz").status == 200


class _Daprd(_Server):
    def __init__(self, directory, program, *flags):
        super().__init__(directory)
        self._http_port, self.metrics_port = free_port(), free_port()
        self._arguments = [program, *flags]

    def _command(self):
        return [
            *("env", f"DAPR_HOST_IP={HOST}", *self._arguments),
            *(f"--metrics-listen-address={HOST}", f"--metrics-port={self.metrics_port}"),
            *(f"--dapr-listen-addresses={HOST}", f"--dapr-internal-grpc-listen-address={HOST}"),
            *(f"--dapr-grpc-port={self.port}", f"--dapr-http-port={self._http_port}"),
            f"--dapr-internal-grpc-port={free_port()}",
        ]

    def _serving(self):
        return call(self._http_port, "GET", "/v1.0/healthz").status == 204


class DaprCluster(ExitStack):
    """`daprd` is that program's path, and `scheduler` and `placement` are in the same directory."""

    def __init__(self, directory, daprd):
        super().__init__()
        self.directory, self._daprd = directory, daprd

    def start(self, store, features=()):
        """All apps share `store`, which is a Component."""
        directory, self.store = self.directory, store
        (directory / "resources").mkdir()
        (directory / "resources" / "store.yaml").write_text(yaml.safe_dump(self.store))
        names = {"connectionString": str(directory / "names.db")}
        spec = {
            "nameResolution": {"component": "sqlite", "version": "v1", "configuration": names},
            "features": [{"name": feature, "enabled": True} for feature in features],
        }
        (directory / "dapr.yaml").write_text(yaml.safe_dump({"spec": spec}))
        self.scheduler = _Service(
            directory,
            self._daprd.with_name("scheduler"),
            *("--id=one", f"--etcd-initial-cluster=one=http://{HOST}:{free_port()}"),
            *(f"--etcd-client-port={free_port()}", f"--etcd-data-dir={directory / 'reminders'}"),
        )
        self.placement = _Service(
            directory,
            self._daprd.with_name("placement"),
            *("--id=one", f"--initial-cluster=one={HOST}:{free_port()}"),
        )
        self._flags = [
            f"--scheduler-host-address={self.enter_context(self.scheduler).address}",
            f"--placement-host-address={self.enter_context(self.placement).address}",
            *(f"--resources-path={directory / 'resources'}", f"--config={directory / 'dapr.yaml'}"),
        ]

    def sidecar(self, app_id):
        """A daprd that is not started yet. Its `port` is for gRPC."""
        return _Daprd(self.directory / app_id, self._daprd, f"--app-id={app_id}", *self._flags)
