"""An operator retries a stalled workflow, or gives an activity its outcome by hand."""

import asyncio

import pytest

from perdure.wire import state_pb2 as st
from perdure_sidecar.cluster import forwarding
from perdure_sidecar.core.errors import InvalidRequest, NoSuchInstance, Unsupported
from perdure_sidecar.core.messages import text
from perdure_sidecar.core.policy import ActivityPolicy
from perdure_sidecar.core.records import Status
from perdure_sidecar.runtime.settings import Limit
from tests.recovery.lab import both_paths, simulated
from tests.simulation.loop import until

HANGS = {"name": "echo", "seconds": 10_000}
BY_HAND = st.Resolve(task_id=1, output=text('"by hand"'))
TWO_DELIVERIES = {"activity_policies": (ActivityPolicy("*", max_deliveries=2),)}


@pytest.mark.parametrize(
    ("resolve", "output"),
    [(BY_HAND, "by hand"), (st.Resolve(task_id=1, error="no"), "ResolvedByHand")],
)
@both_paths
@simulated(schedulers=1)
async def test_an_outcome_by_hand_is_recorded_as_such(lab, fast_path, resolve, output):
    owner, other = await lab.deploy(2, fast_path=fast_path)
    await lab.begin(instance_id := lab.id_on(owner), "attempt", HANGS)
    await other.call("resolve", instance_id, resolve)

    assert await lab.output(instance_id, within=1) == output
    history = lab.store.last(instance_id).history
    assert sum(e.taskCompleted.resolvedByHand + e.taskFailed.resolvedByHand for e in history) == 1


@simulated()
async def test_what_cannot_be_repaired_is_refused_with_the_remedy(lab):
    await lab.deploy()
    await lab.begin("w", "fan", {"steps": 2, "seconds": 100})

    with pytest.raises(InvalidRequest, match="not stalled"):
        await lab.call("retry", "w")
    with pytest.raises(InvalidRequest, match=r"task 1 \('echo'\), task 2"):
        await lab.call("resolve", "w", st.Resolve(task_id=7, error="no"))
    for call in (("retry", "absent"), ("resolve", "absent", BY_HAND)):
        with pytest.raises(NoSuchInstance):
            await lab.call(*call)
    assert "absent" not in lab.store.rows


@pytest.mark.parametrize("app", [None, "mailer"])
@pytest.mark.parametrize("repair", ["retry", "resolve"])
@simulated(schedulers=1)
async def test_an_activity_that_was_held_for_its_crashes_is_repaired(lab, repair, app):
    [host] = await lab.deploy(policy=TWO_DELIVERIES)
    if app:
        host = lab.world.app(app, **TWO_DELIVERIES).add_sidecar()
        await lab.world.ready()
    host.worker.dies_on = lambda item: item.kind == "activity"
    await lab.start("w", "attempt", {"name": "echo", "seconds": 0, "app": app})
    await lab.stall("w", within=20)
    host.worker.redeploy()
    await until(lambda: host.worker.connected, within=2)

    await lab.call(repair, "w", *([BY_HAND] if repair == "resolve" else []))
    assert await lab.output("w", within=2) == ("done" if repair == "retry" else "by hand")
    await asyncio.sleep(5)
    assert lab.body_starts("w") == [3 if repair == "retry" else 2]
    assert not host.app.store.rows["w"].needs_worker


@simulated()
async def test_a_retry_finds_code_that_was_registered_without_a_restart(lab):
    [sidecar] = await lab.deploy()
    await lab.begin("w", "approval", 0)
    sidecar.worker.lacks.add("approval")
    await lab.approve("w")
    await lab.stall("w")
    sidecar.worker.lacks.clear()

    await lab.call("retry", "w")
    assert await lab.output("w", within=1) == "yes"


@both_paths
@simulated(schedulers=1)
async def test_a_full_limit_names_what_holds_it_and_an_operator_can_free_that(lab, fast_path):
    first, second = await lab.deploy(2, global_activity_limit=Limit(2), fast_path=fast_path)
    hung = [await lab.begin(lab.id_on(first, prefix), "attempt", HANGS) for prefix in "ab"]
    await lab.bodies_running(2, within=10)
    for instance_id in hung:
        await lab.call("purge", instance_id, False, True)
    await lab.begin(waiting := lab.id_on(second), "chain", {"steps": 1})
    await asyncio.sleep(30)

    [wait] = (await lab.call("explain", waiting)).waits
    assert wait.kind == "limit"
    assert all(f"task 1 of {instance_id!r}" in wait.detail for instance_id in hung)
    assert f"perdure workflow resolve {hung[0]} --task 1" in wait.remedy
    await second.call("resolve", hung[0], st.Resolve(task_id=1, error="gone"))
    assert await lab.output(waiting, within=10) == ["0"]
    assert lab.status(hung[0]) == Status.PURGED


@simulated(schedulers=1)
async def test_an_owner_of_the_first_release_refuses_a_repair_and_does_not_drop_it(lab):
    owner, other = await lab.deploy(2)
    await lab.begin(instance_id := lab.id_on(owner), "attempt", HANGS)
    del owner.engine._peers._handlers.unary[forwarding.FORWARD_2]

    with pytest.raises(Unsupported, match="Upgrade every sidecar"):
        await other.call("resolve", instance_id, BY_HAND)
