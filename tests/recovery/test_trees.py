"""Terminates, purges and waits treat every generation as one workflow, and always finish."""

import asyncio
from datetime import timedelta

import pytest

from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core import children
from perdure_sidecar.core.errors import AlreadyExists, NoSuchInstance, NotFinished
from perdure_sidecar.core.records import Status
from perdure_sidecar.runtime.settings import Periods
from tests.recovery.lab import both_paths, simulated
from tests.recovery.meddling import after_commit
from tests.simulation.clients import request
from tests.simulation.loop import until
from tests.support.scale import sized
from tests.support.unreadable_rows import make_unreadable


def spawner(ctx, plan):
    """Each generation leaves a child behind. The last one waits for an event."""
    left, child_input = plan["rounds"], plan.get("input", 0)
    if not left:
        return (yield ctx.wait_for_external_event("approve"))
    child_id = f"{ctx.instance_id}/{plan.get('prefix', '')}{left}"
    name = plan.get("child", "approval")
    ctx.call_sub_orchestrator(name, input=child_input, instance_id=child_id, app_id=plan.get("app"))
    yield ctx.create_timer(timedelta(milliseconds=10))
    return ctx.continue_as_new(plan | {"rounds": left - 1}, save_events=True)


def restless(ctx, _):
    yield ctx.create_timer(timedelta(milliseconds=20))
    ctx.continue_as_new(0)


def deserter(ctx, _):
    ctx.call_sub_orchestrator("approval", input=0, instance_id=f"{ctx.instance_id}/left")
    yield ctx.create_timer(timedelta(milliseconds=10))


FINISHING = {"child": "chain", "input": {"steps": 0}}


async def deploy(lab, fast_path, **settings):
    [sidecar] = await lab.deploy(fast_path=fast_path, **settings)
    if lab.world.schedulers:
        lab.world.app("mailer").add_sidecar(fast_path=fast_path, **settings)
        await lab.world.ready()
    for each in lab.world.sidecars:
        each.worker.code = {code.__name__: code for code in (spawner, restless, deserter)}
    return sidecar


def statuses(lab):
    rows = (row for app in lab.world.apps.values() for row in app.store.rows.values())
    return {row.instance_id: row.status for row in rows if row.status != Status.PURGED}


async def all_become(lab, status, within=5):
    expected = {status} - {Status.PURGED}
    await until(lambda: set(statuses(lab).values()) == expected, within, lambda: statuses(lab))


async def spawn(lab, rounds, instance_id="w", **plan):
    await lab.start(instance_id, "spawner", {"rounds": rounds} | plan)
    await until(lambda: len(lab.store.runs[instance_id][-1]) > rounds, rounds + 5)
    await asyncio.sleep(1)


@both_paths
@simulated(schedulers=1)
async def test_terminate_and_purge_reach_every_generation_at_every_depth(lab, fast_path):
    await deploy(lab, fast_path)
    await spawn(lab, 2, app="mailer", child="spawner", input={"rounds": 2, "app": "orders"})
    assert list(statuses(lab).values()) == [Status.RUNNING] * 7

    await lab.call("terminate", "w", None, True)
    await all_become(lab, Status.TERMINATED)
    assert await lab.call("purge", "w", True, False) == 7
    assert statuses(lab) == {}
    await until(lambda: not any(app.store.unsettled() for app in lab.world.apps.values()), 2)


@both_paths
@pytest.mark.parametrize("app", sized(usual=["mailer"], full=["orders", "mailer"]))
@simulated(schedulers=1)
async def test_an_earlier_generations_child_holds_up_a_purge_and_the_ids_reuse(lab, fast_path, app):
    await deploy(lab, fast_path)
    await spawn(lab, 2, app=app)
    await lab.call("terminate", "w", None, False)

    with pytest.raises(NotFinished, match="'w/"):
        await lab.call("purge", "w", True, False)
    with pytest.raises(AlreadyExists, match="its descendant 'w/"):
        await lab.start("w", "approval", 0)
    assert await lab.call("purge", "w", True, True) == 3
    assert statuses(lab) == {}


@both_paths
@simulated(schedulers=1)
async def test_the_children_of_a_namesake_are_spared(lab, fast_path):
    """One had the id before, and one has it in another app."""
    await deploy(lab, fast_path)
    await spawn(lab, 1, prefix="earlier")
    await lab.call("purge", "w", False, True)
    there = request("w", "spawner", {"rounds": 1, "prefix": "foreign", "app": "orders"})
    await lab.world.apps["mailer"].sidecars[0].call("start", there)
    await spawn(lab, 1)

    await lab.call("terminate", "w", None, True)
    await lab.reaches("w/1", Status.TERMINATED, 2)
    assert await lab.call("purge", "w", True, True) == 2
    await asyncio.sleep(2)
    assert statuses(lab) == dict.fromkeys(("w", "w/earlier1", "w/foreign1"), Status.RUNNING)


@both_paths
@simulated()
async def test_a_terminate_passes_through_a_child_that_has_finished(lab, fast_path):
    await deploy(lab, fast_path)
    await spawn(lab, 1, child="deserter")
    assert lab.status("w/1") == Status.COMPLETED
    await lab.call("terminate", "w", None, True)
    await lab.reaches("w/1/left", Status.TERMINATED, 2)


@pytest.mark.parametrize("damage", ["header", "newer format"])
@simulated()
async def test_a_child_with_an_unreadable_header_is_reached_and_holds_up_no_other(lab, damage):
    sidecar = await deploy(lab, True)
    await spawn(lab, 2)
    repair = make_unreadable(lab.store, "w/2", damage)
    sidecar.process.soon(sidecar.engine.distrust_cache)
    await lab.call("terminate", "w", None, True)
    await lab.reaches("w/1", Status.TERMINATED, 1)
    await asyncio.sleep(2)
    repair()
    await lab.reaches("w/2", Status.TERMINATED, 3)


@both_paths
@pytest.mark.parametrize("action", ["terminate", "purge"])
@simulated()
async def test_children_that_keep_continuing_as_new_do_not_slip_between_pages(
    lab, fast_path, action, monkeypatch
):
    monkeypatch.setattr(children, "PAGE", 2)
    await deploy(lab, fast_path)
    await spawn(lab, 7, child="restless")
    if action == "terminate":
        await lab.call("terminate", "w", None, True)
        await all_become(lab, Status.TERMINATED)
    else:
        await cancelled_once_accepted(lab, lab.call("purge", "w", True, True))
        await all_become(lab, Status.PURGED)


@both_paths
@simulated()
async def test_a_child_for_each_generation_does_not_make_the_parent_grow(lab, fast_path):
    async def size(instance_id):
        summary, entries = await lab.snapshot(instance_id)
        return len(summary.header) + sum(len(raw) for e in entries.values() for raw in e.values())

    await deploy(lab, fast_path)
    await spawn(lab, 2, "a", **FINISHING)
    await spawn(lab, 12, "b", **FINISHING)
    assert await size("b") <= await size("a") + 4

    await lab.call("terminate", "b", None, True)
    assert await lab.call("purge", "b", True, False) == 13
    assert sorted(statuses(lab)) == ["a", "a/1", "a/2"]


@both_paths
@simulated()
async def test_a_purge_by_filter_takes_workflows_that_keep_continuing_as_new(lab, fast_path):
    sidecar = await deploy(lab, fast_path)
    for number in range(8):
        await lab.begin(f"w{number}", "restless", 0)
    running = pb.PurgeInstanceFilter(runtimeStatus=[pb.ORCHESTRATION_STATUS_RUNNING])
    assert await sidecar.call("purge_matching", running, True, True) == 8
    assert statuses(lab) == {}


async def cancelled_once_accepted(lab, call, then=int):
    def is_of_the_root(write):
        return write.instance_id == "w" and write.summary.status == Status.PURGED

    accepted, calling = after_commit(lab.store, is_of_the_root, then), asyncio.create_task(call)
    await accepted.wait()
    calling.cancel()
    await asyncio.gather(calling, return_exceptions=True)


@both_paths
@pytest.mark.parametrize("crash", [False, True], ids=["cancelled", "crashed"])
@pytest.mark.parametrize("force", sized(usual=[True], full=[False, True]))
@simulated(schedulers=1)
async def test_an_accepted_purge_outlives_its_caller_and_its_sidecar(lab, fast_path, crash, force):
    sidecar = await deploy(lab, fast_path)
    await spawn(lab, 2, child="tree", input={"children": 2, "app": "mailer"})
    if not force:
        await lab.call("terminate", "w", None, True)
        await all_become(lab, Status.TERMINATED)

    await cancelled_once_accepted(
        lab, lab.call("purge", "w", True, force), sidecar.kill if crash else int
    )
    assert len(statuses(lab)) == 6
    if crash:
        sidecar.start()
    await all_become(lab, Status.PURGED, within=15)


@both_paths
@simulated(schedulers=1)
async def test_a_forced_purge_reaches_an_app_that_was_away(lab, fast_path):
    await deploy(lab, fast_path)
    await spawn(lab, 2, app="mailer")
    [mailer] = lab.world.apps["mailer"].sidecars
    await mailer.stop()
    assert await lab.call("purge", "w", True, True) == 1
    mailer.start()
    await all_become(lab, Status.PURGED, within=15)


@both_paths
@simulated(schedulers=1)
async def test_an_earlier_generations_child_that_is_yet_to_start_takes_no_turn(lab, fast_path):
    await deploy(lab, fast_path)
    [mailer] = lab.world.apps["mailer"].sidecars
    await mailer.stop()
    await spawn(lab, 2, app="mailer")
    await lab.call("terminate", "w", None, True)
    mailer.start()
    await until(lambda: len(statuses(lab)) == 3, 15)
    await all_become(lab, Status.TERMINATED)
    assert mailer.worker.received == []


@both_paths
@pytest.mark.parametrize(
    ("call", "error_type", "why"),
    [
        (("terminate", '"fraud"', False), "WorkflowTerminated", 'was terminated: "fraud"'),
        (("terminate", None, False), "WorkflowTerminated", "was terminated."),
        (("purge", True, True), "WorkflowPurged", "was purged before it finished."),
    ],
)
@simulated()
async def test_a_parent_is_told_which_child_has_gone_and_why(lab, fast_path, call, error_type, why):
    await deploy(lab, fast_path)
    await lab.begin("w", "tree", {"children": 1})
    await lab.reaches("w:0001", Status.RUNNING, 2)
    await lab.call(call[0], "w:0001", *call[1:])

    await lab.reaches("w", Status.FAILED, 2)
    history = lab.store.last("w").history
    [event] = (e for e in history if e.HasField("childWorkflowInstanceFailed"))
    details = event.childWorkflowInstanceFailed.failureDetails
    assert (details.errorType, details.errorMessage) == (
        error_type,
        f"Child workflow 'w:0001' {why}",
    )


@both_paths
@pytest.mark.parametrize("after", sized(usual=[6], full=[0.1, 5, 7, 100]))
@pytest.mark.parametrize("reused", [False, True], ids=["purged", "replaced"])
@simulated(schedulers=1)
async def test_a_wait_ends_when_its_workflow_has_gone(lab, fast_path, reused, after):
    sidecar = await deploy(lab, fast_path)
    await lab.begin("w", "approval", 0)
    waits = [
        asyncio.create_task(each.call("wait_for_completion", "w", True, app="orders"))
        for each in lab.world.sidecars
    ]
    await asyncio.sleep(after)
    await sidecar.call("purge", "w", True, True)
    if reused:
        await lab.start("w", "chain", {"steps": 0})

    async with asyncio.timeout(1):
        assert await asyncio.gather(*waits) == [None, None]
    if not reused:
        with pytest.raises(NoSuchInstance):
            await sidecar.call("purge", "w", True, True)


@both_paths
@simulated(schedulers=1)
async def test_a_wait_outlasts_an_unknown_id_many_generations_and_a_move(lab, fast_path):
    sidecar = await deploy(lab, fast_path, periods=Periods(wait_recheck=0.2))
    [mailer] = lab.world.apps["mailer"].sidecars
    waiting = asyncio.create_task(mailer.call("wait_for_completion", "w", True, app="orders"))
    await asyncio.sleep(2)
    await lab.begin("w", "collector", [])
    for number in range(4):
        await lab.call("raise_event", "w", "item", str(number))
        await asyncio.sleep(2)
        if number == 1:
            await sidecar.stop()
            sidecar.start()
            await lab.balanced()
    await lab.call("raise_event", "w", "item", '"last"')
    assert (await waiting).output.value == "[0, 1, 2, 3]"
