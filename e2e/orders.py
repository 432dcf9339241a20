"""The tests' app on a cluster, and a client that keeps it busy."""

import json
import subprocess
from contextlib import contextmanager

from e2e import manifests
from e2e.cluster import TIMEOUT_SECONDS, Namespace, eventually


class Shop(Namespace):
    """Two workers, and a client pod of the same app that outlives them."""

    def ask(self, *arguments):
        return json.loads(self.kubectl("exec", "client", "--", "python", "shop.py", *arguments))

    def configure(self, **settings):
        self.apply(manifests.configuration("shop", **settings))

    def open(self):
        self.configure()
        self.apply(
            *manifests.state_store("shop-database"),
            manifests.programs(),
            manifests.deployment(
                "worker", 2, "python", "shop.py", "work", app_id="shop", config="shop"
            ),
            manifests.pod("client", app_id="shop", config="shop"),
        )
        self.wait_for_pods("worker", 2)
        self.wait_for_pods("client", 1)
        return self


class Orders:
    """A client that keeps placing orders, each with activities, a timer, a child and an event."""

    def __init__(self, process, output):
        self._process = process
        self._output = output

    def _lines(self):
        return [json.loads(line) for line in self._output.read_text().split("\n")[:-1]]

    def wait_for_more(self):
        wanted = len(self._lines()) + 4
        eventually(lambda: self._process.poll() is not None or len(self._lines()) >= wanted)
        assert self._process.poll() is None

    def check_that_all_finish(self):
        self.wait_for_more()
        self._process.stdin.close()
        assert self._process.wait(TIMEOUT_SECONDS) == 0
        *placed, last = self._lines()
        assert last["outputs"] == [12 * line["placed"] + 13 for line in placed]


@contextmanager
def placing_orders(shop, directory):
    output = directory / "orders"
    command = shop.command("exec", "-i", "client", "--", "python", "shop.py", "load")
    with output.open("w") as file:
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=file)
    with process:
        try:
            orders = Orders(process, output)
            orders.wait_for_more()
            yield orders
        finally:
            process.kill()
