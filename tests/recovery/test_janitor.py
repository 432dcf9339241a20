"""What a janitor's fire does, and when there is a janitor or a start backstop at all."""

import asyncio

import pytest

from perdure.instants import seconds_between
from perdure.jobs import Job, JobKey
from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core import actions
from perdure_sidecar.core.deliveries import LONGEST_BACKOFF
from perdure_sidecar.core.records import Status
from tests.recovery.lab import JANITOR_PERIOD, ONLY_THE_JANITOR, approve, now, simulated
from tests.recovery.meddling import CrashingWorkers, HeldTurns
from tests.recovery.reminders import JANITOR
from tests.simulation.loop import until

A_FIRE = JANITOR_PERIOD + 0.5


async def leave_behind(lab, sidecar, instance_id, name, period=None):
    job = Job(JobKey(instance_id, name), "earlier", lab.clock.now(), period=period)
    await sidecar.process.call(sidecar.jobs.write, [job], [])


def schedule_activity(seconds):
    def decide(draft):
        action = pb.WorkflowAction(id=7)
        action.scheduleTask.name = "echo"
        action.scheduleTask.input.value = f'["planted", {seconds}, ""]'
        actions.perform(draft, [action])

    return decide


async def with_an_activity_that_nobody_runs(lab, seconds):
    """The workflow's code never asked for it, so it is kept from seeing it."""
    await lab.deploy(periods=ONLY_THE_JANITOR)
    await lab.begin("w", "approval", 0)
    await lab.call("suspend", "w", None)
    await lab.plant("w", schedule_activity(seconds))


@simulated()
async def test_finding_no_instance_it_removes_itself(lab):
    [sidecar] = await lab.deploy()
    await leave_behind(lab, sidecar, "gone", JANITOR, JANITOR_PERIOD)
    await asyncio.sleep(3 * JANITOR_PERIOD)
    assert (lab.reminders.fires(JANITOR), await lab.reminders.stored()) == (1, [])
    assert (lab.store.rows, lab.recoveries()) == ({}, {})


@simulated()
async def test_finding_it_ended_it_tells_the_parent_arms_retention_and_removes_itself(lab):
    await lab.deploy(retention=100, periods=ONLY_THE_JANITOR)
    await lab.begin("parent", "tree", {"children": 1})
    await lab.reaches("parent:0001", Status.RUNNING, within=1)
    await lab.plant("parent:0001", st.Command(terminate=st.Terminate()))
    ended = now()

    await lab.reaches("parent", Status.FAILED, within=A_FIRE)
    await asyncio.sleep(1)
    assert await lab.reminders.stored() == ["retention", "retention"]
    await lab.reaches("parent:0001", Status.PURGED, within=100)
    assert now() - ended == pytest.approx(100, abs=0.2)
    assert lab.recoveries() == {}


@simulated()
async def test_finding_inbox_rows_that_nothing_drives_it_runs_a_turn(lab):
    await lab.deploy(periods=ONLY_THE_JANITOR)
    await lab.begin("w", "approval", 0)
    await lab.plant("w", approve())
    assert await lab.output("w", within=A_FIRE) == "yes"
    assert (lab.reminders.fires(JANITOR), lab.recoveries()) == (1, {"janitor_recovered": 1})


@simulated()
async def test_finding_held_outcomes_that_nothing_drives_it_commits_them_in_one_turn(lab):
    [sidecar] = await lab.deploy(periods=ONLY_THE_JANITOR)
    await lab.begin("w", "fan", {"steps": 3, "seconds": 1})
    held = HeldTurns(sidecar)
    await held.caught()
    await asyncio.sleep(0.2)  # For the other two outcomes to arrive.
    crashing = CrashingWorkers(sidecar)
    lab.without_arrival_sweeps(sidecar)
    sidecar.worker.meddle(held.answers.pop())
    await asyncio.sleep(15)
    crashing.stop()

    assert await lab.output("w", within=5 + LONGEST_BACKOFF) == [0, 1, 2]
    assert lab.recoveries() == {"janitor_fold_recovered": 1}
    assert (lab.folds("folded"), lab.kinds("w").count("workflowStarted")) == (3, 2)


@simulated()
async def test_finding_a_task_that_nobody_runs_it_dispatches_it_locally(lab):
    await with_an_activity_that_nobody_runs(lab, seconds=1)
    await until(lambda: lab.body_starts("w") == [1], within=A_FIRE)
    await asyncio.sleep(3 * JANITOR_PERIOD)
    assert lab.store.has_outcome(lab.store.last("w").execution_id, 7)
    assert (lab.body_starts("w"), lab.recoveries()) == ([1], {"janitor_redispatched": 1})
    assert "run-activity" not in lab.reminders.kinds_written()


@simulated()
async def test_a_task_unresolved_a_period_later_is_escalated_and_its_reminder_reaped(lab):
    await with_an_activity_that_nobody_runs(lab, seconds=50)
    await asyncio.sleep(A_FIRE)
    assert await lab.reminders.stored() == [JANITOR]
    for escalations in (1, 2):
        await asyncio.sleep(JANITOR_PERIOD)
        assert lab.drives("janitor_redispatch_escalated") == escalations
        assert await lab.reminders.stored() == [JANITOR, "run-activity"]

    await asyncio.sleep(10.5)
    assert lab.store.has_outcome(lab.store.last("w").execution_id, 7)
    assert await lab.reminders.stored() == [JANITOR]
    await asyncio.sleep(3 * JANITOR_PERIOD)
    assert lab.body_starts("w") == [1]
    assert lab.recoveries() == {
        "janitor_redispatched": 1,
        "janitor_redispatch_escalated": 2,
        "janitor_escalation_reaped": 1,
    }


@simulated()
async def test_finding_a_task_that_is_running_it_counts_it_busy_and_no_recovery(lab):
    await lab.deploy()
    await lab.begin("w", "chain", {"steps": 1, "seconds": 45})
    assert await lab.output("w", within=46) == ["0"]
    assert lab.drives("janitor_redispatch_busy") == 2
    assert (lab.body_starts("w"), lab.recoveries()) == ([1], {})


@simulated()
async def test_finding_a_turn_under_way_it_leaves_the_tasks_alone(lab):
    [sidecar] = await lab.deploy()
    await lab.begin("w", "chain", {"steps": 1, "seconds": 1})
    held = HeldTurns(sidecar)
    await asyncio.sleep(A_FIRE)
    assert lab.drives("janitor_redispatch_suppressed") == 1
    await held.release()
    assert await lab.output("w", within=1) == ["0"]
    assert (lab.body_starts("w"), lab.recoveries()) == ([1], {})


@simulated()
async def test_finding_nothing_to_do_it_writes_nothing_and_leaves_it_in_memory(lab):
    await lab.deploy()
    await lab.begin("w", "approval", 0)
    commits = lab.store.commits
    await asyncio.sleep(2 * JANITOR_PERIOD + 1)
    assert (lab.reminders.fires(JANITOR), lab.store.commits) == (2, commits)
    await lab.approve("w")
    assert await lab.output("w", within=0.2) == "yes"
    assert [read for read in lab.reads if read[2]] == []
    assert lab.recoveries() == {}


@simulated()
async def test_its_probes_of_the_store_back_off_and_any_commit_resets_them(lab):
    await lab.deploy(periods=ONLY_THE_JANITOR)
    await lab.begin("w", "approval", 0)

    async def probing_fires(fires):
        began, lab.reads = now(), []
        await asyncio.sleep(fires * JANITOR_PERIOD + 1)
        return [round((at - began) / JANITOR_PERIOD) for at, _, _ in lab.reads]

    assert await probing_fires(25) == [1, 2, 4, 8, 16, 24]
    await lab.call("raise_event", "w", "unrelated", None)
    await asyncio.sleep(0.5)
    assert await probing_fires(9) == [1, 2, 4, 8]


@pytest.mark.parametrize(
    ("name", "plan", "left"), [("approval", 0, []), ("approval", 3600, ["next-alarm"])]
)
@simulated()
async def test_it_goes_when_a_sleeping_instance_is_unloaded_and_returns_with_it(
    lab, name, plan, left
):
    await lab.deploy()
    await lab.begin("w", name, plan)
    await asyncio.sleep(1)
    assert await lab.reminders.stored() == [JANITOR, *left]
    await asyncio.sleep(65)
    assert await lab.reminders.stored() == left
    fires = lab.reminders.fires(JANITOR)
    await asyncio.sleep(600)
    assert lab.reminders.fires(JANITOR) == fires

    await lab.call("raise_event", "w", "unrelated", None)
    await asyncio.sleep(1)
    assert await lab.reminders.stored() == [JANITOR, *left]


@simulated()
async def test_it_stays_when_an_instance_is_unloaded_with_an_activity_running(lab):
    [sidecar] = await lab.deploy()
    await lab.begin("w", "chain", {"steps": 1, "seconds": 200})
    await asyncio.sleep(100)
    assert sidecar.engine._cache.peek("w") is None
    assert await lab.reminders.stored() == [JANITOR]
    assert await lab.output("w", within=101) == ["0"]
    await asyncio.sleep(1)
    assert await lab.reminders.stored() == []


@simulated(schedulers=1)
async def test_one_left_by_the_fast_path_removes_itself_after_the_gate_is_turned_off(lab):
    [sidecar] = await lab.deploy()
    await lab.begin("w", "approval", 0)
    await asyncio.sleep(2)
    await sidecar.stop()
    sidecar.start(fast_path=False)
    await lab.balanced()
    assert await lab.reminders.stored() == [JANITOR]
    await lab.approve("w")
    assert await lab.output("w", within=1) == "yes"
    await asyncio.sleep(A_FIRE)
    assert await lab.reminders.stored() == []


@simulated(schedulers=1)
async def test_short_workflows_write_no_reminder(lab):
    await lab.deploy(2)
    orders = [f"w{i}" for i in range(20)]
    await asyncio.gather(*(lab.start(order, "chain", {"steps": 3}) for order in orders))
    assert await lab.outputs(orders, within=0.5) == [["0", "1", "2"]] * 20
    await asyncio.sleep(70)
    assert (lab.reminders.written, lab.reminders.deleted) == ([], [])


@simulated()
async def test_a_slow_first_turn_gets_a_backstop_which_goes_when_the_turn_commits(lab):
    [sidecar] = await lab.deploy()
    held, began = HeldTurns(sidecar), lab.clock.now()
    await lab.start("w", "approval", 0)
    await asyncio.sleep(1)
    assert await lab.reminders.stored() == [JANITOR, "start"]
    due = {job.key.name: seconds_between(began, job.due_at) for job in lab.reminders.written}
    assert due == pytest.approx({"start": 5, JANITOR: JANITOR_PERIOD}, abs=0.1)

    await held.release()
    await asyncio.sleep(10)
    assert await lab.reminders.stored() == [JANITOR]
    assert lab.reminders.fires("start") == 0


@simulated()
async def test_the_backstop_keeps_driving_a_start_whose_local_wake_gave_up(lab):
    [sidecar] = await lab.deploy()
    crashing = CrashingWorkers(sidecar)
    lab.without_arrival_sweeps(sidecar)
    lab.reminders.withholds = lambda kind: kind == JANITOR
    await lab.start("w", "chain", {"steps": 0})
    await asyncio.sleep(30)
    crashing.stop()
    assert await lab.output("w", within=3 + LONGEST_BACKOFF) == []
    assert lab.reminders.fires("start") > 1
    assert lab.recoveries() == {}


@simulated()
async def test_a_backstop_that_outlives_its_delete_does_nothing(lab):
    [sidecar] = await lab.deploy()
    await lab.begin("w", "approval", 0)
    commits = lab.store.commits
    await leave_behind(lab, sidecar, "w", "start")
    await asyncio.sleep(5)
    assert (lab.reminders.fires("start"), lab.store.commits) == (1, commits)
    assert await lab.reminders.stored() == [JANITOR]
