"""A running sidecar follows its Configuration file."""

import pytest

from tests.management.conftest import Api
from tests.support import app
from tests.support.app import probe
from tests.support.deployment import embedded
from tests.support.hub import new_id
from tests.support.sdk import Client, workers
from tests.support.waiting import eventually

DISABLED = "disabling the fast path so the limits are enforced"


@pytest.fixture
def running(tmp_path):
    with (
        embedded(tmp_path, fast_path=True) as deployment,
        workers(deployment, app.register),
        Client(deployment.address) as client,
    ):
        yield deployment.sidecars[0], client


def test_limits_and_retention_change_with_no_restart(running):
    sidecar, client = running
    sidecar.reconfigure(workflow={"globalMaxConcurrentActivityInvocations": 2})
    eventually(lambda: DISABLED in sidecar.logs and sidecar.metric("limit_effective") == 2)
    with probe.closed(gate := new_id("gate")):
        instance_id = client.start("call_all", [["held", gate]] * 6)
        eventually(lambda: (probe.inside[gate], sidecar.metric("limit_waiting")) == (2, 4))

        # A file that is broken, emptied or deleted must not lift the limit.
        for number, text in enumerate(("spec: [", "", "# nothing\n", None), 1):
            sidecar.config.unlink() if text is None else sidecar.config.write_text(text)
            eventually(lambda n=number: sidecar.logs.count("the last Configuration stays") == n)
        assert (probe.inside[gate], sidecar.metric("limit_effective")) == (2, 2)

        sidecar.reconfigure(workflow={"stateRetentionPolicy": {"completed": "0s"}})
        probe.holds(gate, 6)
    client.reaches(instance_id, None)
    assert sidecar.metric("completions_fold_count", status="folded") == 6


def test_rates_and_priorities_change_with_no_restart(running):
    sidecar, client = running

    def overview():
        return Api(sidecar.http_port).get("overview").body

    entry = {"name": "add_*", "priority": 2, "rateLimit": {"count": 1, "per": "1h"}}
    sidecar.reconfigure(workflow={"activityPolicies": [entry]})
    eventually(lambda: overview()["rateLimits"])
    instance_id = client.start("call_all", [["add_one", n] for n in range(3)])
    eventually(lambda: overview()["rateLimits"][0]["waiting"] == 3)
    [rate], priorities = overview()["rateLimits"], overview()["priorities"]
    assert (rate["name"], rate["count"], rate["perSeconds"]) == ("add_*", 1, 3600)
    assert [each["waiting"] for each in priorities] == [0, 3, 0, 0, 0]
    assert probe.inputs(instance_id) == []

    entry["rateLimit"]["per"] = "100ms"
    sidecar.reconfigure(workflow={"activityPolicies": [entry]})
    assert client.output(instance_id) == [1, 2, 3]
