"""What happened first wins, whatever holds up the turn that tells the workflow."""

import asyncio
from dataclasses import replace
from datetime import timedelta

import pytest

from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core import order
from perdure_sidecar.core.errors import InvalidRequest
from perdure_sidecar.core.policy import ActivityPolicy
from perdure_sidecar.core.records import Status
from perdure_sidecar.runtime.settings import Periods
from tests.recovery.lab import both_paths, now, simulated
from tests.recovery.meddling import HeldTurns
from tests.simulation.loop import until
from tests.simulation.workflows import FAILS, step


async def deploy(lab, *workflows, **settings):
    lab.world.audit.order.enabled = True
    sidecars = await lab.deploy(**settings)
    for sidecar in sidecars:
        sidecar.worker.code = {workflow.__name__: workflow for workflow in workflows}
    return sidecars


async def raise_event(lab, name, payload="1", instance_id="w"):
    await lab.call("raise_event", instance_id, name, payload)


@both_paths
@pytest.mark.parametrize("runner", ["activity", "child"])
@pytest.mark.parametrize(("seconds", "wins"), [(1, True), (4, False)])
@simulated()
async def test_a_slow_turn_does_not_change_who_beat_a_timer(lab, fast_path, runner, seconds, wins):
    [sidecar] = await deploy(lab, fast_path=fast_path)
    await lab.begin("w", "race", {runner: seconds, "timer": 3, "events": ["poke"]})
    await asyncio.sleep(0.3)
    sidecar.worker.turn_seconds = 5
    await raise_event(lab, "poke")
    await asyncio.sleep(0.3)
    sidecar.worker.turn_seconds = 0
    expected = [runner, "timer"] if wins else ["timer", runner]
    assert await lab.output("w", within=10) == ["poke", *expected]


@simulated()
async def test_an_outcome_that_waited_too_long_to_be_folded_keeps_its_place(lab):
    [sidecar] = await deploy(lab, periods=Periods(fold_wait_timeout=4))
    await lab.begin("w", "race", {"activity": 1, "timer": 3, "events": ["poke", "later"]})
    held = HeldTurns(sidecar)
    await raise_event(lab, "poke")
    await asyncio.sleep(2)
    await raise_event(lab, "later")
    await until(lambda: lab.folds("fold_nacked"), 5)
    await held.release()
    assert await lab.output("w", within=5) == ["poke", "activity", "later", "timer"]


@both_paths
@pytest.mark.parametrize(("label", "outage"), [("ok", 4), ("ok", 13), (FAILS, 7)])
@simulated()
async def test_an_outcome_accepted_while_the_store_is_down_beats_a_later_timer(
    lab, fast_path, label, outage
):
    [sidecar] = await deploy(lab, fast_path=fast_path)
    plan = {"activity": 2, "label": label, "timer": 3}
    ids = [await lab.begin(f"w{n}", "race", plan) for n in range(5)]
    await lab.bodies_running(5)
    sidecar.link.down = True
    sidecar.engine._cache.forget_all()
    await asyncio.sleep(outage)
    sidecar.link.down = False
    assert await lab.outputs(ids, within=90) == [["activity", "timer"]] * 5


@both_paths
@pytest.mark.parametrize(("seconds", "output"), [(2, "result"), (4, "timed out")])
@simulated()
async def test_an_activitys_timeout_means_the_same_while_the_store_is_down(
    lab, fast_path, seconds, output
):
    [sidecar] = await deploy(lab, fast_path=fast_path)
    policies = (ActivityPolicy("timed", timeout=3),)
    sidecar.reconfigure(policy=replace(lab.app.policy, activity_policies=policies))
    ids = [await lab.begin(f"w{n}", "hurried", {"seconds": seconds}) for n in range(5)]
    await asyncio.sleep(1.5)
    sidecar.link.down = True
    await asyncio.sleep(7)
    sidecar.link.down = False
    assert await lab.outputs(ids, within=90) == [output] * 5


async def no_worker(lab, sidecar):
    sidecar.worker.kill()
    yield
    sidecar.start_worker()


async def suspension(lab, sidecar):
    await lab.call("suspend", "w", None)
    yield
    await lab.call("resume", "w", None)


async def stall(lab, sidecar):
    sidecar.worker.redeploy(lacks={"approval"})
    yield
    assert lab.status("w") == Status.STALLED
    sidecar.worker.redeploy()


async def no_scheduler(lab, sidecar):
    [scheduler] = lab.world.schedulers
    scheduler.kill()
    sidecar.worker.kill()
    yield
    scheduler.start()
    sidecar.start_worker()


async def restart(lab, sidecar):
    sidecar.worker.kill()
    yield
    sidecar.kill()
    await asyncio.sleep(10)
    sidecar.start()
    sidecar.start_worker()


@both_paths
@pytest.mark.parametrize("delay", [no_worker, suspension, stall, no_scheduler, restart])
@pytest.mark.parametrize(("raised_after", "output"), [(1, "yes"), (2.5, "timed out")])
@simulated(schedulers=1)
async def test_a_deadline_means_the_same_however_late_its_turn(
    lab, fast_path, delay, raised_after, output
):
    [sidecar] = await deploy(lab, fast_path=fast_path)
    await lab.begin("w", "approval", 2)
    async for _ in delay(lab, sidecar):
        await asyncio.sleep(raised_after)
        await lab.approve("w")
        await asyncio.sleep(5)
    assert await lab.output("w", within=60) == output


@both_paths
@simulated(schedulers=1)
async def test_an_outcome_loses_to_a_timer_whose_reminder_has_not_fired(lab, fast_path):
    await deploy(lab, fast_path=fast_path)
    await lab.begin("w", "race", {"activity": 3, "timer": 2})
    await lab.bodies_running(1)
    [scheduler] = lab.world.schedulers
    scheduler.kill()
    await asyncio.sleep(4)
    scheduler.start()
    assert await lab.output("w", within=60) == ["timer", "activity"]


@both_paths
@simulated()
async def test_a_timer_that_a_late_turn_creates_gets_its_whole_time(lab, fast_path):
    [sidecar] = await deploy(lab, fast_path=fast_path)
    sidecar.worker.kill()
    await asyncio.sleep(1)
    await lab.start("w", "race", {"activity": 1, "timer": 3})
    await asyncio.sleep(20)
    sidecar.start_worker()
    assert await lab.output("w", within=10) == ["activity", "timer"]


@both_paths
@simulated(schedulers=1)
async def test_the_order_survives_a_move_to_an_owner_whose_clock_is_behind(lab, fast_path):
    old, new = await deploy(lab, sidecars=2, fast_path=fast_path)
    old.set_skew(60)
    plan = {"activity": 15, "events": ["a", "b", "c"]}
    instance_id = await lab.begin(lab.id_on(old), "race", plan)
    await lab.call("suspend", instance_id, None)
    await raise_event(lab, "a", instance_id=instance_id)
    old.kill()
    await until(lambda: lab.app.owner_of(instance_id) is new, 20)
    await raise_event(lab, "b", instance_id=instance_id)
    await asyncio.sleep(25)
    await raise_event(lab, "c", instance_id=instance_id)
    await lab.call("resume", instance_id, None)
    assert await lab.output(instance_id, within=90) == ["a", "b", "activity", "c"]
    history = lab.store.last(instance_id).history
    clock = [e.timestamp.ToMicroseconds() for e in history if e.HasField("workflowStarted")]
    assert clock == sorted(clock)


def tally(ctx, seen):
    """Continues as new after every ten events."""
    for _ in range(10):
        number, _ = yield ctx.wait_for_external_event("item")
        seen.append(number)
    return seen if len(seen) == 100 else ctx.continue_as_new(seen, save_events=True)


@both_paths
@simulated()
async def test_a_backlog_larger_than_a_history_drains_in_order(lab, fast_path):
    await deploy(lab, tally, fast_path=fast_path)
    await lab.begin("w", "tally", [])
    await lab.call("suspend", "w", None)
    for number in range(100):
        await raise_event(lab, "item", f'[{number}, "{"x" * 50_000}"]')
    await lab.call("resume", "w", None)
    assert await lab.output("w", within=5) == list(range(100))


@both_paths
@simulated()
async def test_what_a_turn_has_no_room_for_follows_at_once(lab, fast_path, monkeypatch):
    monkeypatch.setattr(order, "MAX_EVENTS_PER_TURN", 2)
    await deploy(lab, fast_path=fast_path)
    await lab.begin("w", "race", {"events": list("abcde")})
    await lab.call("suspend", "w", None)
    for name in "edcba":
        await raise_event(lab, name)
    await lab.call("resume", "w", None)
    assert await lab.output("w", within=1) == list("edcba")
    assert lab.kinds("w").count("workflowStarted") == 4


def wait_then_step(ctx, _):
    """Ends with its wait open, unless the step's label has been changed."""
    approved = ctx.wait_for_external_event("approve", timeout=timedelta(seconds=6))
    yield step(ctx, "first", 2)
    if (yield step(ctx, "bad")) == "bad":
        raise ValueError("bad")
    try:
        return (yield approved)
    except TimeoutError:
        return "timed out"


async def rerun(lab, source, event_id, new_id="copy"):
    request = pb.RerunWorkflowFromEventRequest(
        sourceInstanceID=source, eventID=event_id, newInstanceID=new_id, overwriteInput=True
    )
    request.input.value = '["good", 0, ""]'
    await lab.app.sidecars[0].call("rerun", request)


@both_paths
@simulated()
async def test_a_rerun_gives_an_open_wait_the_time_that_it_had_left(lab, fast_path):
    await deploy(lab, wait_then_step, fast_path=fast_path)
    await lab.begin("w", "wait_then_step", None)
    await lab.reaches("w", Status.FAILED, within=3)
    await asyncio.sleep(7)
    began = now()
    await rerun(lab, "w", 3, "answered")
    await rerun(lab, "w", 3, "ignored")
    await asyncio.sleep(3)
    await lab.approve("answered")
    assert await lab.outputs(["answered", "ignored"], within=5) == ["yes", "timed out"]
    assert 3.7 < now() - began < 4.2


def nest(ctx, apps):
    if not apps:
        return (yield step(ctx, "leaf"))
    child_id = f"{ctx.instance_id}+"
    return (
        yield ctx.call_sub_orchestrator(
            "nest", input=apps[1:], instance_id=child_id, app_id=apps[0]
        )
    )


@both_paths
@simulated(schedulers=1)
async def test_the_refusal_to_rerun_a_descendant_names_the_root(lab, fast_path):
    await deploy(lab, nest, fast_path=fast_path)
    mailer = lab.world.app("mailer").add_sidecar(fast_path=fast_path)
    mailer.worker.code = {"nest": nest}
    await lab.world.ready()
    await lab.begin("w", "nest", ["orders", "mailer", "orders"])
    await lab.output("w", within=20)
    with pytest.raises(InvalidRequest, match=r"rerun the root of its tree, 'w'\.$"):
        await rerun(lab, "w+++", 1)
    with pytest.raises(InvalidRequest, match=r"root of its tree, 'w' in app 'orders'\.$"):
        await mailer.call("rerun", pb.RerunWorkflowFromEventRequest(sourceInstanceID="w++"))
    await mailer.stop()
    with pytest.raises(InvalidRequest, match=r"'w\+\+' in app 'mailer' or a workflow above it"):
        await rerun(lab, "w+++", 1)
