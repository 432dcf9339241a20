"""Rate limits on real processes, measured inside stock SDK workers."""

import time
from contextlib import ExitStack

import pytest
from dapr.ext.workflow import WorkflowRuntime, when_all

from tests.compatibility.trees import WORKING_TREE, program_of, released_tree, tree_of
from tests.simulation.rates import excess
from tests.support.cluster import Cluster
from tests.support.deployment import ClusterDeployment
from tests.support.sdk import Client, endpoint
from tests.support.waiting import eventually

RATE = 10
POLICY = {"activityPolicies": [{"name": "call", "rateLimit": {"count": RATE, "per": "1s"}}]}
STEPS = 20


def start_worker(stack, sidecar, began):
    def calls(ctx, _):
        yield when_all([ctx.call_activity("call") for _ in range(STEPS)])

    runtime = WorkflowRuntime(**endpoint(sidecar.grpc_address), maximum_thread_pool_workers=32)
    runtime.register_workflow(calls)
    runtime.register_activity(lambda ctx, _: began.append(time.monotonic()), name="call")
    runtime.start()
    stack.callback(runtime.shutdown)


def deploy(stack, cluster, replicas, seconds_of_work):
    """Returns the sidecars, and the list of the times at which activities begin."""
    began, program = [], program_of(WORKING_TREE)
    sidecars = cluster.start_sidecars(replicas, fast_path=True, workflow=POLICY, program=program)
    for sidecar in sidecars:
        start_worker(stack, sidecar, began)
    ClusterDeployment(sidecars).await_workers(replicas)
    eventually(lambda: any(sidecar.metric("rate_limit_share") for sidecar in sidecars))
    with Client(sidecars[0].grpc_address) as client:
        for number in range(seconds_of_work * RATE // STEPS):
            client.start("calls", instance_id=f"w{number}")
    return sidecars, began


def rate_during(began, start, seconds):
    eventually(lambda: began and began[-1] > start + seconds)
    return sum(start <= at < start + seconds for at in began) / seconds


def worst_excess(began):
    times = sorted(began)
    return max(excess(times[:end], RATE, 1) for end in range(1, len(times) + 1))


@pytest.mark.full_only
@pytest.mark.timeout(400)
def test_three_replicas_keep_to_the_rate_and_reach_it_through_kills(tmp_path):
    with Cluster(tmp_path, schedulers=3) as cluster, ExitStack() as stack:
        sidecars, began = deploy(stack, cluster, 3, seconds_of_work=100)
        rates = [rate_during(began, time.monotonic(), 10)]
        leader = next(s for s in cluster.schedulers if "placement_leader 1" in s.metrics())
        for victim in (sidecars[2], leader):
            victim.kill()
            rates.append(rate_during(began, time.monotonic() + 15, 10))
        print(
            f"a second: {rates}; the fullest window is {-worst_excess(began):.2f} under its bound"
        )
        assert min(rates) >= 0.9 * RATE
        assert worst_excess(began) <= 0
        assert sidecars[0].metric("completions_fold_count", status="folded")


@pytest.mark.full_only
def test_a_scheduler_of_the_first_release_enforces_a_rate(tmp_path):
    release = released_tree()
    with Cluster(tmp_path, program=program_of(release)) as cluster, ExitStack() as stack:
        sidecars, began = deploy(stack, cluster, 2, seconds_of_work=12)
        assert [tree_of(cluster.schedulers[0]), tree_of(sidecars[0])] == [release, WORKING_TREE]
        assert rate_during(began, time.monotonic(), 5) >= 0.9 * RATE
        assert worst_excess(began) <= 0
