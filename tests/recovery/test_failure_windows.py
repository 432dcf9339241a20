"""Each moment at which the fast path holds work in memory alone, and what covers it."""

import asyncio

import pytest

from perdure_sidecar.core.records import Section, Status
from perdure_sidecar.runtime.settings import Limit, Periods
from tests.recovery.lab import (
    JANITOR_PERIOD,
    NEVER,
    ONLY_THE_JANITOR,
    TAKEOVER,
    approve,
    both_paths,
    now,
    simulated,
)
from tests.recovery.meddling import (
    CrashingWorkers,
    HeldTurns,
    after_commit,
    refuse_commits,
    refuse_loads,
    refuse_nothing,
    replace_worker,
    writes_to,
)
from tests.recovery.reminders import JANITOR
from tests.simulation.loop import Gone, until

RETRIES_END = 6 + 2 + 1
"""The budget for retrying a wake, its last back-off, and its last attempt."""

resident_or_not = pytest.mark.parametrize("cache_bytes", [1 << 20, 0], ids=["resident", "evicted"])


@both_paths
@simulated(schedulers=1)
async def test_host_lost_between_inbox_commit_and_turn_commit(lab, fast_path):
    host, _ = await lab.deploy(2, fast_path=fast_path)
    order = await lab.begin(lab.id_on(host), "approval", 0)
    await asyncio.sleep(0.1)  # The start's reminder is answered, or it would come again.
    after_commit(lab.store, lambda write: writes_to(write, Section.INBOX), host.kill)
    with pytest.raises(Gone):
        await lab.approve(order)

    assert await lab.output(order, within=TAKEOVER) == "yes"
    assert lab.recoveries() == {"janitor_recovered": 1}


@simulated()
async def test_inbox_row_hidden_by_a_stale_cache_is_found_by_the_janitors_probe(lab):
    await lab.deploy(periods=ONLY_THE_JANITOR)
    await lab.begin("w", "approval", 0)
    await asyncio.sleep(8 * JANITOR_PERIOD + 1)  # Just after a probe: the worst moment.
    await lab.plant("w", approve())

    assert await lab.output("w", within=8 * JANITOR_PERIOD) == "yes"
    assert lab.recoveries() == {"janitor_recovered": 1}


@both_paths
@pytest.mark.parametrize("asleep", [1, 41, 300])
@simulated()
async def test_inbox_row_hidden_by_a_stale_cache_or_by_none_is_found_within_a_sweep(
    lab, fast_path, asleep
):
    await lab.deploy(fast_path=fast_path)
    await lab.begin("w", "approval", 0)
    await asyncio.sleep(asleep)
    await lab.plant("w", approve())

    assert await lab.output("w", within=61) == "yes"
    assert lab.recoveries() == {"janitor_recovered": 1}


@simulated()
async def test_local_wake_keeps_failing_so_it_is_retried_and_then_left_to_the_janitor(lab):
    [sidecar] = await lab.deploy()
    await lab.begin("w", "approval", 0)
    crashing = CrashingWorkers(sidecar)
    lab.without_arrival_sweeps(sidecar)
    await lab.approve("w")
    await asyncio.sleep(RETRIES_END)
    failures = lab.wakes("failed")
    await asyncio.sleep(5)
    assert lab.wakes("failed") == failures >= 4
    crashing.stop()

    assert await lab.output("w", within=JANITOR_PERIOD - 5) == "yes"
    assert lab.recoveries() == {"janitor_recovered": 1}
    assert "new-event" not in lab.reminders.kinds_written()


@simulated()
async def test_local_wake_keeps_failing_for_an_evicted_instance_whose_activity_runs(lab):
    [sidecar] = await lab.deploy(cache_bytes=0)
    await lab.begin("w", "impatient", 3600)
    await lab.bodies_running(1)
    after_commit(lab.store, lambda write: True, lambda: refuse_loads(sidecar))
    await lab.approve("w")
    await asyncio.sleep(RETRIES_END)
    refuse_nothing(sidecar)

    assert await lab.output("w", within=JANITOR_PERIOD) == "yes"
    assert lab.wakes("failed") >= 4
    assert lab.recoveries() == {"janitor_recovered": 1}


@both_paths
@simulated()
async def test_local_wake_keeps_failing_to_commit_and_goes_on_when_the_store_does(lab, fast_path):
    [sidecar] = await lab.deploy(fast_path=fast_path)
    await lab.begin("w", "approval", 0)
    await lab.approve("w")
    refuse_commits(sidecar, NEVER)
    await asyncio.sleep(30)
    assert lab.status("w") == Status.RUNNING
    refuse_nothing(sidecar)

    assert await lab.output("w", within=5) == "yes"
    assert bool(lab.wakes("failed")) == fast_path


@simulated()
async def test_janitor_cannot_be_written_so_work_goes_on_and_the_write_is_retried(lab):
    await lab.deploy()
    lab.reminders.refuses_writes = True
    await lab.begin("waiting", "approval", 0)
    await lab.start("working", "chain", {"steps": 3, "seconds": 2})
    assert await lab.output("working", within=6.5) == ["0", "1", "2"]
    assert [line for line in lab.warnings if "cannot write reminders" in line]
    assert await lab.reminders.stored() == []

    lab.reminders.refuses_writes = False
    await asyncio.sleep(2.5)
    assert await lab.reminders.stored() == [JANITOR]
    assert lab.recoveries() == {}


@simulated()
async def test_wake_reminder_cannot_be_written_so_it_is_retried_behind_the_reply(lab):
    await lab.deploy(fast_path=False)
    await lab.begin("w", "approval", 0)
    lab.reminders.refuses_writes = True
    async with asyncio.timeout(0.1):
        await lab.approve("w")
    await asyncio.sleep(10)
    lab.reminders.refuses_writes = False

    assert await lab.output("w", within=2.5) == "yes"
    assert lab.recoveries() == {"reminder_arm_detached": 1}


@both_paths
@pytest.mark.parametrize("away", [1, 100])
@simulated()
async def test_sole_worker_vanishes_during_the_first_turn(lab, fast_path, away):
    [sidecar] = await lab.deploy(fast_path=fast_path)
    held = HeldTurns(sidecar)
    await lab.start("w", "chain", {"steps": 1})
    await held.caught()
    sidecar.worker.kill()
    await asyncio.sleep(away)
    assert lab.status("w") == Status.PENDING
    sidecar.start_worker()

    assert await lab.output("w", within=1) == ["0"]
    assert lab.body_starts("w") == [1]


@both_paths
@simulated()
async def test_start_that_nobody_drives_is_redriven_by_a_status_read(lab, fast_path):
    await lab.deploy(fast_path=fast_path)
    await lab.plant_start("w", "chain", {"steps": 1})
    await asyncio.sleep(4)
    await lab.call("get", "w", False)
    await asyncio.sleep(1.5)
    assert (lab.status("w"), lab.recoveries()) == (Status.PENDING, {})
    await lab.call("get", "w", False)

    assert await lab.output("w", within=1) == ["0"]
    assert lab.recoveries() == {"pending_start_redriven": 1}


@both_paths
@simulated()
async def test_saved_instance_can_never_start_so_it_fails(lab, fast_path):
    [sidecar] = await lab.deploy(fast_path=fast_path)
    sidecar.kill()
    await lab.plant_start("w", "chain", {"steps": 1})
    await lab.corrupt("w", clear=(Section.INBOX,))
    sidecar.start()

    await lab.reaches("w", Status.FAILED, within=1)
    state = await lab.call("get", "w", True)
    assert state.failureDetails.errorType == "DAPR_WORKFLOW_UNSTARTABLE_STATE"
    assert lab.wakes("unstartable_failed") == 1


@both_paths
@simulated(schedulers=1)
async def test_activity_host_lost_before_it_reports(lab, fast_path):
    host, _ = await lab.deploy(2, fast_path=fast_path)
    order = await lab.begin(lab.id_on(host), "chain", {"steps": 1, "seconds": 5})
    await lab.bodies_running(1)
    host.kill()
    host.worker.kill()

    await until(lambda: lab.body_starts(order) == [2], within=TAKEOVER)
    assert await lab.output(order, within=6) == ["0"]
    if fast_path:  # On the default path, its reminder may be first to start it again.
        assert lab.recoveries() == {"janitor_redispatched": 1}


@both_paths
@simulated(schedulers=1)
async def test_activity_host_lost_while_the_owner_lives(lab, fast_path):
    owner, host = await lab.deploy(2, fast_path=fast_path, activity_limit=Limit(1))
    order = await lab.begin(lab.id_on(owner), "fan", {"steps": 2, "seconds": 5})
    await lab.bodies_running(2)
    host.kill()
    host.worker.kill()

    await until(lambda: sorted(lab.body_starts(order)) == [1, 2], within=TAKEOVER)
    assert await lab.output(order, within=6) == [0, 1]
    assert lab.recoveries() == {"janitor_redispatched": 1}


@simulated()
async def test_three_local_activity_attempts_fail_so_a_reminder_takes_over(lab):
    [sidecar] = await lab.deploy()
    await lab.begin("w", "chain", {"steps": 1, "seconds": 5})
    for attempt in (1, 2, 3):
        await until(lambda n=attempt: lab.body_starts("w") == [n], within=2)
        assert "run-activity" not in lab.reminders.kinds_written()
        await replace_worker(sidecar)

    await until(lambda: lab.body_starts("w") == [4], within=3)
    assert await lab.output("w", within=6) == ["0"]
    assert (lab.drives("failed"), lab.recoveries()) == (3, {"escalated": 1})
    assert lab.reminders.fires("run-activity") == 1
    await asyncio.sleep(1)
    assert await lab.reminders.stored() == []


@simulated(schedulers=1)
async def test_ownership_moves_while_a_body_runs_and_then_its_host_dies(lab):
    [host] = await lab.deploy()
    orders = [await lab.begin(f"w{i}", "chain", {"steps": 1, "seconds": 30}) for i in range(6)]
    await lab.bodies_running(6)
    newcomer = await lab.add_replica()
    moved = [order for order in orders if lab.app.owner_of(order) is newcomer]
    host.kill()
    host.worker.kill()

    await asyncio.sleep(39)
    assert moved
    assert [lab.body_starts(order) for order in moved] == [[1]] * len(moved)
    await until(lambda: all(lab.body_starts(order) == [2] for order in orders), within=3)
    assert await lab.outputs(orders, within=31) == [["0"]] * 6
    assert lab.drives("claim_evicted") == len(moved)


@simulated()
async def test_folding_turn_is_not_committed_so_the_outcome_is_stored_another_way(lab):
    [sidecar] = await lab.deploy()
    await lab.begin("w", "chain", {"steps": 1, "seconds": 1})
    refuse_commits(sidecar, 1)

    assert await lab.output("w", within=1 + 2) == ["0"]
    assert (lab.folds("fold_nacked"), lab.folds("folded")) == (1, 0)
    assert lab.body_starts("w") == [1]


@resident_or_not
@simulated()
async def test_folding_drive_lost_so_the_janitor_commits_the_held_outcomes(lab, cache_bytes):
    [sidecar] = await lab.deploy(cache_bytes=cache_bytes)
    await lab.begin("w", "chain", {"steps": 1, "seconds": 1})
    crashing = CrashingWorkers(sidecar)
    lab.without_arrival_sweeps(sidecar)
    await asyncio.sleep(1 + RETRIES_END)
    crashing.stop()
    assert "taskCompleted" not in lab.kinds("w")

    assert await lab.output("w", within=JANITOR_PERIOD) == ["0"]
    assert lab.recoveries() == {"janitor_fold_recovered": 1}
    assert (lab.folds("folded"), lab.body_starts("w")) == (1, [1])


@simulated(schedulers=1)
async def test_sender_and_folding_drive_die_with_their_host_so_the_activity_runs_again(lab):
    host, _ = await lab.deploy(2)
    order = await lab.begin(lab.id_on(host), "chain", {"steps": 1, "seconds": 1})
    await HeldTurns(host).caught()
    host.kill()

    assert await lab.output(order, within=TAKEOVER + 1) == ["0"]
    assert lab.body_starts(order) == [2]
    assert lab.recoveries() == {"janitor_redispatched": 1}


@simulated(schedulers=1)
async def test_instance_moves_with_outcomes_held_so_they_go_to_the_new_owner(lab):
    [old] = await lab.deploy(periods=Periods(turn_redelivery=NEVER))
    orders = [await lab.begin(f"w{i}", "chain", {"steps": 1, "seconds": 2}) for i in range(6)]
    await HeldTurns(old).caught(6)
    began = now()
    newcomer = await lab.add_replica()
    moved = [order for order in orders if lab.app.owner_of(order) is newcomer]

    assert await lab.outputs(moved, within=began + 3 - now()) == [["0"]] * len(moved)
    assert old.metric("completions_fold_count", status="fold_nacked") == len(moved) > 0
    assert [lab.body_starts(order) for order in moved] == [[1]] * len(moved)
