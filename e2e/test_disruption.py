"""Pods are deleted and the chart is upgraded while orders are being placed."""

import threading
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509

from e2e import manifests
from e2e.cluster import (
    CONTROL_PLANE,
    container_names,
    container_statuses,
    eventually,
    name_of,
    run,
)

REPLICAS = {"perdure-operator": 2, "perdure-scheduler": 3, "perdure-etcd": 3}
PLAIN = manifests.pod("plain")
ANNOTATED = manifests.pod("annotated", app_id="shop")


@contextmanager
def admitting(namespace, *pods):
    """Keeps submitting the pods, and fails if one is ever refused."""
    stop, admitted, refusals = threading.Event(), [], []

    def submit():
        while not stop.wait(1):
            for pod in pods:
                try:
                    admitted.append(namespace.admitted(pod))
                except AssertionError as refusal:
                    refusals.append(refusal)

    thread = threading.Thread(target=submit)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
    assert refusals == []
    assert {name_of(pod): container_names(pod) for pod in admitted}.items() <= {
        "plain": ["app"],
        "annotated": ["daprd", "app"],
    }.items()
    assert admitted


def replace(namespace, prefix, count, *options):
    names = [name_of(pod) for pod in namespace.pods(prefix)]
    namespace.kubectl("delete", "pod", *names[:count], *options)
    namespace.wait_for_pods(prefix, len(names))


def upgrade(setting):
    command = ("helm", "upgrade", "perdure", "charts/perdure", "--namespace", CONTROL_PLANE.name)
    run(*command, "--reuse-values", "--set", setting, "--wait", timeout=400)


def test_deleting_pods_under_load_loses_nothing(shop, orders):
    with admitting(shop, PLAIN):
        for namespace, prefix, count, *options in [
            (shop, "worker", 1),
            (shop, "worker", 2, "--grace-period=0", "--force"),
            (CONTROL_PLANE, "perdure-scheduler", 1),
            (CONTROL_PLANE, "perdure-etcd", 1),
            (CONTROL_PLANE, "perdure-scheduler", 3),
            (CONTROL_PLANE, "perdure-etcd", 3),
            (CONTROL_PLANE, "perdure-operator", 2),
        ]:
            replace(namespace, prefix, count, *options)
            orders.wait_for_more()

    orders.check_that_all_finish()


def test_with_no_operator_only_annotated_pods_wait(shop):
    CONTROL_PLANE.kubectl("scale", "deployment/perdure-operator", "--replicas=0")
    try:
        eventually(lambda: "perdure-operator" not in CONTROL_PLANE.kubectl("get", "pods"))

        assert container_names(shop.admitted(PLAIN)) == ["app"]
        with pytest.raises(AssertionError, match="failed calling webhook"):
            shop.admitted(ANNOTATED)
        assert shop.ask("ship_one", "without-an-operator") == 42
    finally:
        CONTROL_PLANE.kubectl("scale", "deployment/perdure-operator", "--replicas=2")
        CONTROL_PLANE.wait_for_pods("perdure-operator", 2)
    assert container_names(eventually(lambda: shop.admitted(ANNOTATED))) == ["daprd", "app"]


def test_a_helm_upgrade_under_load_loses_nothing_and_keeps_admitting(shop, orders):
    def replaceable():
        pods = CONTROL_PLANE.pods("perdure-operator") + CONTROL_PLANE.pods("perdure-scheduler")
        return {pod["metadata"]["uid"] for pod in pods}

    before = replaceable()

    with admitting(shop, PLAIN, ANNOTATED):
        upgrade("log.json=true")
        eventually(lambda: not replaceable() & before)
        for prefix, count in REPLICAS.items():
            CONTROL_PLANE.wait_for_pods(prefix, count)

    orders.check_that_all_finish()


def test_certificates_are_renewed_under_load_with_no_gap(shop, orders):
    def sidecars_certificate():
        pem = shop.kubectl("exec", "client", "-c", "daprd", "--", "cat", "/var/run/perdure/tls.crt")
        return x509.load_pem_x509_certificate(pem.encode())

    def short_expiry():
        expiry = sidecars_certificate().not_valid_after_utc
        assert expiry < datetime.now(UTC) + timedelta(minutes=1)
        return expiry

    restarts = container_statuses(shop.get("pod/client"))["daprd"]["restartCount"]
    try:
        with admitting(shop, ANNOTATED):
            upgrade("operator.certificateLifetime=30s")
            first_expiry = eventually(short_expiry)
            eventually(lambda: datetime.now(UTC) > first_expiry)

            assert short_expiry() > first_expiry
            # A new pod makes new connections, to the operator and to the other sidecars.
            replace(shop, "worker", 1)
            orders.check_that_all_finish()
        assert container_statuses(shop.get("pod/client"))["daprd"]["restartCount"] == restarts
    finally:
        upgrade("operator.certificateLifetime=24h")
