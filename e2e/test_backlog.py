"""The schedulers report the backlog of an app that has no replica."""

import json
from collections import Counter

from prometheus_client.parser import text_string_to_metric_families

from e2e import manifests
from e2e.cluster import CONTROL_PLANE, Namespace, eventually, name_of

NAP_SECONDS = "30"
"""Longer than it takes to stop the app."""
SCRAPE = (
    "from urllib.request import urlopen; print(urlopen('http://127.0.0.1:9090').read().decode())"
)


def backlog(namespace, app_id, schedulers):
    total = Counter()
    for pod in schedulers:
        text = CONTROL_PLANE.kubectl("exec", pod, "--", "python", "-c", SCRAPE)
        for family in text_string_to_metric_families(text):
            for name, labels, value, *_ in family.samples:
                of_app = (labels.get("namespace"), labels.get("app_id")) == (namespace, app_id)
                if name == "dapr_scheduler_workflow_backlog" and of_app:
                    total[labels["state"]] += value
    return +total


def test_due_timers_and_calls_from_another_app_are_counted_with_no_replica():
    space = Namespace("backlog").create()
    schedulers = [name_of(pod) for pod in CONTROL_PLANE.pods("perdure-scheduler")]

    def ask(app, *arguments):
        [pod] = space.wait_for_pods(app, 1)
        command = ("exec", name_of(pod), "--", "python", "naps.py", *arguments)
        return json.loads(space.kubectl(*command))

    space.apply(
        *manifests.state_store("backlog-database"),
        manifests.programs(),
        *(
            manifests.deployment(app, 1, "python", "naps.py", "work", app_id=app)
            for app in ("sleepy", "caller")
        ),
    )
    try:
        ask("sleepy", "start", "nap", NAP_SECONDS, "a", "b", "c")
        space.kubectl("scale", "deployment/sleepy", "--replicas=0")
        eventually(lambda: not space.get("pods", "--selector=app=sleepy")["items"])
        ask("caller", "start", "call", "sleepy", "x", "y")

        expected = {"due": 3, "undelivered": 2}
        eventually(lambda: backlog(space.name, "sleepy", schedulers) == expected)

        space.kubectl("scale", "deployment/sleepy", "--replicas=1")
        assert ask("sleepy", "outputs", "a", "b", "c") == ["rested"] * 3
        assert ask("caller", "outputs", "x", "y") == [42, 42]
        eventually(lambda: not backlog(space.name, "sleepy", schedulers))
    finally:
        space.kubectl("delete", "deployments", "--all", "--wait=false")
