"""An instance's inbox and outbox are bounded, and a backlog within the bounds drains."""

import asyncio
from collections import Counter
from dataclasses import replace

import pytest
from dapr.ext.workflow._durabletask import task

from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core import room
from perdure_sidecar.core.records import Section, Status
from perdure_sidecar.core.turn import Verdict
from perdure_sidecar.runtime.dispatch import large_answers
from perdure_sidecar.runtime.reconcile import reconciler
from tests.core import driver as do
from tests.recovery.lab import both_paths, now, simulated
from tests.simulation.loop import until
from tests.simulation.workflows import step

OWN_HISTORY = pb.HISTORY_PROPAGATION_SCOPE_OWN_HISTORY


async def deploy(lab, workflow, **settings):
    [sidecar] = await lab.deploy(**settings)
    sidecar.worker.code = {"order": workflow}
    return sidecar


async def stored_bytes(lab, instance_id, section):
    return sum(map(len, (await lab.snapshot(instance_id)).entries[section].values()))


@pytest.mark.parametrize("each_generation", [1, 10])
@both_paths
@simulated()
async def test_a_backlog_of_several_histories_drains_in_order(lab, fast_path, each_generation):
    def reader(ctx, seen):
        for _ in range(each_generation):
            seen = [*seen, int((yield ctx.wait_for_external_event("item")))]
        return seen if len(seen) == 100 else ctx.continue_as_new(seen, save_events=True)

    sidecar = await deploy(lab, reader, fast_path=fast_path, policy={"max_body_size": 20_000})
    await lab.begin("w", "order", [])
    await lab.call("suspend", "w", None)
    for number in range(100):
        await lab.call("raise_event", "w", "item", f'"{number:0500}"')
    await lab.call("resume", "w", None)

    assert await lab.output("w", within=20) == list(range(100))
    assert sidecar.worker.connected
    assert lab.recoveries() == {}


@both_paths
@simulated()
async def test_results_past_the_inbox_s_room_stall_one_workflow_until_the_limit_is_raised(
    lab, fast_path, monkeypatch
):
    def gather(ctx, _):
        steps = [step(ctx, f"{n:04000}", seconds=n / 10) for n in range(40)]
        return [int(each) for each in (yield task.when_all(steps))]

    monkeypatch.setattr(room, "MAX_OUTCOME_BYTES", 0)
    policy = {"max_body_size": 200_000}
    monkeypatch.setattr(room, "_raised", lambda limit, policy: policy.max_body_size // 4)
    monkeypatch.setattr(room, "for_outbox", lambda policy: 1 << 30)
    sidecar = await deploy(lab, gather, fast_path=fast_path, policy=policy)
    await lab.begin("w", "order", None)
    await lab.stall("w")
    await asyncio.sleep(200)

    assert await stored_bytes(lab, "w", Section.INBOX) < 60_000
    assert lab.body_starts("w") == [1] * 40
    assert "its activities are held" in (await lab.stall("w")).description
    await lab.start("bystander", "chain", {"steps": 1})
    assert await lab.output("bystander", within=2) == ["0"]

    sidecar.reconfigure(policy=replace(lab.app.policy, max_body_size=2_000_000))
    await lab.call("retry", "w")
    assert await lab.output("w", within=10) == list(range(40))
    assert sorted(set(lab.body_starts("w"))) == [1, 2]


@simulated()
async def test_a_child_keeps_a_result_that_its_parent_has_no_room_for(lab, monkeypatch):
    def parent(ctx, _):
        plan = {"steps": 1, "label": "x" * 3000, "seconds": 1}
        calls = [ctx.call_sub_orchestrator("chain", input=plan) for _ in range(10)]
        return len((yield task.when_all(calls)))

    monkeypatch.setattr(room, "MAX_OUTCOME_BYTES", 0)
    monkeypatch.setattr(room, "_raised", lambda limit, policy: limit or 10_000)
    await deploy(lab, parent)
    await lab.begin("w", "order", None)
    await lab.call("suspend", "w", None)
    await asyncio.sleep(30)
    assert 10_000 < await stored_bytes(lab, "w", Section.INBOX) < 14_000

    await lab.call("resume", "w", None)
    assert await lab.output("w", within=10) == 10
    assert set(lab.world.bodies.starts.values()) == {1}


@pytest.mark.parametrize("kind", ["child", "remote activity", "unawaited activity"])
def test_a_turn_that_would_copy_its_history_too_often_stalls_and_stores_nothing(kind):
    def calls(count):
        for number in range(count):
            action = do.activity(number, "other" if kind == "remote activity" else "", OWN_HISTORY)
            action.router.ClearField("targetAppNamespace")
            if kind == "child":
                action = do.child(number, f"c{number}")
                action.createChildWorkflow.historyPropagationScope = OWN_HISTORY
            yield action
        if kind == "unawaited activity":
            yield do.finish()

    core = do.Core()
    core.apply(do.start(plan="x" * 1_000_000))
    assert "takes its own copy" in core.answer(*calls(1000)).description
    assert (core.status(), core["w"].backlog.outbox_size) == (Status.STALLED, 0)
    assert core.answer(*calls(5)) is Verdict.COMMITTED
    assert core["w"].backlog.outbox_size == core.restored("w").backlog.outbox_size > 5_000_000


@simulated(schedulers=1)
async def test_generations_that_outrun_their_activities_wait_for_them(lab, monkeypatch):
    def hasty(ctx, left):
        step(ctx, "x" * 2000, seconds=60)
        yield step(ctx, "quick")
        return ctx.continue_as_new(left - 1) if left else "done"

    monkeypatch.setattr(room, "_raised", lambda limit, policy: 10_000)
    await deploy(lab, hasty)
    await lab.start("w", "order", 7)

    assert "It resumes by itself" in (await lab.stall("w")).description
    assert await stored_bytes(lab, "w", Section.OUTBOX) < 10_000
    await until(lambda: lab.status("w") == Status.COMPLETED, within=200)


@simulated()
async def test_an_instance_larger_than_the_cache_is_not_loaded_for_each_step(lab):
    await lab.deploy(cache_bytes=1)
    await lab.start("w", "chain", {"steps": 20})
    await lab.output("w", within=5)

    assert lab.app.metric("instance_cache_lookup_count", result="miss") == 0
    assert lab.app.metric("instance_cache_lookup_count", result="hit") > 20


@simulated()
async def test_large_answers_are_committed_a_few_at_a_time_and_none_is_lost(lab, monkeypatch):
    def big(ctx, _):
        yield step(ctx, "before")
        return "x" * large_answers.LARGE_BYTES

    monkeypatch.setattr(large_answers, "MAX_COMMITTING_BYTES", 3 * large_answers.LARGE_BYTES)
    monkeypatch.setattr(large_answers, "MAX_UNSTORED_BYTES", 5 * large_answers.LARGE_BYTES)
    await deploy(lab, big)
    commit, at_once = lab.store.commit, Counter()

    async def slow_for_endings(write):
        ends = write.summary.status == Status.COMPLETED
        at_once["now"] += ends
        at_once["most"] = max(at_once["most"], at_once["now"])
        await asyncio.sleep(0.5 * ends)
        await commit(write)
        at_once["now"] -= ends

    lab.store.commit = slow_for_endings
    ids = [await lab.start(f"w{number}", "order", None) for number in range(12)]

    assert len(await lab.outputs(ids, within=10)) == 12
    assert at_once["most"] == 2


@simulated()
async def test_a_reply_waits_for_room_only_while_answers_are_being_stored(lab):
    answers = large_answers.LargeAnswers(lab.clock)
    answers.add(large_answers.MAX_UNSTORED_BYTES + 2)
    began = now()
    asyncio.get_running_loop().call_later(1, answers.add, -2)
    await answers.room()
    assert now() - began == pytest.approx(1)

    answers.add(2)
    for _ in range(3):  # As in an outage of the store: only the first one waits.
        await answers.room()
    assert now() - began == pytest.approx(1 + large_answers.REPLY_TIMEOUT_SECONDS)


@both_paths
@simulated()
async def test_a_fan_out_that_is_recovered_in_portions_is_recovered_whole(
    lab, fast_path, monkeypatch
):
    monkeypatch.setattr(reconciler, "MAX_STARTED_AT_ONCE", 4)
    [sidecar] = await lab.deploy(fast_path=fast_path)
    await lab.begin("w", "fan", {"steps": 21, "seconds": 100})
    await lab.bodies_running(21)
    sidecar.start()
    sidecar.worker.redeploy()
    await until(lambda: lab.body_starts("w") == [2] * 21, within=5)


@both_paths
@simulated()
async def test_activities_are_not_held_for_an_inbox_that_the_first_release_has_emptied(
    lab, fast_path
):
    """It keeps the header's fields that it does not know, so they can outlast a rollback."""
    [sidecar] = await lab.deploy(fast_path=fast_path)
    await lab.begin("w", "chain", {"steps": 1, "seconds": 10})
    await lab.bodies_running(1)
    header = st.Header.FromString(lab.store.rows["w"].header)
    header.inbox_full = True
    await lab.corrupt("w", header.SerializeToString())
    sidecar.start()
    sidecar.worker.redeploy()
    assert await lab.output("w", within=200) == ["0"]
