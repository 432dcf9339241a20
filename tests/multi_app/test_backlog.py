"""The backlog that the schedulers export for an app that has no replica."""

import asyncio
from collections import Counter

from perdure.limits import MAX_CALLED_APPS
from perdure_sidecar.core.records import Status
from tests.recovery.lab import TAKEOVER, both_paths, simulated
from tests.simulation.clients import request
from tests.simulation.loop import until
from tests.simulation.schedules import call, definition, runs_of

UNLOADED = 70
"""Seconds until a waiting workflow has left memory, and so has no janitor."""


def samples(lab):
    return [
        sample
        for node in lab.world.schedulers
        if node.process.alive
        for family in node.registry.collect()
        if family.name == "dapr_scheduler_workflow_backlog"
        for sample in family.samples
    ]


def backlog(lab, app_id="orders"):
    """By state, summed over the schedulers as a query would."""
    total = Counter()
    for sample in samples(lab):
        if sample.labels["app_id"] == app_id:
            total[sample.labels["state"]] += sample.value
    return +total


@both_paths
@simulated(schedulers=3)
async def test_due_timers_are_counted_once_whichever_schedulers_are_left(lab, fast_path):
    [sidecar] = await lab.deploy(fast_path=fast_path)
    ids = [await lab.begin(f"w{number}", "sleeper", 100) for number in range(12)]
    await asyncio.sleep(UNLOADED)
    await sidecar.stop()
    await asyncio.sleep(10)
    assert backlog(lab) == {}

    await asyncio.sleep(30)
    assert backlog(lab) == {"due": 12}
    assert len(samples(lab)) == 3
    for node in lab.world.schedulers[:2]:
        node.kill()
        await asyncio.sleep(TAKEOVER)
        assert backlog(lab) == {"due": 12}
    lab.world.schedulers[0].start()
    await asyncio.sleep(TAKEOVER)
    assert backlog(lab) == {"due": 12}

    sidecar.start()
    await lab.outputs(ids, within=30)
    await until(lambda: not backlog(lab), 5)


@simulated(schedulers=1)
async def test_a_distant_schedule_is_counted_when_it_is_due_and_not_before(lab):
    [sidecar] = await lab.deploy()
    await call(sidecar, "create", definition("job", "@every 5m"), False)
    await sidecar.stop()
    await asyncio.sleep(290)
    assert backlog(lab) == {}
    await asyncio.sleep(15)
    assert backlog(lab) == {"due": 1}
    sidecar.start()
    await until(lambda: runs_of(lab.store, "job"), 30)


@both_paths
@simulated(schedulers=1)
async def test_work_that_came_after_the_last_worker_had_gone_is_counted(lab, fast_path):
    app = lab.world.app("late")
    sidecar = app.add_sidecar(with_worker=False, fast_path=fast_path)
    await until(lambda: sidecar.up and sidecar.engine.context.shards, 30)
    await sidecar.call("start", request("w", "approval", 0))
    await sidecar.stop()
    await asyncio.sleep(1)
    assert backlog(lab, "late") == {"due": 1}

    sidecar.start()
    sidecar.start_worker()
    await until(lambda: app.store.last("w").status == Status.RUNNING, 30)
    await asyncio.sleep(UNLOADED)
    await sidecar.stop()
    await asyncio.sleep(UNLOADED)
    assert backlog(lab, "late") == {}  # It only waits for an event, so the app may stay away.


@simulated(schedulers=2)
async def test_calls_count_for_the_app_that_is_called(lab):
    sidecars = await lab.deploy(sidecars=2)
    plan = {"steps": 3, "seconds": 0, "app": "mailer"}
    ids = [await lab.begin(lab.id_on(sidecar), "fan", plan) for sidecar in sidecars]
    await until(lambda: backlog(lab, "mailer") == {"undelivered": 6}, 10)
    assert backlog(lab) == {}

    next(node for node in lab.world.schedulers if node.scheduler._placement.leading).kill()
    await until(lambda: backlog(lab, "mailer") == {"undelivered": 6}, 2 * TAKEOVER)

    # A caller that stops with calls to deliver has a backlog of its own, which brings it back.
    await asyncio.sleep(UNLOADED)
    await asyncio.gather(*(sidecar.stop() for sidecar in sidecars))
    await asyncio.sleep(2)
    assert backlog(lab)["due"] > 0

    sidecars[0].start()
    lab.world.app("mailer").add_sidecar()
    await lab.outputs(ids, within=30)
    await until(lambda: not backlog(lab, "mailer"), 10)


@simulated(schedulers=1)
async def test_a_sidecar_names_a_limited_number_of_apps(lab):
    await lab.deploy()
    for number in range(MAX_CALLED_APPS + 5):
        await lab.begin(f"w{number}", "chain", {"steps": 1, "app": f"absent-{number}"})
    await asyncio.sleep(7)
    assert [s.labels["state"] for s in samples(lab)].count("undelivered") == MAX_CALLED_APPS
