import json
import os
import re

import pytest

from e2e import manifests
from e2e.cluster import ROOT, Namespace, describe_everything, run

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
