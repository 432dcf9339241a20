"""Only an app's own pods reach its workflows, reminders, Components and secrets."""

import base64
import json

import pytest

from e2e import manifests
from e2e.cluster import CONTROL_PLANE, PERDURE_IMAGE, PROGRAMS, Namespace

SIDECARS_CERTIFICATE = "/var/run/perdure"


@pytest.fixture(scope="module")
def elsewhere(shop):
    """A namespace with a pod of the shop's app id and database, and a pod with no sidecar."""
    elsewhere = Namespace("elsewhere").create()
    elsewhere.apply(
        *manifests.state_store("other-database"),
        manifests.programs(),
        manifests.pod("namesake", app_id="shop"),
        manifests.pod("plain", image=PERDURE_IMAGE),
    )
    elsewhere.wait_for_pods("", 2)
    yield elsewhere
    elsewhere.kubectl("delete", "pods", "--all", "--wait=false")


@pytest.fixture(scope="module")
def call_from(shop):
    # Every caller trusts the right authority, so a failed handshake is the server's doing.
    def roots(secret):
        return base64.b64decode(CONTROL_PLANE.get(f"secret/{secret}")["data"]["ca.crt"]).decode()

    ours, etcds = roots("perdure-scheduler-tls"), roots("perdure-etcd-tls")
    domain = f"{CONTROL_PLANE.name}.svc"
    targets = {
        "scheduler": (f"perdure-scheduler-0.perdure-scheduler.{domain}:50006", ours),
        "etcd": (f"perdure-etcd-0.perdure-etcd.{domain}:2379", etcds),
        "operator": (f"perdure-operator.{domain}:6500", ours),
        "sidecar": (f"{shop.get('pod/client')['status']['podIP']}:50002", ours),
    }

    def call_from(namespace, pod, container, certificate):
        plan = json.dumps({"targets": targets, "certificate": certificate})
        command = ("exec", "-i", pod, "-c", container, "--", "python", "-", plan)
        return json.loads(namespace.kubectl(*command, stdin=(PROGRAMS / "calls.py").read_text()))

    return call_from


def test_the_same_calls_get_through_from_those_entitled_to_them(shop, call_from):
    own = call_from(shop, "client", "daprd", SIDECARS_CERTIFICATE)
    schedulers = call_from(
        CONTROL_PLANE, "perdure-scheduler-0", "scheduler", "/var/run/perdure/etcd-tls"
    )

    assert own["scheduler"] == own["operator"] == schedulers["etcd"] == "accepted"
    # The caller is admitted. Its request does not say which process it is for.
    assert "the sidecar that had this address has stopped" in own["sidecar"]


def test_a_pod_in_another_namespace_is_refused_everywhere(elsewhere, call_from):
    outcomes = call_from(elsewhere, "namesake", "daprd", SIDECARS_CERTIFICATE)

    assert "certificate is for elsewhere/shop" in outcomes["scheduler"]
    assert "across namespaces" in outcomes["sidecar"]
    assert outcomes["operator"].startswith("PERMISSION_DENIED")
    assert outcomes["etcd"].startswith("UNAVAILABLE")


def test_a_pod_with_no_certificate_is_refused_everywhere(elsewhere, call_from):
    outcomes = call_from(elsewhere, "plain", "app", certificate=None)

    assert {service: text.partition(":")[0] for service, text in outcomes.items()} == {
        "scheduler": "UNAVAILABLE",
        "sidecar": "UNAVAILABLE",
        "etcd": "UNAVAILABLE",
        "operator": "UNAUTHENTICATED",
    }


def test_an_app_of_the_same_id_in_another_namespace_has_its_own_workflows(shop, elsewhere):
    assert shop.ask("ship_one", "private") == 42

    seen = elsewhere.kubectl("exec", "namesake", "--", "python", "shop.py", "status", "private")

    assert json.loads(seen) is None
    assert shop.ask("status", "private") == "COMPLETED"


def test_the_ports_for_the_app_are_closed_to_other_pods(shop, elsewhere):
    address = shop.get("pod/client")["status"]["podIP"]
    program = f"""
from socket import socket
print([port for port in (3500, 3501, 50001) if socket().connect_ex(({address!r}, port)) == 0])
"""

    opened = elsewhere.kubectl("exec", "plain", "--", "python", "-c", program)

    assert json.loads(opened) == [3501]  # Health alone.
