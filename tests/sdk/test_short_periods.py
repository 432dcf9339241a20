"""With every period cut to a fraction of a second, the recovery paths meet healthy work."""

import pytest

from tests.support import app
from tests.support.app import probe
from tests.support.deployment import ONE_SIDECAR
from tests.support.hub import only
from tests.support.sdk import workers

# A claim lasts two janitor periods, which at this length no busy cluster could keep up.
pytestmark = pytest.mark.parametrize("layout", ONE_SIDECAR, indirect=True)

PERIODS = {
    "janitor_period": "100ms",
    "start_backstop": "100ms",
    "backstop_delay": "10ms",
    "fold_wait_timeout": "200ms",
    "wake_retry_budget": "200ms",
    "turn_redelivery": "300ms",
    "reaper_idle_ttl": "100ms",
    "reaper_scan_interval": "50ms",
    "sweep_interval": "200ms",
    "health_ping_interval": "200ms",
    "wait_recheck": "200ms",
}


@pytest.fixture
def deployment(deploy):
    """Not shared: it would keep the machine busy for the rest of the run."""
    deployment = deploy(periods=PERIODS)
    with workers(deployment, app.register):
        yield deployment


@pytest.mark.sampled
def test_slow_work_outlasts_every_period_and_runs_once(sync_client, hub, gate):
    slow = sync_client.start("call", ["held", gate])
    sleeping = sync_client.start("wait")
    probe.holds(gate)
    # This timer also lies beyond the sweep's horizon, and its instance is unloaded meanwhile.
    assert sync_client.run("sleep", 2) >= 2
    probe.open(gate)

    assert sync_client.output(slow) == gate
    assert probe.inputs(slow) == [gate]
    assert len(only(hub.history(slow), "taskCompleted")) == 1
    sync_client.raise_workflow_event(sleeping, "go", data="awake")
    assert sync_client.output(sleeping) == "awake"
    assert sync_client.run("chain", 0) == 5
