"""An activity's timeout counts from its hand-over, and survives whatever happens to a sidecar."""

import asyncio
from dataclasses import replace

import pytest

from perdure_sidecar.core.policy import ActivityPolicy
from perdure_sidecar.runtime.settings import Limit
from tests.recovery.lab import both_paths, now, simulated
from tests.recovery.meddling import replace_worker

HANGS = {"name": "echo", "seconds": 10_000}


def timeout(seconds, **more):
    return {"activity_policies": (ActivityPolicy("ec*", timeout=seconds),), **more}


@pytest.mark.parametrize("seconds", [0.5, 10])
@both_paths
@simulated()
async def test_the_workflow_gets_a_timeout_and_the_late_answer_is_dropped(lab, fast_path, seconds):
    await lab.deploy(policy=timeout(seconds), fast_path=fast_path)
    await lab.begin("w", "attempt", {"name": "echo", "seconds": seconds + 2})
    began = now()

    assert await lab.output("w", within=seconds + 1) == "ActivityTimeout"
    assert now() - began >= seconds
    await asyncio.sleep(5)
    assert "taskCompleted" not in lab.kinds("w")


@simulated()
async def test_an_activity_that_no_policy_matches_has_no_timeout(lab):
    await lab.deploy(policy=timeout(1))
    await lab.begin("w", "attempt", {"name": "other", "seconds": 100})
    assert await lab.output("w", within=101) == "done"


@pytest.mark.parametrize(
    ("before", "edited", "output", "ends_at"),
    [
        (None, 5, "ActivityTimeout", 10),
        (None, 20, "ActivityTimeout", 20),
        (40, 20, "ActivityTimeout", 20),
        (20, 30, "ActivityTimeout", 30),
        (20, None, "done", 50),
    ],
)
@both_paths
@simulated()
async def test_an_edited_timeout_applies_to_an_activity_that_is_running(
    lab, fast_path, before, edited, output, ends_at
):
    [sidecar] = await lab.deploy(policy=timeout(before), fast_path=fast_path)
    await lab.begin("w", "attempt", {"name": "echo", "seconds": 50})
    began = now()
    await asyncio.sleep(10)
    sidecar.reconfigure(policy=replace(lab.app.policy, **timeout(edited)))

    assert await lab.output("w", within=41) == output
    assert now() - began == pytest.approx(ends_at, abs=1)
    assert lab.body_starts("w") == [1]


@pytest.mark.parametrize("policy", [{}, timeout(60)], ids=["no policy", "a timeout"])
@simulated()
async def test_a_chain_of_five_costs_seven_commits_on_the_fast_path(lab, policy):
    await lab.deploy(policy=policy)
    await lab.start("w", "chain", {"steps": 5})
    await lab.output("w", within=2)
    await asyncio.sleep(100)
    assert lab.store.commits == 7


@pytest.mark.parametrize("down_for", [1, 100])
@both_paths
@simulated()
async def test_a_deadline_stands_through_a_restart(lab, fast_path, down_for):
    [sidecar] = await lab.deploy(policy=timeout(20), fast_path=fast_path)
    await lab.begin("w", "attempt", HANGS)
    await asyncio.sleep(15)
    sidecar.kill()
    await asyncio.sleep(down_for)
    sidecar.start()

    assert await lab.output("w", within=5) == "ActivityTimeout"
    assert lab.body_starts("w") == [2 if down_for == 1 else 1]


@both_paths
@simulated(schedulers=1)
async def test_a_deadline_stands_when_the_host_and_owner_dies(lab, fast_path):
    owner, _ = await lab.deploy(2, policy=timeout(40), fast_path=fast_path)
    await lab.begin(instance_id := lab.id_on(owner), "attempt", HANGS)
    await asyncio.sleep(5)
    owner.kill()
    assert await lab.output(instance_id, within=36) == "ActivityTimeout"


@simulated()
async def test_an_attempt_that_lost_its_worker_gets_the_whole_time_again(lab):
    [sidecar] = await lab.deploy(policy=timeout(20))
    await lab.begin("w", "attempt", {"name": "echo", "seconds": 18})
    await asyncio.sleep(15)
    await replace_worker(sidecar)
    assert await lab.output("w", within=20) == "done"


@simulated(schedulers=1)
async def test_an_activity_of_another_app_times_out_by_that_apps_policy(lab):
    await lab.deploy()
    callee = lab.world.app("mailer", **timeout(20)).add_sidecar()
    await lab.world.ready()
    await lab.begin("w", "attempt", HANGS | {"app": "mailer"})
    await asyncio.sleep(15)
    callee.kill()
    callee.start()
    assert await lab.output("w", within=15) == "ActivityTimeout"


@both_paths
@simulated()
async def test_slots_are_freed_by_the_timeout_after_their_workflows_have_gone(lab, fast_path):
    await lab.deploy(policy=timeout(30), activity_limit=Limit(2), fast_path=fast_path)
    for instance_id in ("a", "b"):
        await lab.begin(instance_id, "attempt", HANGS)
    await lab.bodies_running(2)
    for instance_id in ("a", "b"):
        await lab.call("purge", instance_id, False, True)
    await lab.begin("w", "chain", {"steps": 1})

    await asyncio.sleep(28)
    assert lab.body_starts("w") == []
    assert await lab.output("w", within=3) == ["0"]


@simulated(schedulers=1)
async def test_each_worker_gets_only_a_window_so_that_nothing_times_out_in_its_queue(lab):
    await lab.deploy(2, policy=timeout(3, activities_per_worker=4))
    await lab.begin("w", "fan", {"steps": 40, "seconds": 2})
    await asyncio.sleep(1)

    assert "activitiesPerWorker, which is 4" in (await lab.call("explain", "w")).waits[0].detail
    assert await lab.output("w", within=15) == list(range(40))
    assert max(lab.world.bodies.peaks.values()) == 8
