"""The commands that take `-k`, from outside the cluster."""

import json
import subprocess
import sys
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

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


def test_a_dashboard_covers_the_namespace_and_reaches_a_new_pod(shop):
    def start_pod(name):
        pod = manifests.pod(name, app_id="billing")
        pod["metadata"]["annotations"]["dapr.io/api-token-secret"] = "billing-token"
        shop.apply(pod)
        shop.wait_for_pods(name, 1)

    def ask(route, app_id=""):
        headers = {"X-Perdure-Dashboard": "1", "X-Perdure-App": app_id}
        request = Request(f"{url}api/{route}", headers=headers)
        try:
            with build_opener(ProxyHandler({})).open(request, timeout=TIMEOUT_SECONDS) as reply:
                return json.load(reply)
        except HTTPError as refusal:
            return json.load(refusal)

    shop.apply(manifests.resource("v1", "Secret", "billing-token", stringData={"token": "sesame"}))
    command = (*PERDURE, "dashboard", "-k", "-n", shop.name, "--port=0")
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as dashboard:
        try:
            url = dashboard.stdout.readline().split()[-1]
            assert "shop" in ask("apps")
            eventually(lambda: ask("limits", "shop").get("workers") == 2)

            start_pod("billing-old")
            eventually(lambda: ask("overview", "billing").get("appId") == "billing")
            shop.kubectl("delete", "pod/billing-old")
            assert "errorCode" in ask("overview", "billing")
            start_pod("billing-new")
            eventually(lambda: ask("overview", "billing").get("appId") == "billing")
        finally:
            dashboard.terminate()
            gone = ("pod/billing-old", "pod/billing-new", "secret/billing-token")
            shop.kubectl("delete", "--ignore-not-found", *gone)
    assert dashboard.returncode == 0
