"""An error that nobody expected costs one item a retry, or stops the process. It is never lost."""

import asyncio
from unittest.mock import patch

import pytest

from perdure.instants import after
from perdure_scheduler.embedded import EmbeddedJobs
from perdure_sidecar.payloads.pipeline import Pipeline
from perdure_sidecar.runtime.commands.handler import LocalHandler
from perdure_sidecar.runtime.reconcile import blob_gc
from perdure_sidecar.runtime.settings import Periods
from perdure_sidecar.runtime.turns.work import TurnWork
from tests.recovery.lab import NEVER, TAKEOVER, both_paths, simulated
from tests.recovery.meddling import replace_worker
from tests.simulation import blobs
from tests.simulation.bugs import Bug, FirstAwaitIn
from tests.simulation.loop import until

NO_SAFETY_NET = Periods(janitor_period=NEVER, sweep_interval=NEVER)


def strike(sidecar, function):
    sidecar.set_bugs(bug := FirstAwaitIn(function))
    return bug


@pytest.mark.parametrize(
    "loop",
    [
        "Engine._count_stored",
        "_every",
        "_Pass._tick",
        "_Pass._run",
        "ReminderWriter._release_deferred",
        "BlobCollector.sweep_every",
    ],
)
@simulated()
async def test_a_loop_that_fails_stops_its_sidecar(lab, loop):
    [sidecar] = await lab.deploy(offload=blobs.offload(1000))
    strike(sidecar, loop)
    await lab.start("w", "sleeper", 1)

    await until(lambda: sidecar.exits, within=blob_gc.LATEST_FIRST_SWEEP + 1)
    assert await lab.output("w", within=TAKEOVER) == "after"


@pytest.mark.parametrize(
    "loop",
    [
        "OwnClaims.keep_fresh",
        "_Link._keep_connected",
        "JobLink._connect",
        "RemoteMembership._watch_lease",
    ],
)
@simulated(schedulers=1)
async def test_a_loop_that_fails_stops_its_replica(lab, loop):
    sidecar, other = await lab.deploy(2)
    strike(sidecar, loop)
    other.kill()  # Which wakes the link to it.

    await until(lambda: sidecar.exits, within=TAKEOVER)


@simulated()
async def test_a_reminder_that_cannot_be_written_holds_up_no_other(lab):
    [sidecar] = await lab.deploy(fast_path=False, periods=NO_SAFETY_NET)
    write = EmbeddedJobs.write

    async def picky(jobs, puts, deletes):
        if any(job.key.instance_id == "bad" for job in puts):
            raise Bug
        await write(jobs, puts, deletes)

    def arm_in_one_batch():
        for instance_id in ("a", "bad", "b", "c"):
            sidecar.engine._reminders.arm(instance_id, "timer", "", after(lab.clock.now(), 99))

    with patch.object(EmbeddedJobs, "write", picky):
        sidecar.process.soon(arm_in_one_batch)
        await lab.start("later", "sleeper", 1)
        assert await lab.output("later", within=3) == "after"

    stored = await sidecar.jobs.held(None, None, 10)
    assert sorted(job.key.instance_id for job in stored) == ["a", "b", "c"]
    assert any("cannot write a reminder" in line for line in lab.warnings)
    assert not sidecar.exits


@both_paths
@pytest.mark.parametrize("kind", ["result", "notice"])
@simulated()
async def test_an_outcome_or_a_message_is_sent_again_after_an_error(lab, fast_path, kind):
    [sidecar] = await lab.deploy(fast_path=fast_path, periods=NO_SAFETY_NET)
    perform, errors = LocalHandler.perform, [Bug(), Bug()]

    async def fails_twice(handler, command):
        if errors and command.HasField(kind):
            raise errors.pop()
        return await perform(handler, command)

    with patch.object(LocalHandler, "perform", fails_twice):
        await lab.start("w", "parent", {"child_id": "child", "steps": 1})
        assert await lab.output("w", within=3) == ["0"]
    assert (errors, sidecar.exits, lab.body_starts("child")) == ([], 0, [1])
    assert len(lab.warnings) == 1


@simulated()
async def test_an_outcome_is_sent_again_after_a_cancellation_that_nobody_asked_for(lab):
    await lab.deploy(periods=NO_SAFETY_NET)
    perform, errors = LocalHandler.perform, [asyncio.CancelledError()]

    async def is_cancelled_once(handler, command):
        if errors and command.HasField("result"):
            raise errors.pop()
        return await perform(handler, command)

    with patch.object(LocalHandler, "perform", is_cancelled_once):
        await lab.start("w", "chain", {"steps": 1})
        assert await lab.output("w", within=3) == ["0"]
    assert (errors, lab.body_starts("w")) == ([], [1])


@simulated()
async def test_a_commit_that_raises_after_it_was_stored_still_has_its_effects(lab):
    [sidecar] = await lab.deploy(periods=NO_SAFETY_NET)
    strike(sidecar, "InstanceCache._commit")
    with pytest.raises(Bug):
        await lab.start("w", "chain", {"steps": 1})

    assert await lab.output("w", within=3) == ["0"]


@simulated()
async def test_an_activity_is_tried_again_after_an_error_between_two_attempts(lab):
    [sidecar] = await lab.deploy(periods=NO_SAFETY_NET)
    bug = strike(sidecar, "ActivityDriver._queue_after_backoff")
    await lab.start("w", "chain", {"steps": 1, "seconds": 5})
    for _ in range(2):
        await lab.bodies_running(1)
        await replace_worker(sidecar)

    assert await lab.output("w", within=10) == ["0"]
    assert bug.struck


@simulated(schedulers=1)
async def test_a_recovered_activity_starts_after_an_error_in_reading_its_claims(lab):
    host, other = await lab.deploy(2)
    order = await lab.begin(lab.id_on(host), "chain", {"steps": 1, "seconds": 2})
    bug = strike(other, "OthersClaims._poll")
    host.kill()

    await until(lambda: bug.struck, within=TAKEOVER)
    assert await lab.output(order, within=5) == ["0"]


@simulated()
async def test_an_answer_that_cannot_be_processed_costs_only_its_own_turn_a_retry(lab):
    [sidecar] = await lab.deploy(periods=NO_SAFETY_NET)
    answered, errors = TurnWork.answered, [Bug()]

    def fails_once(work, response):
        if errors:
            raise errors.pop()
        answered(work, response)

    orders = [f"w{number}" for number in range(40)]
    with patch.object(TurnWork, "answered", fails_once):
        await asyncio.gather(*(lab.start(order, "chain", {"steps": 1}) for order in orders))
        assert await lab.outputs(orders, within=3) == [["0"]] * 40
    assert not errors
    assert not sidecar.exits


@simulated(schedulers=1)
async def test_a_delegated_activity_that_cannot_be_sent_stops_no_sidecar(lab):
    sidecars = await lab.deploy(2)
    with patch("perdure_sidecar.runtime.activities.driver.activity_request", side_effect=Bug):
        await lab.start("w", "fan", {"steps": 30})
        await asyncio.sleep(5)

    assert await lab.output("w", within=5) == list(range(30))
    assert [sidecar.exits for sidecar in sidecars] == [0, 0]
    assert lab.warnings == ["an activity cannot be sent"]


@simulated()
async def test_a_turn_is_built_again_after_a_cancellation_that_nobody_asked_for(lab):
    await lab.deploy(offload=blobs.offload(1), periods=NO_SAFETY_NET)
    with patch.object(Pipeline, "restore_all", side_effect=asyncio.CancelledError):
        await lab.start("w", "chain", {"steps": 1})
        await until(lambda: lab.warnings, within=1)

    assert await lab.output("w", within=3) == ["0"]
    assert "CancelledError" in lab.world.audit.violations.pop()


@simulated()
async def test_a_turn_that_keeps_failing_is_logged_sparingly_and_resumes_once_fixed(lab):
    await lab.deploy()
    with patch("perdure_sidecar.runtime.turns.conclusion.finish", side_effect=Bug):
        await lab.start("w", "chain", {"steps": 1})
        await asyncio.sleep(55)

    assert await lab.output("w", within=25) == ["0"]
    assert lab.warnings == ["a turn failed"] * 2


@simulated()
async def test_a_sweep_that_keeps_failing_says_so(lab):
    [sidecar] = await lab.deploy()
    sidecar.link.refuses = lambda method, *_: method == "due"

    await until(lambda: any("the sweep" in line for line in lab.warnings), within=120)
