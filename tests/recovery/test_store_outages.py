"""While the store is down or full, the calls to it do not grow with the work that is waiting."""

import asyncio
from collections import Counter

import pytest

from perdure_sidecar.core.records import Status
from perdure_sidecar.runtime.instances.cache import InstanceCache
from perdure_sidecar.stores.protocol import StoreFull, StoreUnreachable
from tests.recovery.lab import TAKEOVER, both_paths, simulated
from tests.simulation.loop import until
from tests.support.scale import sized

EACH = sized(usual=15, full=100)
WATCHED = 60
"""Seconds of an outage in which attempts are counted."""


@pytest.fixture
def attempts(monkeypatch):
    """Counts what the runtime asks of the cache, even if no call to the store comes of it."""
    counts, submit = Counter(), InstanceCache._submit

    def counted(self, *arguments):
        counts["cache"] += 1
        return submit(self, *arguments)

    monkeypatch.setattr(InstanceCache, "_submit", counted)
    return counts


def take_down(sidecar, attempts):
    def refusal(message):
        attempts["store"] += 1
        return StoreUnreachable(message)

    sidecar.link.down, sidecar.link.outage = True, refusal


async def work_of_every_kind(lab):
    """In a few seconds, timers come due and activities end. Then children have parents to tell."""
    ids = []
    for n in range(EACH):
        ids += (f"timer {n}", f"activity {n}", f"parent {n}")
    plans = (
        ("approval", 5)
        if n % 3 == 0
        else ("chain", {"steps": 1, "seconds": 5})
        if n % 3 == 1
        else ("parent", {"child_id": f"child {n}", "steps": 1, "seconds": 5})
        for n in range(len(ids))
    )
    await asyncio.gather(*(lab.start(i, *plan) for i, plan in zip(ids, plans, strict=True)))
    await lab.bodies_running(2 * EACH)
    return ids


def fill(lab):
    """Returns what makes room again."""
    commit = lab.store.commit

    async def only_purges(write):
        if not write.is_purge:
            raise StoreFull("simulated: there is no room")
        await commit(write)

    lab.store.commit = only_purges
    return lambda: setattr(lab.store, "commit", commit)


@both_paths
@simulated(schedulers=1)
async def test_only_probes_go_to_a_store_that_is_down(lab, fast_path, attempts):
    [sidecar] = await lab.deploy(fast_path=fast_path)
    ids = await work_of_every_kind(lab)
    assert sidecar.metric("state_store_reachable") == 1
    take_down(sidecar, attempts)
    await asyncio.sleep(30)
    attempts.clear()
    await asyncio.sleep(WATCHED)
    assert attempts["cache"] == 0
    assert attempts["store"] <= 3 * WATCHED
    assert sidecar.metric("state_store_reachable") == 0

    sidecar.link.down = False
    await until(lambda: sidecar.metric("state_store_reachable") == 1, 1)
    await lab.outputs(ids, within=3)
    assert {starts for i in ids for starts in lab.body_starts(i)} == {1}


@both_paths
@simulated()
async def test_turns_and_messages_that_were_under_way_wait_too(lab, fast_path, attempts):
    [sidecar] = await lab.deploy(fast_path=fast_path)
    ids = [f"tree {n}" for n in range(EACH)]
    plans = ({"child_id": f"child {n}", "steps": 1} for n in range(EACH))
    await asyncio.gather(*(lab.start(i, "parent", p) for i, p in zip(ids, plans, strict=True)))
    # Half of the parents fail to commit their turns, and the other half to start their children.
    sidecar.link.refuses = lambda method, *args: (
        method == "commit" and args[0].instance_id not in ids[::2]
    )
    await asyncio.sleep(1)
    take_down(sidecar, attempts)
    await asyncio.sleep(30)
    attempts.clear()
    await asyncio.sleep(WATCHED)
    assert attempts["cache"] == 0

    sidecar.link.down, sidecar.link.refuses = False, lambda *_: False
    await lab.outputs(ids, within=4)


@simulated()
async def test_calls_fail_at_once_during_an_outage_and_succeed_as_soon_as_it_ends(lab, attempts):
    [sidecar] = await lab.deploy()
    take_down(sidecar, attempts)
    await until(lambda: sidecar.metric("state_store_reachable") == 0, 6)
    attempts.clear()
    store = sidecar.engine.context.store
    calls = (sidecar.process.call(store.load, str(n), ()) for n in range(200))
    async with asyncio.timeout(0.3):
        results = await asyncio.gather(*calls, return_exceptions=True)
    assert {type(result) for result in results} == {StoreUnreachable}
    assert attempts["store"] <= 1
    await asyncio.sleep(0.15)
    sidecar.link.down = False
    await lab.start("at once", "chain", {"steps": 0})


@simulated()
async def test_a_call_waits_for_no_probe_once_the_sidecar_has_stopped(lab, attempts):
    [sidecar] = await lab.deploy()
    take_down(sidecar, attempts)
    await until(lambda: sidecar.metric("state_store_reachable") == 0, 6)
    await sidecar.process.call(sidecar.engine.stop, 1)
    await asyncio.sleep(1)
    with pytest.raises(StoreUnreachable):
        async with asyncio.timeout(1):
            await sidecar.process.call(sidecar.engine.context.store.claims, "any")


@simulated(schedulers=1)
async def test_a_sidecar_that_alone_has_lost_the_store_lets_its_work_move(lab):
    [cut_off] = await lab.deploy()
    ids = [await lab.begin(f"timer {n}", "approval", 5) for n in range(EACH)]
    cut_off.link.down = True
    await asyncio.sleep(30)
    held = cut_off.engine.context.store._retries
    before = len(held)
    healthy = await lab.add_replica()
    moved = [i for i in ids if healthy.engine.context.owns(i)]
    assert set(await lab.outputs(moved, within=TAKEOVER)) == {"timed out"}
    await asyncio.sleep(5)
    assert len(held) <= before - len(moved)


@both_paths
@simulated()
async def test_retries_take_turns_on_a_full_store_and_retention_goes_on(lab, fast_path, attempts):
    [sidecar] = await lab.deploy(fast_path=fast_path, retention=50)
    await lab.start("expiring", "chain", {"steps": 0})
    ids = await work_of_every_kind(lab)
    make_room = fill(lab)
    await asyncio.sleep(30)
    assert lab.status("expiring") == Status.COMPLETED
    attempts.clear()
    await asyncio.sleep(WATCHED)
    # Each turn to try is a few changes at most, and the sweep looks at everything once.
    assert attempts["cache"] <= 5 * WATCHED + 2 * len(ids)
    assert lab.status("expiring") == Status.PURGED
    assert (sidecar.metric("state_store_full"), sidecar.metric("state_store_reachable")) == (1, 1)

    make_room()
    await lab.outputs(ids, within=8)
    assert sidecar.metric("state_store_full") == 0
