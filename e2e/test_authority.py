"""Both certificate authorities are replaced while orders are being placed."""

import uuid
from base64 import b64decode

from cryptography import x509

from e2e import manifests
from e2e.cluster import CONTROL_PLANE, container_statuses, eventually, name_of


def roots():
    data = CONTROL_PLANE.get("secret/perdure-ca")["data"]
    return {name: b64decode(data[f"{name}.crt"]).decode() for name in ("mesh", "etcd")}


def progress():
    data = CONTROL_PLANE.get("configmap/perdure-ca-replacement").get("data", {})
    return data.get("progress", "")


def has_passed(step):
    said = progress()
    if "from the kubelet" in said:
        # Any change to a pod makes the kubelet bring its Secrets now, and not within two minutes.
        selector = "app.kubernetes.io/component in (scheduler, etcd)"
        nudge = f"example.test/nudged={uuid.uuid4()}"
        CONTROL_PLANE.kubectl("annotate", "pods", "--selector", selector, "--overwrite", nudge)
    assert said.startswith(("Done", *(f"Step {later}" for later in range(step + 1, 4)))), said
    return True


def test_the_authorities_are_replaced_under_load_with_no_restart_of_an_app(shop, orders):
    def containers():
        pods = shop.pods("worker") + shop.pods("client") + CONTROL_PLANE.pods("perdure-scheduler")
        return {each["containerID"] for pod in pods for each in container_statuses(pod).values()}

    def sidecars_file(name):
        return shop.kubectl(
            "exec", "client", "-c", "daprd", "--", "cat", f"/var/run/perdure/{name}"
        )

    old, running = roots(), containers()

    CONTROL_PLANE.kubectl("annotate", "secret/perdure-ca", "perdure.io/replace=true")
    eventually(lambda: progress().startswith("Step"))
    for step in 1, 2, 3:
        eventually(lambda step=step: has_passed(step))
        orders.wait_for_more()

    new = roots()
    assert not set(old.values()) & set(new.values())
    assert sidecars_file("ca.crt") == new["mesh"]
    assert old["mesh"] in sidecars_file("retired-ca.crt")
    issued = x509.load_pem_x509_certificate(sidecars_file("tls.crt").encode())
    issued.verify_directly_issued_by(x509.load_pem_x509_certificate(new["mesh"].encode()))
    assert containers() == running
    assert shop.admitted(manifests.pod("annotated", app_id="shop"))["spec"]["initContainers"]

    # A new pod makes new connections, to the operator, the schedulers and the other sidecars.
    shop.kubectl("delete", "pod", name_of(shop.pods("worker")[0]))
    shop.wait_for_pods("worker", 2)
    CONTROL_PLANE.wait_for_pods("perdure-etcd", 3)
    orders.check_that_all_finish()
