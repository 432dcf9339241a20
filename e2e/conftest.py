import json
import os
import re
import subprocess

import pytest

from e2e import manifests
from e2e.cluster import ROOT, TIMEOUT_SECONDS, Namespace, describe_everything, eventually, run

collect_ignore = ["conformance", "dapr"]  # They need no cluster, and have their own targets.


def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.timeout(1200))  # Whichever comes first waits for the install.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.failed and os.environ.get("KUBECONFIG"):
        report.sections.append(("the cluster", describe_everything()))
    return report


@pytest.fixture(scope="session", autouse=True)
def quick_start():
    """Installs Perdure by running the README's own steps, and returns what they printed."""
    assert os.environ.get("KUBECONFIG"), "Set KUBECONFIG to a throw-away cluster, or run make e2e."
    section = (ROOT / "README.md").read_text().partition("\n## Kubernetes\n")[2]
    steps = re.search(r"```sh\n(.*?)```", section, re.DOTALL)[1]
    return run("bash", "-euo", "pipefail", "-c", steps, timeout=900)


class Shop(Namespace):
    """Two workers, and a client pod of the same app that outlives them."""

    def ask(self, *arguments):
        return json.loads(self.kubectl("exec", "client", "--", "python", "shop.py", *arguments))

    def configure(self, **settings):
        self.apply(manifests.configuration("shop", **settings))


@pytest.fixture(scope="session")
def shop(quick_start):
    shop = Shop("shop").create()
    shop.configure()
    shop.apply(
        *manifests.state_store("shop-database"),
        manifests.programs(),
        manifests.deployment(
            "worker", 2, "python", "shop.py", "work", app_id="shop", config="shop"
        ),
        manifests.pod("client", app_id="shop", config="shop"),
    )
    shop.wait_for_pods("worker", 2)
    shop.wait_for_pods("client", 1)
    return shop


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


@pytest.fixture
def orders(shop, tmp_path):
    output = tmp_path / "orders"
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
