"""Each kind of wait is caused, and then named by `explain`."""

import asyncio
from dataclasses import replace

import pytest

from perdure.instants import SECOND, to_timestamp
from perdure_sidecar.core import sdks
from perdure_sidecar.core.errors import NotFound, Unavailable
from perdure_sidecar.core.explain import explain
from perdure_sidecar.core.records import Section, Status
from perdure_sidecar.core.waiting import Surroundings
from perdure_sidecar.runtime.settings import Limit
from perdure_sidecar.stores.protocol import StoreFull, StoreUnavailable
from tests.core import driver as do
from tests.core.driver import Core
from tests.recovery.lab import both_paths, simulated
from tests.recovery.meddling import HeldTurns
from tests.simulation.blobs import offload
from tests.simulation.clients import request


async def waits(lab, instance_id="w"):
    await asyncio.sleep(1)
    return list((await lab.call("explain", instance_id)).waits)


async def named(lab, instance_id="w"):
    return [(wait.kind, wait.name) for wait in await waits(lab, instance_id)]


@both_paths
@simulated(schedulers=1)
async def test_an_activity_a_timer_and_an_event_through_any_replica(lab, fast_path):
    sidecars = await lab.deploy(2, fast_path=fast_path)
    began = lab.clock.now()
    await lab.begin("activity", "chain", {"steps": 1, "seconds": 60})
    await lab.begin("timer", "sleeper", 60)
    await lab.begin("event", "approval", 60)
    await asyncio.sleep(5)
    for sidecar in sidecars:
        for kind, name in (("activity", "echo"), ("timer", ""), ("event", "approve")):
            explanation = await sidecar.call("explain", kind)
            [wait] = explanation.waits
            assert (wait.kind, wait.name) == (kind, name)
            assert kind in explanation.headline
            assert began <= wait.since < began + 2 * SECOND
            assert round((wait.until - wait.since) / SECOND) == 60 or kind == "activity"


@simulated()
async def test_children_up_to_a_hundred(lab):
    await lab.deploy()
    await lab.begin("w", "tree", {"children": 103})
    explanation = await lab.call("explain", "w")
    assert {(wait.kind, wait.name) for wait in explanation.waits} == {("child", "approval")}
    assert (len(explanation.waits), explanation.more_waits) == (100, 3)
    assert await named(lab, explanation.waits[0].instance_id) == [("event", "approve")]


@pytest.mark.parametrize(
    ("setting", "limit"),
    [
        ("maxConcurrentActivityInvocations", {"activity_limit": Limit(1)}),
        ("globalMaxConcurrentActivityInvocations", {"global_activity_limit": Limit(1)}),
        ("activityConcurrencyLimits", {"global_activity_limit": Limit(None, {"mail": 1})}),
    ],
)
@simulated()
async def test_a_limit_on_activities(lab, setting, limit):
    await lab.deploy(**limit)
    await lab.begin("w", "fan", {"steps": 2, "seconds": 60, "name": "mail"})
    held, running = await waits(lab)
    assert (held.kind, running.kind) == ("limit", "activity")
    assert f" {setting} " in held.detail


@simulated()
async def test_a_turn_and_a_limit_on_turns(lab):
    [sidecar] = await lab.deploy(workflow_limit=Limit(1))
    HeldTurns(sidecar)
    for instance_id in ("first", "second"):
        await lab.start(instance_id, "chain", {"steps": 0})
    assert await named(lab, "first") == [("turn", "chain")]
    assert await named(lab, "second") == [("limit", "chain")]


@pytest.mark.parametrize("lost", ["scheduler", "etcd"])
@pytest.mark.parametrize(
    "settings",
    [
        {"fast_path": False},
        {"global_workflow_limit": Limit(30), "global_activity_limit": Limit(None, {"echo": 30})},
    ],
    ids=["reminders", "permits"],
)
@simulated(schedulers=1)
async def test_an_outage_of_the_scheduler(lab, settings, lost):
    await lab.deploy(**settings)
    await lab.begin("due", "sleeper", 10)
    await lab.begin("later", "sleeper", 500)
    await lab.begin("running", "chain", {"steps": 1, "seconds": 500})
    await asyncio.sleep(1)
    [scheduler] = lab.world.schedulers
    if lost == "etcd":
        scheduler.link.down = True
    else:
        scheduler.kill()
    await asyncio.sleep(10)
    await lab.start("w", "chain", {"steps": 1})

    [wait] = await waits(lab)
    assert (wait.kind, wait.name) == ("scheduler", "chain")
    assert scheduler.address in wait.detail
    assert lost != "etcd" or "simulated: the" in wait.detail  # It is etcd's error.
    assert "scheduler" in (await lab.call("explain", "due")).headline
    assert await named(lab, "later") == [("timer", "")]
    assert await named(lab, "running") == [("activity", "echo")]


@simulated(schedulers=1)
async def test_in_an_outage_only_a_limit_that_needs_the_scheduler_is_put_down_to_it(lab):
    await lab.deploy(activity_limit=Limit(1), global_activity_limit=Limit(None, {"mail": 30}))
    lab.world.schedulers[0].kill()
    await asyncio.sleep(10)
    await lab.begin("mail", "fan", {"steps": 1, "seconds": 60, "name": "mail"})
    await lab.begin("echo", "fan", {"steps": 2, "seconds": 60, "name": "echo"})
    assert await named(lab, "mail") == [("scheduler", "mail")]
    assert await named(lab, "echo") == [("limit", "echo"), ("activity", "echo")]


@both_paths
@pytest.mark.parametrize("failure", [StoreFull, StoreUnavailable])
@simulated()
async def test_an_outage_of_the_store(lab, fast_path, failure):
    [sidecar] = await lab.deploy(fast_path=fast_path)
    await lab.begin("due", "sleeper", 5)
    await lab.begin("answered", "chain", {"steps": 1, "seconds": 5})
    await lab.begin("running", "chain", {"steps": 1, "seconds": 500})
    sidecar.link.outage, sidecar.link.refuses = failure, lambda method, *_: method == "commit"
    await asyncio.sleep(40)
    for instance_id in ("due", "answered"):
        assert "state store" in (await lab.call("explain", instance_id)).headline
    assert await named(lab, "running") == [("activity", "echo")]

    sidecar.link.down = True
    with pytest.raises(Unavailable, match="The state store is unavailable"):
        await lab.call("explain", "due")

    sidecar.link.down, sidecar.link.refuses = False, lambda *_: False
    await lab.outputs(["due", "answered"], within=60)
    HeldTurns(sidecar)
    await lab.start("w", "chain", {"steps": 0})
    assert await named(lab) == [("turn", "chain")]


@simulated()
async def test_no_worker(lab):
    [sidecar] = await lab.deploy()
    await lab.begin("running", "chain", {"steps": 1, "seconds": 60})
    sidecar.worker.kill()
    await lab.start("pending", "chain", {"steps": 1})
    assert await named(lab, "running") == [("worker", "echo")]
    assert await named(lab, "pending") == [("worker", "chain")]


@pytest.mark.parametrize("workflow", ["chain", "tree"])
@simulated(schedulers=1)
async def test_an_absent_app(lab, workflow):
    await lab.deploy()
    await lab.begin("w", workflow, {"steps": 1, "children": 2, "app": "mailer"})
    assert await named(lab) == [("absent_app", "mailer")]


@simulated()
async def test_a_blob(lab):
    await lab.deploy(offload=offload())
    await lab.begin("w", "approval", 0)
    lab.store.target.hidden.update(lab.store.target.blobs)
    await lab.approve("w")
    wait = (await waits(lab))[0]
    assert (wait.kind, "NoSuchKey" in wait.detail) == ("blob", True)


@simulated()
async def test_a_history_that_is_too_large(lab):
    [sidecar] = await lab.deploy()
    sidecar.reconfigure(policy=replace(lab.app.policy, max_body_size=10_000))
    await lab.begin("w", "heavy", "x" * 9000)
    await lab.call("raise_event", "w", "note", f'"{"y" * 1000}"')
    assert (await named(lab))[0] == ("stall", "PAYLOAD_SIZE_EXCEEDED")
    history = (await lab.call("explain", "w")).history
    assert history.ratio == history.stored_bytes / 10_000 > 0.95
    assert [each.label for each in history.contributors[:2]] == ["workflow input", "event 'note'"]
    assert "one large payload" in history.remedy


@pytest.mark.parametrize("reason", ["VERSION_NOT_AVAILABLE", "PATCH_MISMATCH", "REPLAY_DIVERGED"])
@simulated()
async def test_a_stall_over_the_workers_code(lab, reason):
    def meddle(response):
        if lab.status("w") == Status.PENDING:
            response.version.patches.extend(["new"] if reason == "PATCH_MISMATCH" else [])
        elif reason == "VERSION_NOT_AVAILABLE":
            response.actions.add().workflowVersionNotAvailable.SetInParent()
        elif reason == "REPLAY_DIVERGED":
            response.actions.add(id=1).scheduleTask.name = "echo"
        return response

    [sidecar] = await lab.deploy()
    sidecar.worker.meddle = meddle
    await lab.begin("w", "chain", {"steps": 2})
    await lab.reaches("w", Status.STALLED, within=5)
    assert await named(lab) == [("stall", reason)]


@simulated()
async def test_damage(lab):
    await lab.deploy()
    await lab.begin("w", "approval", 0)
    await lab.corrupt("w", put=((Section.HISTORY, 0, b"\x0f"),))
    assert await named(lab) == [("stall", "STATE_UNREADABLE")]


@simulated()
async def test_a_suspension_and_a_scheduled_start(lab):
    [sidecar] = await lab.deploy()
    later = request("later", "chain", {"steps": 0})
    later.scheduledStartTimestamp.CopyFrom(to_timestamp(start_at := lab.clock.now() + 60 * SECOND))
    await sidecar.call("start", later)
    assert [(wait.kind, wait.until) for wait in await waits(lab, "later")] == [("start", start_at)]
    await lab.begin("w", "approval", 0)
    await lab.call("suspend", "w", None)
    assert await named(lab) == [("suspended", ""), ("event", "approve")]


@simulated()
async def test_the_last_error_of_one_that_has_ended(lab):
    await lab.deploy()
    await lab.begin("w", "parent", {"child_id": "child"})
    await lab.reaches("w", Status.FAILED, within=2)
    explanation = await lab.call("explain", "w")
    assert not explanation.waits
    assert "failed is child workflow 'chain'" in explanation.headline
    assert "'steps'" in explanation.last_error.message
    with pytest.raises(NotFound):
        await lab.call("explain", "nobody")


def test_a_retry_and_where_to_rerun_from():
    def explained():
        around = Surroundings(
            True, True, sdks.PYTHON.receive_limit, lambda _: False, None, None, None
        )
        return explain(core["w"], around, core.policy)

    core, attempt, delay = Core(), do.activity(1), do.timer(2, do.EPOCH + 60 * SECOND)
    attempt.scheduleTask.taskExecutionId = delay.createTimer.activityRetry.taskExecutionId = "t"
    core.apply(do.start())
    core.answer(attempt)
    core.apply(do.result((core["w"].execution_id, 1), failed=True))
    core.answer(delay)
    [wait] = explained().waits
    assert (wait.kind, wait.detail) == (
        "timer",
        "It is the delay before attempt 2 of activity 'work'.",
    )
    assert (explained().last_error.source, explained().last_error.type) == (
        "activity 'work'",
        "Broken",
    )
    core.answer(do.finish("FAILED"))
    assert explained().headline == (
        "It failed. The step that failed is activity 'work'. It can be rerun from event 1."
    )


@simulated()
async def test_an_event_that_is_stored_and_unread_is_not_asked_for_again(lab):
    await lab.deploy()
    await lab.begin("w", "approval", 0)
    await lab.call("suspend", "w", None)
    assert await named(lab) == [("suspended", ""), ("event", "approve")]

    await lab.call("raise_event", "w", "Approve", None)
    assert await named(lab) == [("suspended", "")]
