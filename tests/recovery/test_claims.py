"""A new owner finds an `execution-claim`, and defers, accepts the outcome, or proceeds."""

import asyncio

import pytest

from tests.recovery.lab import TAKEOVER, both_paths, now, simulated
from tests.simulation.loop import until

STALE_AFTER = 40

skewed = pytest.mark.parametrize("skew", [-100, 100], ids=["host behind", "host ahead"])


async def hand_over_running_bodies(lab, seconds, skew=0, fast_path=True):
    """Returns the host, and the ids of those whose owner is now another sidecar."""
    [host] = await lab.deploy(fast_path=fast_path)
    plan = {"steps": 1, "seconds": seconds}
    orders = [await lab.begin(f"w{i}", "chain", plan) for i in range(6)]
    await lab.bodies_running(6)
    await asyncio.sleep(5)
    assert await claims(lab, orders) == []
    host.set_skew(skew)
    newcomer = await lab.add_replica()
    moved = [order for order in orders if lab.app.owner_of(order) is newcomer]
    assert [claim.key.instance_id for claim in await claims(lab, orders)] == moved != []
    return host, moved


async def claims(lab, orders):
    return [claim for order in orders for claim in await lab.store.claims(order)]


@skewed
@simulated(schedulers=1)
async def test_it_defers_for_as_long_as_the_heartbeat_changes(lab, skew):
    lab.world.bodies.strict = True
    host, moved = await hand_over_running_bodies(lab, 150, skew)
    await asyncio.sleep(60)
    host.set_skew(-skew)
    assert await lab.outputs(moved, within=86) == [["0"]] * len(moved)
    assert [lab.body_starts(order) for order in moved] == [[1]] * len(moved)
    assert lab.drives("claim_evicted") == 0


@skewed
@simulated(schedulers=1)
async def test_a_completed_claim_starts_no_body_and_is_deleted_soon_after(lab, skew):
    _, moved = await hand_over_running_bodies(lab, 15, skew)
    assert await lab.outputs(moved, within=11) == [["0"]] * len(moved)
    await asyncio.sleep(1)
    assert [claim.completed for claim in await claims(lab, moved)] == [True] * len(moved)
    await asyncio.sleep(11)
    assert await claims(lab, moved) == []
    await asyncio.sleep(STALE_AFTER)
    assert [lab.body_starts(order) for order in moved] == [[1]] * len(moved)
    assert lab.drives("claim_evicted") == 0


@skewed
@simulated(schedulers=1)
async def test_it_proceeds_once_the_heartbeat_has_stood_for_40_seconds(lab, skew):
    host, moved = await hand_over_running_bodies(lab, 30, skew)
    [first, *_] = await claims(lab, moved)
    while (await claims(lab, moved))[0] == first:  # noqa: ASYNC110
        await asyncio.sleep(0.05)
    host.kill()
    host.worker.kill()
    last_beat = now()

    await until(lambda: any(lab.body_starts(order) == [2] for order in moved), STALE_AFTER + 2)
    assert now() - last_beat >= STALE_AFTER - 0.1
    assert await lab.outputs(moved, within=32) == [["0"]] * len(moved)
    assert (lab.drives("claim_evicted"), await claims(lab, moved)) == (len(moved), [])


@simulated(schedulers=1)
async def test_a_body_that_is_lost_on_a_live_host_is_not_waited_for(lab):
    host, moved = await hand_over_running_bodies(lab, 30)
    host.worker.kill()
    await until(lambda: all(lab.body_starts(order) == [2] for order in moved), within=2)
    assert lab.drives("claim_evicted") == 0


@simulated(schedulers=1)
async def test_a_graceful_stop_leaves_no_claim_to_wait_out(lab):
    host, moved = await hand_over_running_bodies(lab, 30)
    await host.stop()
    host.worker.kill()
    assert await claims(lab, [f"w{i}" for i in range(6)]) == []
    await lab.bodies_running(6, within=2)
    assert await lab.outputs(moved, within=31) == [["0"]] * len(moved)


@both_paths
@simulated(schedulers=1)
async def test_a_host_that_loses_only_the_scheduler_claims_its_bodies(lab, fast_path):
    host, other = await lab.deploy(2, fast_path=fast_path)
    lab.world.bodies.strict = True
    order = await lab.begin(lab.id_on(host), "chain", {"steps": 1, "seconds": 70})
    await lab.bodies_running(1)
    lab.world.network.drop(host.name, lab.world.schedulers[0].name)
    await until(lambda: other.engine.context.owns(order), within=TAKEOVER)
    assert await lab.output(order, within=70) == ["0"]
    assert (lab.body_starts(order), lab.drives("claim_evicted")) == ([1], 0)


@simulated(schedulers=1)
async def test_a_claim_that_cannot_be_written_is_warned_of_and_holds_no_hand_over_up(lab):
    [host] = await lab.deploy()
    plan = {"steps": 1, "seconds": 20}
    orders = [await lab.begin(f"w{i}", "chain", plan) for i in range(6)]
    host.link.refuses = lambda method, *_: method == "write_claims"
    async with asyncio.timeout(5):
        await lab.add_replica()
    assert [line for line in lab.warnings if "cannot write execution claims" in line]
    assert await lab.outputs(orders, within=21) == [["0"]] * 6
