import os
import re

import pytest

from e2e.cluster import ROOT, describe_everything, run
from e2e.orders import Shop, placing_orders

collect_ignore = ["conformance", "dapr"]  # They need no cluster, and have their own targets.


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name != "test_upgrade.py")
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


@pytest.fixture(scope="session")
def shop(quick_start):
    return Shop("shop").create().open()


@pytest.fixture
def orders(shop, tmp_path):
    with placing_orders(shop, tmp_path) as orders:
        yield orders
