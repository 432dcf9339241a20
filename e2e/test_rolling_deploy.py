"""Deploys of an app that calls the SDK's own shutdown on SIGTERM, with the default grace period."""

import json
import subprocess
import time
from collections import Counter
from contextlib import ExitStack

import pytest

from e2e import manifests
from e2e.cluster import Namespace, container_statuses, eventually, name_of

SECONDS, LIMIT = 15, 12


class App(Namespace):
    def ask(self, name, *arguments):
        [pod, *_] = self.pods(name)
        command = "exec", name_of(pod), "--", "python", "shop.py", *arguments
        return json.loads(self.kubectl(*command))


@pytest.fixture(scope="module")
def app(quick_start):
    app = App("rolling").create()
    limit = manifests.configuration("limited", globalMaxConcurrentActivityInvocations=LIMIT)
    app.apply(*manifests.state_store("database"), manifests.programs(), limit)
    yield app
    app.kubectl("delete", "namespace", app.name, "--wait=false")


def worker(name, replicas):
    command = "python", "shop.py", "work"
    return manifests.deployment(name, replicas, *command, app_id=name, config="limited")


class Runs(ExitStack):
    """Follows the logs of pods, which go with them."""

    def __init__(self, app, directory):
        super().__init__()
        self._app, self._directory = app, directory

    def follow(self, pods):
        for pod in map(name_of, pods):
            command = self._app.command("logs", "--follow", "--all-containers", pod)
            with (self._directory / pod).open("w") as log:
                process = subprocess.Popen(command, stdout=log)
            self.enter_context(process)
            self.callback(process.kill)

    def _logs(self):
        return [log.read_text() for log in self._directory.iterdir()]

    def noted(self, what):
        lines = (line for log in self._logs() for line in log.split("\n")[:-1])
        return [json.loads(line) for line in lines if line.startswith(f'{{"{what}"')]

    def finished_in_an_ending_pod(self):
        return any('{"ended"' in log.partition("the pod is ending")[2] for log in self._logs())

    def most_at_once(self):
        began, ended = ([run[what] for run in self.noted(what)] for what in ("began", "ended"))
        return max(sum(b <= at for b in began) - sum(e <= at for e in ended) for at in began)


@pytest.mark.parametrize("name", ["native", "ordinary"])
def test_a_rolling_deploy_repeats_no_activity_and_keeps_the_limit(app, tmp_path, name):
    ids, deployment = [f"job-{n}" for n in range(20)], worker(name, 2)
    if name == "ordinary":
        annotations = deployment["spec"]["template"]["metadata"]["annotations"]
        annotations["dapr.io/enable-native-sidecar"] = "false"
    app.apply(deployment)
    with Runs(app, tmp_path) as runs:
        runs.follow(app.wait_for_pods(name, 2))
        app.ask(name, "start_long_jobs", str(SECONDS), *ids)
        eventually(lambda: len(runs.noted("began")) >= LIMIT)

        app.kubectl("rollout", "restart", f"deployment/{name}")
        app.kubectl("rollout", "status", f"deployment/{name}", "--timeout=200s")

        runs.follow(app.wait_for_pods(name, 2))
        assert app.ask(name, "outputs", *ids) == [SECONDS] * len(ids)
        eventually(lambda: {run["id"] for run in runs.noted("ended")} == set(ids))
        assert Counter(run["id"] for run in runs.noted("began")) == Counter(ids)
        assert runs.most_at_once() == LIMIT
        assert runs.finished_in_an_ending_pod(), "The deploy came too late to show anything."
    app.kubectl("delete", f"deployment/{name}", "--wait=false")


def test_a_restart_of_the_apps_container_drains_nothing_and_an_idle_pod_ends_at_once(app):
    deployment = worker("probed", 1)
    spec = deployment["spec"]["template"]["spec"]
    spec["terminationGracePeriodSeconds"] = 120
    probe = {"exec": {"command": ["sh", "-c", "! test -e /tmp/ill"]}, "timeoutSeconds": 10}
    spec["containers"][0]["livenessProbe"] = probe | {"periodSeconds": 1, "failureThreshold": 1}
    app.apply(deployment)
    [pod] = map(name_of, app.wait_for_pods("probed", 1))

    app.kubectl("exec", pod, "--", "touch", "/tmp/ill")
    eventually(lambda: container_statuses(app.get("pod", pod))["app"]["restartCount"])

    assert eventually(lambda: app.ask("probed", "ship_one", "after-the-restart")) == 42
    assert container_statuses(app.get("pod", pod))["daprd"]["restartCount"] == 0
    began = time.monotonic()
    app.kubectl("delete", "deployment/probed", "--cascade=foreground")
    assert time.monotonic() - began < 30, "The pod waited out much of its grace period."
