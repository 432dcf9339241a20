"""`perdure workflow -k` and `perdure reminders -k`, from outside the cluster."""

import json
import subprocess
import sys

from e2e import manifests
from e2e.cluster import TIMEOUT_SECONDS, eventually, run

PERDURE = (sys.executable, "-m", "perdure_cli")


def test_a_workflow_is_started_explained_and_purged_through_a_pod(shop):
    def perdure(*arguments):
        return run(*PERDURE, *arguments, "-k", "-n", shop.name, "-a", "shop")

    def document(*arguments):
        return json.loads(perdure(*arguments, "-o", "json"))

    def waits():
        return [(w["kind"], w["name"]) for w in document("workflow", "explain", "by-cli")["waits"]]

    assert perdure("workflow", "run", "order", "-i", "by-cli", "-x", "1") == "by-cli\n"
    eventually(lambda: ("event", "tip") in waits())
    perdure("workflow", "raise-event", "by-cli/tip", "-x", "1")
    eventually(lambda: shop.ask("status", "by-cli") == "COMPLETED")
    assert document("workflow", "history", "by-cli")[-1]["payload"]["text"] == "25"
    [child] = document("workflow", "list", "--filter-parent", "by-cli")
    assert (child["namespace"], child["name"]) == (shop.name, "ship")

    perdure("workflow", "run", "ship", "-i", "by-cli-later", "-x", "1", "-s", "115s")
    eventually(lambda: document("reminders", "list", "by-cli-later"))
    assert "by-cli-later" in {each["instanceId"] for each in document("reminders", "list")}

    perdure("workflow", "terminate", "--filter-id-prefix", "by-cli")
    perdure("workflow", "purge", "--filter-id-prefix", "by-cli")
    assert document("workflow", "list", "--filter-id-prefix", "by-cli") == []


def test_a_pods_token_and_port_are_picked_up(shop):
    pod = manifests.pod("guarded", app_id="guarded")
    pod["metadata"]["annotations"] |= {
        "dapr.io/api-token-secret": "guarded-token",
        "dapr.io/http-port": "3600",
    }
    secret = manifests.resource("v1", "Secret", "guarded-token", stringData={"token": "sesame"})
    shop.apply(secret, pod)
    command = (*PERDURE, "workflow", "list", "-o", "json", "-k", "-n", shop.name)
    try:
        shop.wait_for_pods("guarded", 1)

        assert json.loads(run(*command, "-a", "guarded")) == []
        unchosen = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
        assert unchosen.returncode == 1
        assert "runs several apps" in unchosen.stderr
    finally:
        shop.kubectl("delete", "pod/guarded", "secret/guarded-token")
