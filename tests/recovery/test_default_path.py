"""With the gate off, every step really waits for its reminder."""

import asyncio

import pytest

from perdure_sidecar.core.records import Status
from tests.recovery.lab import simulated
from tests.simulation.loop import until

STEPS = ["start", "run-activity", "new-event", "timer", "new-event", "run-activity", "new-event"]


@simulated(schedulers=1)
async def test_each_step_writes_one_reminder_and_none_is_left(lab):
    await lab.deploy(fast_path=False, retention=3)
    await lab.start("w", "sleeper", 2)
    assert await lab.output("w", within=3) == "after"
    await lab.reaches("w", Status.PURGED, within=3.5)
    await asyncio.sleep(1)
    assert lab.reminders.kinds_written() == [*STEPS, "retention"]
    assert lab.reminders.fired == lab.reminders.written
    assert await lab.reminders.stored() == []
    for name in ("local_wake_count", "local_activity_count", "completions_fold_count"):
        assert lab.app.metric(name) == 0


@pytest.mark.parametrize(
    ("kind", "last_event", "bodies"),
    [
        ("start", None, []),
        ("run-activity", "taskScheduled", []),
        ("new-event", "taskScheduled", [1]),
        ("timer", "timerCreated", [1]),
        ("retention", "executionCompleted", [1, 1]),
    ],
)
@simulated()
async def test_a_step_waits_for_its_reminder_which_is_retried(lab, kind, last_event, bodies):
    await lab.deploy(fast_path=False, retention=3)
    lab.reminders.withholds = kind.__eq__
    await lab.start("w", "sleeper", 2)
    await asyncio.sleep(30)
    assert lab.status("w") != Status.PURGED
    assert ([None, *lab.kinds("w")][-1], lab.body_starts("w")) == (last_event, bodies)
    assert await lab.reminders.stored() == [kind]

    lab.reminders.withholds = lambda kind: False
    await until(lambda: lab.reminders.fires(kind), within=2.1)
    await lab.reaches("w", Status.PURGED, within=6)
    assert lab.store.last("w").output == "after"


@simulated()
async def test_the_sweep_does_every_step_when_no_reminder_ever_fires(lab):
    await lab.deploy(fast_path=False, retention=3)
    lab.reminders.withholds = lambda kind: True
    await lab.start("w", "sleeper", 2)
    assert await lab.output("w", within=60 * len(STEPS)) == "after"
    await lab.reaches("w", Status.PURGED, within=61)
    assert lab.body_starts("w") == [1, 1]


@pytest.mark.parametrize("skew", [-100, 100])
@simulated(schedulers=1)
async def test_a_scheduler_with_another_clock_holds_no_step_back(lab, skew):
    [sidecar] = await lab.deploy(fast_path=False)
    sidecar.set_skew(skew)
    await lab.start("w", "chain", {"steps": 3})
    assert await lab.output("w", within=1) == ["0", "1", "2"]
