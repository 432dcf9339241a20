"""Activity outcomes that ride in the next turn's commit."""

import asyncio

import pytest

from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core.records import Section, Status
from perdure_sidecar.runtime.settings import Limit
from tests.recovery.lab import NEVER, simulated
from tests.recovery.meddling import HeldTurns, after_commit, refuse_commits, refuse_nothing
from tests.simulation.loop import until


def send_outcome(lab, sidecar, text):
    """As the replica that ran the activity would. The task ends when it is acknowledged."""
    response = pb.ActivityResponse(instanceId="w", taskId=1)
    response.result.value = f'"{text}"'
    result = st.Result(execution_id=lab.store.last("w").execution_id, response=response)
    command = st.Command(app_id=lab.app.id, instance_id="w", result=result)
    return asyncio.create_task(sidecar.process.call(sidecar.engine._router.send, command))


async def awaiting_an_outcome(lab):
    [sidecar] = await lab.deploy()
    await lab.begin("w", "chain", {"steps": 1, "seconds": NEVER})
    return sidecar, HeldTurns(sidecar)


async def inbox(lab):
    return (await lab.snapshot("w")).entries[Section.INBOX]


@simulated()
async def test_a_turn_folds_at_most_128(lab):
    [sidecar] = await lab.deploy()
    await lab.begin("w", "fan", {"steps": 300, "seconds": 2})
    held = HeldTurns(sidecar)
    await lab.call("raise_event", "w", "unrelated", None)  # Its turn lasts while they all arrive.
    await asyncio.sleep(3)
    assert len(await inbox(lab)) == 1
    await held.release()

    assert await lab.output("w", within=1) == list(range(300))
    turns = " ".join(lab.kinds("w")).split("workflowStarted")[3:]
    assert [turn.count("taskCompleted") for turn in turns] == [128, 128, 44]
    assert (lab.folds("folded"), lab.folds("fold_nacked")) == (300, 0)


@simulated()
async def test_the_sender_is_acknowledged_only_after_the_commit(lab):
    sidecar, held = await awaiting_an_outcome(lab)
    commits, sender = lab.store.commits, send_outcome(lab, sidecar, "first")
    await asyncio.sleep(30)
    assert (sender.done(), lab.store.commits) == (False, commits)

    at_commit = []
    after_commit(lab.store, lambda write: True, lambda: at_commit.append(sender.done()))
    await held.release()
    await asyncio.wait_for(sender, 0.1)
    assert (at_commit, lab.store.commits) == ([False], commits + 1)
    assert await lab.output("w", within=0) == ["first"]
    assert lab.app.metric("completions_fold_wait_latency_sum") == pytest.approx(30_000, abs=100)


@simulated()
async def test_the_sender_is_refused_when_nothing_can_be_committed(lab):
    sidecar, held = await awaiting_an_outcome(lab)
    held.stop_holding()
    refuse_commits(sidecar, NEVER)
    with pytest.raises(Exception, match="the request was lost"):
        await asyncio.wait_for(send_outcome(lab, sidecar, "first"), 2)
    assert lab.folds("fold_nacked") == 1

    refuse_nothing(sidecar)
    await asyncio.wait_for(send_outcome(lab, sidecar, "retried"), 3)
    assert await lab.output("w", within=3) == ["retried"]


@simulated()
async def test_a_repeat_joins_the_held_outcome_and_waits_for_the_same_commit(lab):
    sidecar, held = await awaiting_an_outcome(lab)
    first = send_outcome(lab, sidecar, "first")
    await held.caught()
    repeat = send_outcome(lab, sidecar, "repeat")
    await asyncio.sleep(10)
    assert not first.done()
    assert not repeat.done()

    await held.release()
    await asyncio.wait_for(asyncio.gather(first, repeat), 0.1)
    assert await lab.output("w", within=0) == ["first"]
    assert lab.folds("folded") == 1


@simulated()
async def test_after_two_minutes_a_held_outcome_goes_to_the_inbox(lab):
    sidecar, held = await awaiting_an_outcome(lab)
    sender = send_outcome(lab, sidecar, "first")
    await asyncio.sleep(119.5)
    assert (sender.done(), await inbox(lab)) == (False, {})
    await asyncio.wait_for(sender, 1)
    assert (len(await inbox(lab)), lab.folds("fold_nacked")) == (1, 1)

    await held.release()  # It answers a turn that held that outcome, which must not count twice.
    assert await lab.output("w", within=1) == ["first"]


@simulated()
async def test_an_outcome_is_not_held_for_a_suspended_instance(lab):
    sidecar, _ = await awaiting_an_outcome(lab)
    await lab.call("suspend", "w", None)
    await asyncio.wait_for(send_outcome(lab, sidecar, "first"), 0.1)
    assert (len(await inbox(lab)), lab.folds("fold_nacked")) == (1, 0)


@simulated()
async def test_an_outcome_is_not_held_without_a_worker(lab):
    sidecar, held = await awaiting_an_outcome(lab)
    sender = send_outcome(lab, sidecar, "first")
    await held.caught()
    sidecar.worker.kill()
    await asyncio.wait_for(sender, 0.1)
    assert len(await inbox(lab)) == 1


@simulated()
async def test_an_outcome_is_not_held_while_every_slot_for_a_turn_is_taken(lab):
    [sidecar] = await lab.deploy(workflow_limit=Limit(1))
    await lab.begin("w", "chain", {"steps": 1, "seconds": NEVER})
    held = HeldTurns(sidecar)
    await lab.start("other", "approval", 0)
    await held.caught()
    await asyncio.wait_for(send_outcome(lab, sidecar, "first"), 0.1)
    assert len(await inbox(lab)) == 1


@simulated()
async def test_a_terminate_lets_the_senders_of_held_outcomes_go(lab):
    sidecar, held = await awaiting_an_outcome(lab)
    sender = send_outcome(lab, sidecar, "first")
    await held.caught()
    await lab.call("terminate", "w", None, False)
    await until(sender.done, within=0.1)
    await held.release()
    await asyncio.sleep(1)
    assert lab.status("w") == Status.TERMINATED
    assert "taskCompleted" not in lab.kinds("w")
