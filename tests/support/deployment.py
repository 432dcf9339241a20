"""The ways to deploy Perdure that the SDK tests run against.

To run them against another, add an entry to `LAYOUTS`: a context manager that takes a directory
and `Sidecar`'s keyword arguments, and yields a started `Deployment`.
"""

import json
from contextlib import ExitStack, contextmanager
from functools import partial
from http.client import HTTPConnection

from tests.support.servers import HOST
from tests.support.sidecar import Sidecar, sum_of
from tests.support.waiting import PATIENCE, eventually


class Deployment:
    """The sidecars of one app."""

    def __init__(self, sidecars):
        self.sidecars = list(sidecars)
        self.app_id = self.sidecars[0].app_id
        self.fast_path = self.sidecars[0].fast_path
        self.address = self.sidecars[0].grpc_address
        """Where clients connect."""

    @property
    def logs(self):
        return "".join(sidecar.logs for sidecar in self.sidecars)

    def samples(self):
        return [sample for sidecar in self.sidecars for sample in sidecar.samples()]

    def metric(self, name, **labels):
        return sum_of(self.samples(), name, labels)

    def connected_workers(self):
        return sum(_workflows(sidecar).get("connectedWorkers", 0) for sidecar in self.sidecars)

    def await_workers(self, count):
        eventually(lambda: self.connected_workers() == count)

    def restart(self, **settings):
        """Kills every sidecar, changes `Sidecar`'s attributes, and starts them again."""
        for sidecar in self.sidecars:
            sidecar.kill()
            vars(sidecar).update(settings)
        for sidecar in self.sidecars:
            sidecar.start()


def _workflows(sidecar):
    connection = HTTPConnection(HOST, sidecar.http_port, timeout=PATIENCE)
    try:
        connection.request("GET", "/v1.0/metadata")
        return json.load(connection.getresponse()).get("workflows", {})
    finally:
        connection.close()


@contextmanager
def embedded(directory, **settings):
    with Sidecar(directory, **settings) as sidecar:
        yield Deployment([sidecar])


LAYOUTS = {
    "default": partial(embedded, fast_path=False),
    "fast": partial(embedded, fast_path=True),
}


class Pool(ExitStack):
    """Deployments that tests share, since starting a process costs more than most tests do."""

    def __init__(self, tmp_path_factory):
        super().__init__()
        self._new_directory = tmp_path_factory.mktemp
        self._deployments = {}

    @contextmanager
    def borrow(self, layout, purpose, *, prepare=None, **settings):
        """`prepare(deployment)` is a context manager that lasts as long as the deployment."""
        key = layout, purpose
        if key not in self._deployments:
            directory = self._new_directory(f"{layout}-{purpose}")
            deployment = self.enter_context(LAYOUTS[layout](directory, **settings))
            if prepare:
                self.enter_context(prepare(deployment))
            self._deployments[key] = deployment
        deployment = self._deployments[key]
        earlier = [len(sidecar.logs) for sidecar in deployment.sidecars]
        yield deployment
        # pytest shows this only for a test that failed.
        for sidecar, start in zip(deployment.sidecars, earlier, strict=True):
            print(sidecar.logs[start:][-6000:])
