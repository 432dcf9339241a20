"""Work that kills its worker stalls alone, and a worker that answers nothing loses its turns."""

import asyncio
from itertools import pairwise

import pytest

from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core.policy import ActivityPolicy
from perdure_sidecar.core.records import Status
from tests.recovery.lab import both_paths, now, simulated
from tests.recovery.meddling import replace_worker
from tests.simulation.loop import until
from tests.support.scale import sized

UNTIL_EXHAUSTED = 400
"""Seconds. Ten deliveries with their back-offs take less."""


def of_poison(kind):
    return lambda item: item.instance_id.startswith("poison") and item.kind == kind


@pytest.mark.parametrize("kind", ["activity", "workflow"])
@pytest.mark.parametrize("seconds", [2, 45])
@both_paths
@simulated()
async def test_work_that_kills_its_worker_stalls_and_the_bystander_finishes(
    lab, fast_path, kind, seconds
):
    [sidecar] = await lab.deploy(fast_path=fast_path)
    worker = sidecar.worker
    worker.dies_on = of_poison(kind)
    await lab.begin("bystander", "chain", {"steps": 1, "seconds": seconds})
    await lab.start("poison", "chain", {"steps": 1})

    assert await lab.output("bystander", 40 if seconds == 2 else UNTIL_EXHAUSTED) == ["0"]
    stall = await lab.stall("poison", UNTIL_EXHAUSTED)
    assert stall.reason == pb.WORKER_KEEPS_CRASHING
    assert ("'echo'" if kind == "activity" else "'chain'") in stall.description
    assert "perdure workflow retry poison" in stall.remedy
    crashes = worker.crashes
    assert crashes == 10 if seconds == 2 else 10 <= crashes <= 11

    await lab.approve("poison")
    sidecar.start()
    await asyncio.sleep(200)
    assert (worker.crashes, lab.status("poison")) == (crashes, Status.STALLED)
    await lab.call("retry", "poison")  # Nothing has been mended, so one more crash stalls it.
    await until(lambda: worker.crashes == crashes + 1, within=2)
    await lab.stall("poison")
    worker.redeploy()
    await lab.call("retry", "poison")
    assert await lab.output("poison", within=3) == ["0"]


@simulated()
async def test_a_suspect_waits_twice_as_long_each_time_up_to_thirty_seconds(lab):
    [sidecar] = await lab.deploy()
    deaths = []
    sidecar.worker.dies_on = lambda item: item.kind == "activity" and not deaths.append(now())
    await lab.start("poison", "chain", {"steps": 1})
    await lab.stall("poison", UNTIL_EXHAUSTED)

    waits = [later - earlier for earlier, later in pairwise(deaths)]
    assert waits == pytest.approx([0, 1, 2, 4, 8, 16, 30, 30, 30], abs=1)


@pytest.mark.parametrize("kind", ["activity", "workflow"])
@both_paths
@simulated()
async def test_work_that_kills_the_sidecar_too_is_counted(lab, fast_path, kind):
    [sidecar] = await lab.deploy(fast_path=fast_path)

    def kill_the_pod(item):
        if dies := of_poison(kind)(item):
            sidecar.start()
        return dies

    sidecar.worker.dies_on = kill_the_pod
    await lab.plant_start("poison", "chain", {"steps": 1})
    sidecar.start()
    assert (await lab.stall("poison", UNTIL_EXHAUSTED)).reason == pb.WORKER_KEEPS_CRASHING
    assert sidecar.worker.crashes <= 10


@both_paths
@simulated(schedulers=1)
async def test_several_poisons_among_many_workflows_on_three_replicas(lab, fast_path):
    policy = {"activity_policies": (ActivityPolicy("echo", max_deliveries=4),)}
    for sidecar in await lab.deploy(3, policy=policy, fast_path=fast_path):
        sidecar.worker.dies_on = of_poison("activity")
    bystanders, poisons = [f"w{i}" for i in range(60)], [f"poison{i}" for i in range(3)]
    await asyncio.gather(*(lab.start(i, "fan", {"steps": 2, "seconds": 1}) for i in bystanders))
    for instance_id in poisons:
        await lab.start(instance_id, "chain", {"steps": 1})

    assert await lab.outputs(bystanders, UNTIL_EXHAUSTED) == [[0, 1]] * 60
    for instance_id in poisons:
        assert (await lab.stall(instance_id, UNTIL_EXHAUSTED)).reason == pb.WORKER_KEEPS_CRASHING


@simulated()
async def test_a_held_activity_stays_held_after_its_workflow_has_ended(lab):
    [sidecar] = await lab.deploy(policy={"activity_policies": (ActivityPolicy("*", None, 2),)})
    sidecar.worker.dies_on = of_poison("activity")
    await lab.start("poison", "impatient", 0)
    await lab.stall("poison", within=20)
    await lab.approve("poison")
    assert await lab.output("poison", within=5) == "yes"

    await asyncio.sleep(200)
    assert sidecar.worker.crashes == 2


@simulated()
async def test_restarts_alone_never_stall_work_that_shares_its_worker(lab):
    [sidecar] = await lab.deploy(policy={"activity_policies": (ActivityPolicy("*", None, 3),)})
    await lab.begin("w", "fan", {"steps": 2, "seconds": 200})
    for _ in range(6):
        await lab.bodies_running(2, within=100)
        await replace_worker(sidecar)
    assert await lab.output("w", within=300) == [0, 1]


@simulated()
async def test_a_long_suspect_delays_other_work_by_at_most_thirty_seconds(lab):
    [sidecar] = await lab.deploy()
    await lab.begin("suspect", "chain", {"steps": 1, "seconds": 600})
    for attempt in (1, 2):
        await until(lambda n=attempt: lab.body_starts("suspect") == [n], within=2)
        await replace_worker(sidecar)
    await until(lambda: lab.body_starts("suspect") == [3], within=3)
    await lab.start("w", "chain", {"steps": 1})

    await asyncio.sleep(15)
    assert lab.status("w") == Status.PENDING
    assert await lab.output("w", within=15) == ["0"]


@simulated()
async def test_many_long_suspects_do_not_hold_other_work_up_one_after_another(lab):
    [sidecar] = await lab.deploy()
    await lab.begin("suspects", "fan", {"steps": 10, "seconds": 600})
    for _ in range(2):
        await lab.bodies_running(10)
        await replace_worker(sidecar)
    await asyncio.sleep(2)
    await lab.start("w", "chain", {"steps": 20, "seconds": 1})

    await lab.output("w", within=30 + 25)
    await lab.bodies_running(10, within=30)


@pytest.mark.parametrize("seed", range(sized(usual=3, full=20)))
@simulated()
async def test_a_poison_is_found_among_long_suspects(lab, seed):
    [sidecar] = await lab.deploy()
    sidecar.worker.dies_on = of_poison("activity")
    await lab.begin("w", "fan", {"steps": 5, "seconds": 300})
    await lab.start("poison", "chain", {"steps": 1})

    await lab.stall("poison", within=2 * UNTIL_EXHAUSTED)
    assert await lab.output("w", within=UNTIL_EXHAUSTED) == list(range(5))


@simulated()
async def test_a_great_many_suspects_do_not_run_one_by_one(lab):
    [sidecar] = await lab.deploy()
    await lab.begin("w", "fan", {"steps": 150, "seconds": 2})
    for _ in range(2):
        await lab.bodies_running(150)
        await replace_worker(sidecar)
    assert await lab.output("w", within=200) == list(range(150))


@pytest.mark.parametrize("where", ["same sidecar", "another replica"])
@both_paths
@simulated(schedulers=1)
async def test_a_deaf_worker_loses_its_turns_and_gets_work_again_once_it_answers(
    lab, fast_path, where
):
    sidecars = await lab.deploy(1 if where == "same sidecar" else 2, fast_path=fast_path)
    if where == "same sidecar":
        sidecars[0].add_worker()
    deaf = sidecars[0].worker
    await redeploy_deaf(deaf)
    ids = [f"w{number}" for number in range(40)]
    await asyncio.gather(*(lab.start(i, "chain", {"steps": 2}) for i in ids))
    assert await lab.outputs(ids, within=30) == [["0", "1"]] * 40

    deaf.deaf = False
    await asyncio.sleep(2)
    deaf.received.clear()
    later = [f"later{number}" for number in range(10)]
    await asyncio.gather(*(lab.start(i, "chain", {"steps": 1}) for i in later))
    await lab.outputs(later, within=2)
    assert deaf.received


@simulated()
async def test_a_new_worker_whose_turn_waits_behind_its_activities_keeps_them_all(lab):
    """The JavaScript SDK, and older Python ones, queue turns and activities together."""
    [sidecar] = await lab.deploy()
    await lab.begin("first", "fan", {"steps": 500, "seconds": 60})
    busy = sidecar.add_worker()
    await until(lambda: busy.connected, within=2)
    await lab.begin("ahead", "fan", {"steps": 100, "seconds": 60})
    busy.turn_seconds = 60
    await asyncio.gather(*(lab.start(f"w{n}", "chain", {"steps": 0}) for n in range(10)))
    await asyncio.sleep(1)
    await lab.begin("behind", "chain", {"steps": 1, "seconds": 60})
    await asyncio.sleep(1)
    assert [item.kind for item in busy.received[:101]] == ["activity"] * 100 + ["workflow"]

    await lab.output("behind", within=200)
    assert lab.body_starts("behind") == [1]


async def redeploy_deaf(worker):
    worker.redeploy()
    worker.deaf = True
    await until(lambda: worker.connected, within=2)


@simulated()
async def test_the_only_worker_keeps_a_slow_turn(lab):
    [sidecar] = await lab.deploy()
    sidecar.worker.deaf = True
    await lab.start("w", "chain", {"steps": 0})
    await asyncio.sleep(50)
    sidecar.worker.deaf = False

    assert await lab.output("w", within=1) == []
    assert len(sidecar.worker.received) == 1


@simulated()
async def test_a_turn_that_blocks_every_worker_is_moved_ever_more_rarely(lab):
    [sidecar] = await lab.deploy()
    workers = [sidecar.worker, sidecar.add_worker()]
    for worker in workers:
        worker.meddle = lambda response: None if response.instanceId == "blocks" else response
    await lab.start("blocks", "chain", {"steps": 0})
    for number in range(60):
        await asyncio.sleep(10)
        await lab.start(f"w{number}", "chain", {"steps": 1})
        assert await lab.output(f"w{number}", within=1) == ["0"]

    assert sum(item.instance_id == "blocks" for w in workers for item in w.received) <= 6
