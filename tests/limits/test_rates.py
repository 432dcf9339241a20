"""Rate limits in the simulated cluster. The audit checks every window after every hand-over."""

import asyncio
from itertools import pairwise

import pytest

from perdure.limits import ACTIVITY, WORKFLOW, LimitKey
from perdure_sidecar.core.errors import Unavailable
from perdure_sidecar.core.records import Status
from perdure_sidecar.runtime.dispatch import admission
from perdure_sidecar.runtime.settings import Limit
from tests.limits.policies import activity, deploy, edit, fan, received, workflow
from tests.limits.test_under_faults import leader
from tests.recovery.lab import both_paths, now, simulated
from tests.simulation import blobs
from tests.simulation.loop import until
from tests.support.scale import sized


def times(lab, glob="mail", kind=ACTIVITY):
    return lab.world.rates.times["orders", kind, glob]


async def hand_overs_in(lab, seconds, glob="mail"):
    before = len(times(lab, glob))
    await asyncio.sleep(seconds)
    return len(times(lab, glob)) - before


async def keep_busy(lab, sidecars, steps, name="mail"):
    """Small workflows, because replaying a wide one is what costs a simulation its time."""
    for sidecar in sidecars:
        for _ in range(steps // 10):
            await fan(lab, lab.id_on(sidecar), name, 10)


@pytest.mark.parametrize("fast_path", sized(usual=[True], full=[True, False]))
@simulated(schedulers=3)
async def test_three_replicas_keep_to_the_rate_and_reach_it_through_kills(lab, fast_path):
    sidecars = await deploy(lab, activity("mail", 10), sidecars=3, fast_path=fast_path)
    await keep_busy(lab, sidecars, 170)
    await until(lambda: times(lab), 10)
    assert await hand_overs_in(lab, 5) >= 45
    for victim in (sidecars[0], leader(lab.world)):
        victim.kill()
        await asyncio.sleep(15)
        assert await hand_overs_in(lab, 5) >= 45
    assert bool(lab.folds("folded")) == fast_path


@both_paths
@simulated()
async def test_a_sidecar_alone_shares_a_rate_among_a_globs_names_and_delays_no_other(
    lab, fast_path
):
    await deploy(lab, activity("mail*", 4), fast_path=fast_path)
    began = now()
    slow = [await fan(lab, name, name, 12) for name in ("mail-a", "mail-b")]
    await lab.output(await fan(lab, "other", "echo", 20), within=0.5)
    await lab.outputs(slow, within=6)
    assert times(lab, "mail*")[-1] - began == pytest.approx((24 - 4) / 4, abs=0.2)


@simulated()
async def test_restarts_earn_no_burst(lab):
    [sidecar] = await deploy(lab, activity("mail", 20, per=60))
    await fan(lab, "w", "mail", 40)
    for _ in range(4):
        sidecar.start()
        assert await hand_overs_in(lab, 7) == 2


@simulated(schedulers=3)
async def test_the_whole_rate_follows_the_replica_that_is_busy(lab):
    sidecars = await deploy(lab, activity("mail", 10), sidecars=3)
    await asyncio.sleep(6)
    for sidecar in sidecars[:2]:
        await keep_busy(lab, [sidecar], 60)
        await asyncio.sleep(2.2)
        assert sidecar.metric("rate_limit_share") == 10
        assert await hand_overs_in(lab, 2) >= 19
        await until(lambda: not lab.store.unsettled(), 5)
    await until(lambda: min(s.metric("rate_limit_share") for s in sidecars) == 3, 4)


@pytest.mark.parametrize("per", sized(usual=[2], full=[0.2, 2, 30]))
@simulated(schedulers=1)
async def test_one_hand_over_a_period_is_shared_among_three_replicas(lab, per):
    sidecars = await deploy(lab, activity("mail", 1, per), sidecars=3)
    await asyncio.sleep(6)
    ids = [await fan(lab, lab.id_on(sidecar), "mail", 10) for sidecar in sidecars]
    assert await hand_overs_in(lab, 12 * per) >= 11
    assert min(len(lab.body_starts(instance_id)) for instance_id in ids) >= 2


@simulated(schedulers=3)
async def test_without_schedulers_nothing_is_handed_over_and_nothing_is_saved_up(lab):
    sidecars = await deploy(lab, activity("mail", 4), sidecars=2)
    await keep_busy(lab, sidecars, 30)
    await until(lambda: times(lab), 10)
    for scheduler in lab.world.schedulers:
        scheduler.kill()
    lab.world.etcd.wipe()
    await asyncio.sleep(5)
    assert await hand_overs_in(lab, 5) == 0
    waiting = next(row.instance_id for row in reversed(lab.store.unsettled()))
    assert "needs a scheduler" in (await lab.call("explain", waiting)).waits[0].detail
    for scheduler in lab.world.schedulers:
        scheduler.start()
    await until(lambda: not lab.store.unsettled(), 30)


@simulated(schedulers=1)
async def test_the_owner_pays_for_activities_that_another_replica_runs(lab):
    owner, host = await deploy(lab, activity("mail", 5), sidecars=2)
    owner.worker.redeploy(lacks={"mail"})
    await asyncio.sleep(6)
    await lab.output(await fan(lab, lab.id_on(owner), "mail", 30), within=7)
    assert len(received(host)) == 30


@pytest.mark.parametrize("how", ["here", "delegated", "delegated, over streams that break"])
@simulated(schedulers=1)
async def test_work_that_is_slow_to_send_does_not_pile_up(lab, how):
    delegated = how != "here"
    owner, host = await deploy(lab, activity("mail", 2), sidecars=2, offload=blobs.offload(1))
    if delegated:
        owner.worker.redeploy(lacks={"mail"})
    await asyncio.sleep(6)
    instance_id = await fan(lab, lab.id_on(owner), "mail", 16)
    await until(lambda: len(times(lab)) >= 4, 5)
    payloads = (host if delegated else owner).engine.context.payloads
    restore, mended_at = payloads.restore, now() + 4

    async def slow_restore(message):
        await asyncio.sleep(mended_at - now())
        await restore(message)

    payloads.restore = slow_restore
    while "break" in how and now() < mended_at - 1:
        await asyncio.sleep(1)
        lab.world.network.reset(owner.name, host.name)
    await lab.output(instance_id, within=15)
    assert max(later - earlier for earlier, later in pairwise(times(lab))) > 1.5


@both_paths
@simulated()
async def test_a_workflows_rate_counts_first_turns_alone(lab, fast_path):
    await deploy(lab, workflow("chain", 2), fast_path=fast_path)
    began = now()
    ids = [await lab.start(f"w{i}", "chain", {"steps": 3}, wait=5) for i in range(12)]
    assert now() - began < 0.5
    await lab.output(await fan(lab, "other", "echo", 1), within=0.5)
    assert lab.status(ids[-1]) == Status.PENDING
    await lab.outputs(ids, within=5.5)
    assert len(times(lab, "chain", WORKFLOW)) == 12
    assert lab.recoveries() == {}


@simulated()
async def test_waiting_for_a_rate_is_neither_overload_nor_a_deaf_worker(lab, monkeypatch):
    monkeypatch.setattr(admission, "MAX_UNSTARTED", 3)
    monkeypatch.setattr(admission, "MAX_WAITING_TURNS", 6)
    [sidecar] = await deploy(lab, workflow("chain", 1, per=3600))
    sidecar.add_worker()
    for i in range(6):
        await lab.start(f"w{i}", "chain", {"steps": 1})
        await asyncio.sleep(11)
    with pytest.raises(Unavailable, match="waiting for the rateLimit of 'chain'"):
        await lab.start("one too many", "chain", {"steps": 1})
    await lab.output(await fan(lab, "other", "echo", 1), within=1)
    assert (lab.warnings, lab.recoveries()) == ([], {})


@simulated(schedulers=1)
async def test_work_behind_a_rate_takes_no_concurrency_permits_from_other_work(lab):
    limits = {"global_activity_limit": Limit(6, {"mail": 2})}
    one, other = await deploy(lab, activity("mail", 1), sidecars=2, **limits)
    lab.world.bodies.limits["orders", LimitKey(ACTIVITY)] = 6
    await asyncio.sleep(6)
    mail = await fan(lab, lab.id_on(one), "mail", 8)
    await asyncio.sleep(1.5)
    assert one.engine.permit_holder().usage().uses[0].wanted == 0
    busy = await fan(lab, lab.id_on(other), "echo", 24, seconds=0.5)
    await lab.outputs([mail, busy], within=10)


@simulated()
async def test_a_suspect_keeps_no_worker_idle_while_it_waits_for_a_token(lab):
    [sidecar] = await deploy(lab, activity("mail", 1, per=30))
    sidecar.worker.redeploy(dies_on=lambda item: item.name == "mail")
    await fan(lab, "poison", "mail", 1)
    await until(lambda: sidecar.worker.crashes == 3, 100)
    await asyncio.sleep(8)
    await lab.output(await fan(lab, "other", "echo", 1), within=1)
    sidecar.worker.dies_on = None
    await lab.output("poison", within=40)


@pytest.mark.parametrize("sidecars", sized(usual=[2], full=[1, 2]))
@simulated(schedulers=1)
async def test_edits_apply_to_work_that_is_already_queued(lab, sidecars):
    await deploy(lab, sidecars=sidecars, activity_limit=Limit(2))
    await asyncio.sleep(6)
    ids = [await fan(lab, f"w{i}", "mail", 10, seconds=0.05) for i in range(8)]
    for count, per in ((2, 1), (8, 1), (8, 4)):
        await edit(lab, activity("mail", count, per))
        assert await hand_overs_in(lab, 3) == pytest.approx(3 * count / per, abs=2)
    await edit(lab)
    await lab.outputs(ids, within=3)
    assert lab.app.metric("rate_limit_configured") == 0


@simulated()
async def test_explain_and_metrics_say_which_rate_and_for_how_long(lab):
    await deploy(lab, activity("m*", 2), workflow("chain", 1, per=10))
    await fan(lab, "ahead", "mail", 22)
    await asyncio.sleep(0.1)
    await fan(lab, "w", "mail", 1)
    await lab.start("pending", "chain", {"steps": 0})
    await asyncio.sleep(0.1)
    labels = {"kind": "activity", "name": "m*"}
    figures = ("configured", "share", "waiting")
    assert [lab.app.metric(f"rate_limit_{name}", **labels) for name in figures] == [2, 2, 21]
    assert lab.app.metric("backlog", state="limited") == 22

    promised = {}
    for instance_id, setting in (("pending", "'chain' in workflow"), ("w", "'m*' in activity")):
        explained = await lab.call("explain", instance_id)
        assert explained.headline == "Held back by a rate limit."
        assert f"the rateLimit of {setting}Policies" in explained.waits[0].detail
        promised[instance_id] = explained.waits[0].until
    assert "number 21 in this sidecar's queue, and should start in about 11s" in str(
        explained.waits[0].detail
    )
    for instance_id, instant in promised.items():
        await lab.output(instance_id, within=12)
        assert abs(lab.clock.now() - instant) < 500_000


@simulated()
async def test_explain_says_that_a_restart_begins_a_long_wait_again(lab):
    await deploy(lab, activity("slow", 2, per=600), activity("quick", 1, per=30))
    for name in ("slow", "quick"):
        await fan(lab, name, name, 1)
    await asyncio.sleep(1)
    [slow], [quick] = [(await lab.call("explain", name)).waits for name in ("slow", "quick")]
    assert "A sidecar that restarts waits 5m for its first hand-over." in slow.detail
    assert "restarts" not in quick.detail
