"""`idReuse: reject`, and an event that starts its workflow if need be."""

import asyncio

import pytest

from perdure_sidecar.cluster import forwarding
from perdure_sidecar.core.errors import AlreadyExists, Unsupported
from perdure_sidecar.core.policy import WorkflowPolicy
from perdure_sidecar.core.records import Status
from tests.recovery.lab import simulated
from tests.simulation.clients import request

REJECT = {"workflow_policies": (WorkflowPolicy("chain", id_reuse="reject"),)}


@simulated(schedulers=1)
async def test_a_repeat_is_refused_by_every_replica_for_as_long_as_the_instance_is_kept(lab):
    sidecars = await lab.deploy(2, retention=60, policy=REJECT)
    await lab.start("pay-1", "chain", {"steps": 1})
    await lab.output("pay-1", within=1)
    for sidecar in sidecars:
        for name in ("chain", "fan"):
            with pytest.raises(AlreadyExists, match=r"already exists.*idReuse: reject"):
                await sidecar.call("start", request("pay-1", name, {"steps": 1}))
    assert (lab.body_starts("pay-1"), lab.app.metric("duplicate_start_count")) == ([1], 4)
    await lab.reaches("pay-1", Status.PURGED, within=61)
    await lab.start("pay-1", "chain", {"steps": 2})
    assert await lab.output("pay-1", within=1) == ["0", "1"]


@simulated(schedulers=1)
async def test_the_policy_of_the_app_that_runs_it_counts_for_clients_and_children_of_others(lab):
    [sidecar] = await lab.deploy()
    mailer = lab.world.app("mailer", **REJECT)
    mailer.add_sidecar()
    await lab.world.ready()
    await lab.start("w", "family", {"children": 1, "app": "mailer"})  # Two children share an ID.
    await lab.reaches("w", Status.FAILED, within=10)
    assert "already exists" in lab.store.last("w").output
    with pytest.raises(AlreadyExists):
        await sidecar.call("start", request("w/fixed", "chain", {"steps": 1}), app="mailer")
    assert len(mailer.store.runs["w/fixed"]) == 1


@simulated()
async def test_a_detached_workflow_does_not_repeat_one(lab):
    await lab.deploy(policy={"workflow_policies": (WorkflowPolicy("fan", id_reuse="reject"),)})
    await lab.start("w/detached", "fan", {"steps": 1})
    await lab.output("w/detached", within=1)
    await lab.start("w", "family", {"children": 1})
    await lab.output("w", within=2)
    await asyncio.sleep(2)
    assert (len(lab.store.runs["w/detached"]), lab.store.unsettled()) == (1, [])


@simulated(schedulers=1)
async def test_many_events_at_once_start_it_once_and_all_arrive(lab):
    sidecars = await lab.deploy(3)
    start = request("cart", "collector", [])
    calls = (s.call("raise_event_or_start", start, "item", str(i)) for i, s in enumerate(sidecars))
    assert sorted(await asyncio.gather(*calls)) == [False, False, True]
    await lab.call("raise_event", "cart", "item", '"last"')
    assert sorted(await lab.output("cart", within=2)) == [0, 1, 2]


@simulated()
async def test_the_start_and_its_event_are_one_commit(lab):
    [sidecar] = await lab.deploy()
    sidecar.worker.kill()
    await asyncio.sleep(1)
    assert await sidecar.call("raise_event_or_start", request("w", "approval", 0), "approve", "7")
    assert lab.store.commits == 1
    sidecar.start()
    sidecar.start_worker()
    assert await lab.output("w", within=5) == 7


@simulated()
async def test_an_event_for_a_finished_workflow_starts_another_unless_reuse_is_rejected(lab):
    [sidecar] = await lab.deploy()
    start = request("w", "approval", 0)
    for payload in (1, 2):
        assert await sidecar.call("raise_event_or_start", start, "approve", str(payload))
        assert await lab.output("w", within=1) == payload
    start.enforceUniqueInstanceId = True
    with pytest.raises(AlreadyExists):
        await sidecar.call("raise_event_or_start", start, "approve", "3")


@simulated(schedulers=1)
async def test_an_owner_of_the_first_release_refuses_the_pair_and_does_not_drop_it(lab):
    owner, other = await lab.deploy(2)
    del owner.engine._peers._handlers.unary[forwarding.FORWARD_2]
    start = request(lab.id_on(owner), "approval", 0)
    with pytest.raises(Unsupported, match="Upgrade every sidecar"):
        await other.call("raise_event_or_start", start, "approve", "1")
    assert lab.store.commits == 0
