"""Pods other than a Deployment's."""

from e2e import manifests
from e2e.cluster import Namespace, container_statuses, eventually, is_ready


def test_a_job_finishes_although_it_has_a_sidecar(shop):
    job = manifests.job("batch", "python", "shop.py", "work_once", app_id="batch")
    job["spec"]["template"]["metadata"]["annotations"]["dapr.io/sidecar-memory-limit"] = "128Mi"
    shop.apply(job)

    def ended():
        [pod] = shop.pods("batch") or [None]
        return pod and pod["status"]["phase"] in ("Succeeded", "Failed") and pod

    containers = container_statuses(eventually(ended))
    codes = {name: each["state"]["terminated"]["exitCode"] for name, each in containers.items()}
    assert codes == {"daprd": 0, "app": 0}
    assert "42" in shop.kubectl("logs", "job/batch", "-c", "app").splitlines()
    assert "memory limit is 128 MiB" in shop.kubectl("logs", "job/batch", "-c", "daprd")
    shop.kubectl("wait", "job/batch", "--for=condition=Complete", "--timeout=60s")


def test_a_pod_with_no_state_component_says_what_to_apply_and_starts_once_it_is():
    bare = Namespace("bare").create()
    bare.apply(manifests.programs(), manifests.pod("early", app_id="early"))

    def complaint():
        log = bare.kubectl("logs", "early", "-c", "daprd")
        assert "kind: Component" in log
        return log

    log = eventually(complaint)
    assert "actorStateStore" in log
    assert "namespace: bare" in log
    assert not is_ready(bare.get("pod/early"))

    bare.apply(*manifests.state_store("late"))

    bare.wait_for_pods("early", 1)
    bare.kubectl("delete", "pod/early", "--wait=false")
