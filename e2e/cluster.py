"""The cluster that $KUBECONFIG names, through kubectl and helm as a user would reach it."""

import json
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

import yaml

ROOT = Path(__file__).parent.parent
PROGRAMS = Path(__file__).with_name("programs")
PERDURE_IMAGE = "perdure:dev"
APP_IMAGE = "orders:dev"

TIMEOUT_SECONDS = 240
"""Seconds. Generous, because only a failing test waits this long."""


def run(*command, stdin=None, timeout=TIMEOUT_SECONDS + 30):
    done = subprocess.run(
        command, input=stdin, capture_output=True, text=True, cwd=ROOT, timeout=timeout
    )
    assert done.returncode == 0, f"{command} failed:\n{done.stdout}\n{done.stderr}"
    return done.stdout


def eventually(check):
    """Returns the first true value of `check()`, which may also say "not yet" by asserting."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        try:
            if value := check():
                return value
        except AssertionError:
            pass
        time.sleep(1)  # Each try starts kubectl, on cores that the cluster needs too.
    value = check()
    assert value, f"{check} was still false after {TIMEOUT_SECONDS} s."
    return value


@dataclass(frozen=True)
class Namespace:
    name: str

    def create(self):
        """Everything in it, the injected sidecars too, has to meet the restricted standard."""
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        metadata = {"name": self.name, "labels": labels}
        self.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
        eventually(lambda: self.get("serviceaccount/default"))
        return self

    def command(self, *arguments):
        return ["kubectl", "--namespace", self.name, *arguments]

    def kubectl(self, *arguments, stdin=None):
        return run(*self.command(*arguments), stdin=stdin)

    def apply(self, *resources):
        self.kubectl("apply", "-f", "-", stdin=yaml.safe_dump_all(resources))

    def get(self, *arguments):
        return json.loads(self.kubectl("get", *arguments, "-o", "json"))

    def pods(self, prefix=""):
        """Those whose name starts with `prefix`, and that are not being deleted."""
        return [
            pod
            for pod in self.get("pods")["items"]
            if name_of(pod).startswith(prefix) and "deletionTimestamp" not in pod["metadata"]
        ]

    def wait_for_pods(self, prefix, count):
        def ready():
            pods = self.pods(prefix)
            assert [is_ready(pod) for pod in pods] == [True] * count, self.kubectl("get", "pods")
            return pods

        return eventually(ready)

    def admitted(self, pod):
        """The pod as admission leaves it. Nothing is created."""
        arguments = ("create", "--dry-run=server", "-o", "json", "-f", "-")
        return json.loads(self.kubectl(*arguments, stdin=json.dumps(pod)))


CONTROL_PLANE = Namespace("perdure-system")


def name_of(resource):
    return resource["metadata"]["name"]


def is_ready(pod):
    conditions = pod["status"].get("conditions", [])
    return any((each["type"], each["status"]) == ("Ready", "True") for each in conditions)


def container_statuses(pod):
    status = pod["status"]
    statuses = status.get("initContainerStatuses", []) + status.get("containerStatuses", [])
    return {each["name"]: each for each in statuses}


def container_names(pod):
    spec = pod["spec"]
    return [each["name"] for each in spec.get("initContainers", []) + spec["containers"]]


def describe_everything():
    """What to read when a test fails: the pods, recent warnings and the end of every log."""

    def output(*arguments):
        done = subprocess.run(["kubectl", *arguments], capture_output=True, text=True, timeout=60)
        return done.stdout + done.stderr

    parts = [
        output("get", "pods", "--all-namespaces", "-o", "wide"),
        output("get", "events", "--all-namespaces", "--field-selector", "type=Warning"),
    ]
    for pod in json.loads(run("kubectl", "get", "pods", "--all-namespaces", "-o", "json"))["items"]:
        namespace = pod["metadata"]["namespace"]
        if namespace not in ("kube-system", "local-path-storage"):
            logs = ("logs", name_of(pod), "--all-containers", "--prefix", "--tail=15")
            parts.append(output("--namespace", namespace, *logs))
    return "\n".join(parts)
