"""Global limits on three schedulers and three sidecars, measured inside stock SDK workers."""

import itertools
from contextlib import ExitStack, contextmanager

import pytest

from tests.support import app
from tests.support.app import probe
from tests.support.cluster import Cluster
from tests.support.deployment import ClusterDeployment
from tests.support.hub import new_id
from tests.support.scale import sized
from tests.support.sdk import Client, workers
from tests.support.waiting import eventually

_numbers = itertools.count()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("limits"), schedulers=3) as cluster:
        yield cluster


@pytest.fixture(scope="module", params=[False, True], ids=["default", "fast-with-limits"])
def deployment(request, cluster):
    sidecars = cluster.start_sidecars(
        3,
        app_id=f"limited-{next(_numbers)}",
        fast_path=request.param,
        features=["WorkflowsFastPathWithLimits"],
    )
    with ExitStack() as stack:
        for sidecar in sidecars:
            stack.push(sidecar)
        deployment = ClusterDeployment(sidecars)
        stack.enter_context(workers(deployment, app.register, maximum_thread_pool_workers=220))
        yield deployment


@pytest.fixture
def client(deployment):
    with Client(deployment.address) as client:
        yield client


def limit(deployment, effective, **workflow):
    """Rewrites the running sidecars' Configuration, and waits for its effective values."""
    for sidecar in deployment.sidecars:
        sidecar.reconfigure(workflow=workflow)

    def in_force():
        found = [s for s in deployment.samples() if s[0].endswith("limit_effective")]
        assert sorted((labels["name"], n) for _, labels, n in found) == sorted(effective * 3)
        return True

    eventually(in_force)


@contextmanager
def filled(deployment, client, name, count, expected):
    """Starts `count` activities, of which `expected` run and the rest queue, within the block."""
    gate = new_id("gate")
    with probe.closed(gate):
        ids = [client.start("call_all", [[name, gate]] * (count // 5)) for _ in range(5)]
        probe.holds(gate, expected)
        label = {"name": name if name == "scarce" else ""}
        eventually(lambda: deployment.metric("limit_waiting", **label) >= count - expected)
        yield gate
    assert [len(client.output(instance_id)) for instance_id in ids] == [count // 5] * 5
    assert probe.most_inside[gate] == expected


@pytest.mark.parametrize(
    ("configured", "effective", "count"), [(100, 99, 150), (2, 2, 15), (1, 1, 10)]
)
def test_concurrency_peaks_at_the_effective_limit(deployment, client, configured, effective, count):
    limit(deployment, [("", effective)], globalMaxConcurrentActivityInvocations=configured)
    with filled(deployment, client, "held", count, effective):
        assert deployment.metric("limit_in_flight") == effective
    assert (
        bool(deployment.metric("completions_fold_count", status="folded")) == deployment.fast_path
    )


def test_200_overall_with_5_for_one_name(deployment, client):
    limit(
        deployment,
        [("", 198), ("scarce", 3)],
        globalMaxConcurrentActivityInvocations=200,
        activityConcurrencyLimits=[{"name": "scarce", "maxConcurrent": 5}],
    )
    with filled(deployment, client, "scarce", 10, 3), filled(deployment, client, "held", 210, 195):
        assert deployment.metric("limit_in_flight", name="") == 198


@pytest.mark.sampled
def test_killing_schedulers_and_wiping_etcd_never_lifts_it(cluster, deployment, client):
    limit(deployment, [("", 6)], globalMaxConcurrentActivityInvocations=6)
    with filled(deployment, client, "held", sized(usual=100, full=500), 6):
        for scheduler in cluster.schedulers:
            scheduler.kill()
        cluster.etcd.wipe()
        eventually(lambda: deployment.metric("limit_permits") == 0)
        for scheduler in cluster.schedulers:
            scheduler.launch()
        eventually(lambda: deployment.metric("limit_permits") > 0)
    with filled(deployment, client, "held", 10, 6):
        assert deployment.metric("limit_in_flight") == 6
