"""`helm upgrade` from the first release. It needs a cluster with no Perdure, so it runs first."""

import pytest

from e2e import manifests
from e2e.cluster import CONTROL_PLANE, ROOT, Namespace, eventually, name_of, run
from e2e.orders import Shop, placing_orders
from tests.compatibility.trees import released_tree

RELEASE = "perdure", "--namespace", CONTROL_PLANE.name


@pytest.fixture(scope="module")
def quick_start():
    """In place of the README's steps, it installs the first release, and later removes it all."""
    chart = released_tree() / "charts" / "perdure"
    image = "--set=image.repository=perdure,image.tag=released"
    run("kubectl", "apply", "-f", "examples/kubernetes/database.yaml")
    try:
        run("helm", "install", *RELEASE, chart, "--create-namespace", image, "--wait", timeout=600)
        yield
    finally:
        run("kubectl", "delete", "namespace", "upgraded", "--ignore-not-found", "--wait=false")
        run("helm", "uninstall", *RELEASE)
        run("kubectl", "delete", "--ignore-not-found", "-f", ROOT / "crds")
        run("kubectl", "delete", "namespace", CONTROL_PLANE.name)


def sidecars_of(shop):
    return [pod["spec"]["initContainers"][0] for pod in shop.wait_for_pods("worker", 2)]


def test_workflows_go_on_and_the_old_values_turn_nothing_on(tmp_path):
    Namespace("default").wait_for_pods("postgres", 1)
    shop = Shop("upgraded").create().open()
    assert {sidecar["image"] for sidecar in sidecars_of(shop)} == {"perdure:released"}
    before = set(map(name_of, CONTROL_PLANE.pods("perdure-operator")))
    shop.ask("start_waiting", "begun-before")

    with placing_orders(shop, tmp_path) as orders:
        values = "--reset-then-reuse-values", "--set-string=image.tag=dev"
        run("helm", "upgrade", *RELEASE, "charts/perdure", *values, "--wait", timeout=600)
        eventually(lambda: not any(pod in CONTROL_PLANE.kubectl("get", "pods") for pod in before))
        orders.wait_for_more()
        shop.kubectl("rollout", "restart", "deployment/worker")
        shop.kubectl("rollout", "status", "deployment/worker", "--timeout=240s")
        orders.check_that_all_finish()

    assert shop.ask("tip", "begun-before") == 13
    assert {sidecar["image"] for sidecar in sidecars_of(shop)} == {"perdure:dev"}
    assert shop.get("networkpolicies", "--all-namespaces")["items"] == []
    plain = manifests.pod("plain", app_id="shop")
    del plain["metadata"]["annotations"]["dapr.io/sidecar-cpu-request"]
    assert shop.admitted(plain)["spec"]["initContainers"][0]["resources"] == {}
