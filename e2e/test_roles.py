"""Kubernetes's built-in roles take in the chart's, which needs a running controller manager."""

from e2e import manifests
from e2e.cluster import Namespace, eventually


def test_a_namespaces_admin_reads_configurations_and_creates_components():
    space = Namespace("delegated").create()
    space.kubectl("create", "rolebinding", "ada", "--clusterrole=admin", "--user=ada")
    space.apply(manifests.configuration("mine"))

    assert eventually(lambda: space.get("configurations.dapr.io", "--as=ada")["items"])
    assert space.kubectl("auth", "can-i", "create", "components.dapr.io", "--as=ada") == "yes\n"
