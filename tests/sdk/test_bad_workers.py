"""Workers that crash, hang or go deaf hold up only the work that is at fault."""

import pytest

from tests.support import app
from tests.support.app import probe
from tests.support.deployment import EMBEDDED, LAYOUTS
from tests.support.hub import new_id
from tests.support.operating import Commands
from tests.support.raw_worker import RawWorker
from tests.support.releases import WorkerProcess, runs
from tests.support.scale import sized
from tests.support.sdk import workers
from tests.support.waiting import eventually

SETTINGS = {
    "activityConcurrencyLimits": [
        {"name": name, "maxConcurrent": 2} for name in ("held", "scarce")
    ],
    "activityPolicies": [
        {"name": "crash", "maxDeliveries": 4},
        {"name": "scar*", "timeout": "1500ms"},
    ],
}


@pytest.fixture(params=sized(usual=EMBEDDED, full=LAYOUTS))
def layout(request, pool):
    return request.param


@pytest.fixture
def deployment(pool, layout):
    with pool.borrow(
        layout,
        "bad-workers",
        features=["WorkflowsFastPathWithLimits"],
        workflow=SETTINGS,
        periods={"suspect_backoff": "20ms", "deaf_after": "1s", "reaper_scan_interval": "200ms"},
    ) as deployment:
        yield deployment
        deployment.await_workers(0)


@pytest.fixture
def cli(deployment):
    return Commands(deployment.sidecars[-1])


@pytest.fixture
def worker(deployment, tmp_path):
    with WorkerProcess(deployment.sidecars[0], tmp_path, "crashing") as worker:
        deployment.await_workers(1)
        yield worker


def start_a_bystander(hub, directory):
    instance_id = hub.start("call", "linger")
    eventually(lambda: runs(directory))
    return instance_id


@pytest.mark.sampled
def test_an_activity_that_kills_its_worker_stalls_only_its_workflow(hub, cli, worker, tmp_path):
    def deliveries():
        return sum(name == "crash" for _, _, name in runs(tmp_path))

    bystander, culprit = start_a_bystander(hub, tmp_path), hub.start("call", "crash")

    stall = hub.reaches(culprit, "STALLED").failureDetails
    assert (stall.errorType, "'crash'" in stall.errorMessage) == ("WORKER_KEEPS_CRASHING", True)
    assert hub.output(bystander) == "linger"
    # A delivery that is lost while the bystander is beside it proves nothing, and is repeated.
    at_the_stall = deliveries()
    assert at_the_stall >= 4

    cli(*cli.advised("retry", culprit))
    eventually(lambda: deliveries() > at_the_stall)
    hub.reaches(culprit, "STALLED")

    cli(*cli.advised("resolve", culprit), "--output", '"by hand"')
    assert hub.output(culprit) == "by hand"
    assert "resolved=byHand" in cli("history", culprit).stdout


@pytest.mark.sampled
def test_a_turn_that_kills_its_worker_stalls_until_it_is_retried(hub, cli, worker, tmp_path):
    culprit, bystander = hub.start("fragile"), start_a_bystander(hub, tmp_path)
    hub.raise_event(culprit, "go")

    stall = hub.reaches(culprit, "STALLED").failureDetails
    assert (stall.errorType, "'fragile'" in stall.errorMessage) == ("WORKER_KEEPS_CRASHING", True)
    assert hub.output(bystander) == "linger"

    worker.deploy("good")
    assert hub.output(hub.start("call", "ship")) == "ship"
    assert hub.status(culprit) == "STALLED"
    retried = cli("retry", "--filter-stall-reason", "WORKER_KEEPS_CRASHING", "-w", "fragile")
    assert retried.stdout == f"Retried {culprit}.\n"
    assert hub.output(culprit) == "survived"


def abandon_two(hub, cli, name, gate):
    """Fills the limit with activities that never answer, and removes their workflows."""
    ids = [hub.start("call", [name, gate]) for _ in range(2)]
    probe.holds(gate, 2)
    cli("terminate", *ids)
    cli("purge", *ids)
    probe.open(opened := new_id("gate"))
    return ids, hub.start("call", [name, opened])


def test_a_timeout_frees_the_slot_of_an_activity_that_never_answers(deployment, hub, cli, gate):
    with workers(deployment, app.register), probe.closed(gate):
        _, waiting = abandon_two(hub, cli, "scarce", gate)

        assert hub.output(waiting)
        assert probe.inside[gate] == 2
        failed = hub.reaches(hub.start("call", ["scarce", gate]), "FAILED")
        assert "timeout" in failed.failureDetails.errorMessage


def test_without_a_timeout_an_operator_is_told_how_to_free_the_slot(deployment, hub, cli, gate):
    with workers(deployment, app.register), probe.closed(gate):
        holders, waiting = abandon_two(hub, cli, "held", gate)

        eventually(lambda: all(each in cli("explain", waiting).stdout for each in holders))
        cli(*cli.advised("resolve", waiting))

        assert hub.output(waiting)
        assert probe.inside[gate] == 2


def test_a_worker_that_answers_nothing_loses_its_turns(deployment, hub):
    with workers(deployment, app.register), RawWorker(deployment.address) as deaf:
        deployment.await_workers(len(deployment.sidecars) + 1)
        ids = [deaf.start_soon("chain", 0) for _ in range(sized(usual=20, full=200))]

        for instance_id in ids:
            assert hub.reaches(instance_id, "COMPLETED").output.value == "5"
        assert deaf.received
