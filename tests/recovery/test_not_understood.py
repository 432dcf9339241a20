"""What a later release sends or stores is refused and kept, and holds up nothing else."""

import asyncio

import pytest

from perdure.jobs import Job, JobKey
from perdure.transport import Refused
from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.cluster.forwarding import check_open_to
from perdure_sidecar.core.errors import Unavailable
from perdure_sidecar.core.records import Section, Status
from tests.recovery.lab import simulated
from tests.recovery.meddling import after_commit
from tests.simulation.blobs import offload
from tests.simulation.loop import until
from tests.simulation.newer_release import unknown_command
from tests.support.unreadable_rows import UNREADABLE, make_unreadable

OPEN_TO_OTHER_APPS = {
    **dict.fromkeys(("start", "event", "terminate", "suspend", "resume", "purge", "rerun"), True),
    **dict.fromkeys(("wait", "read", "tree", "explain"), True),
    **dict.fromkeys(("activity", "notice", "stall_report"), True),
    **dict.fromkeys(("retry", "resolve"), True),
    **dict.fromkeys(("result", "reconcile", "discard", "hand_over"), False),
    **dict.fromkeys(("event_or_start", "admit", "slots"), False),
    **dict.fromkeys(("schedule", "schedule_index"), False),
}


@pytest.mark.parametrize("instance_id", ["live", "finished", "absent"])
@simulated(schedulers=1)
async def test_an_unknown_command_is_refused_so_that_its_sender_retries(lab, instance_id):
    sidecars = await lab.deploy(2)
    await lab.begin("live", "approval", 0)
    await lab.start("finished", "chain", {"steps": 0})
    await lab.output("finished", within=1)
    commits = lab.store.commits

    command = unknown_command("orders", instance_id)
    for sidecar in sidecars:  # One is its owner, and the other forwards it.
        with pytest.raises(Unavailable, match="Upgrade"):
            await sidecar.process.call(sidecar.engine._router.send, command)
    assert lab.store.commits == commits


@simulated()
async def test_an_unknown_command_stays_in_its_outbox_and_is_reported(lab):
    await lab.deploy()
    await lab.begin("w", "approval", 0)
    await lab.plant("w", lambda draft: draft.send(unknown_command("orders", "w")))
    await lab.approve("w")

    assert await lab.output("w", within=1) == "yes"
    await until(lambda: any("Upgrade" in line for line in lab.warnings), within=15)
    assert len((await lab.snapshot("w")).entries[Section.OUTBOX]) == 1


@pytest.mark.parametrize("name", ["schedule", "run-activities", "timer-2"])
@simulated()
async def test_an_unknown_reminder_is_kept_and_reported(lab, name):
    [sidecar] = await lab.deploy()
    job = Job(JobKey("w", name), "execution", lab.clock.now(), retry_interval=1)
    await sidecar.process.call(sidecar.jobs.write, [job], [])
    await asyncio.sleep(10)

    assert await sidecar.jobs.held(None, None, 10) == [job]
    [warning] = lab.warnings
    assert repr(name) in warning
    assert "Upgrade" in warning


@pytest.mark.parametrize("kind", [f.name for f in st.Command.DESCRIPTOR.oneofs[0].fields])
def test_it_has_been_decided_whether_another_app_may_send_each_kind_of_command(kind):
    command = st.Command()
    getattr(command, kind).SetInParent()
    if OPEN_TO_OTHER_APPS[kind]:
        check_open_to("billing", command)
    else:
        with pytest.raises(Refused):
            check_open_to("billing", command)


def test_another_app_may_not_send_a_kind_of_command_that_is_not_listed():
    with pytest.raises(Refused):
        check_open_to("billing", unknown_command("orders", "w"))


@pytest.mark.parametrize("damage", UNREADABLE)
@simulated()
async def test_the_sweep_recovers_the_instances_after_an_unreadable_row(lab, damage):
    [sidecar] = await lab.deploy()
    sidecar.kill()
    for instance_id in ("a", "b", "c"):
        await lab.plant_start(instance_id, "chain", {"steps": 1})
    make_unreadable(lab.store, "a", damage)
    sidecar.start()

    assert await lab.outputs(["b", "c"], within=3) == [["0"], ["0"]]
    assert lab.app.metric("unreadable_row_count")


@pytest.mark.parametrize("damage", ["newer format", "status", "name", "version"])
@simulated()
async def test_a_stall_is_tried_again_although_its_row_was_unreadable_at_the_start(lab, damage):
    [sidecar] = await lab.deploy(offload=offload())
    await lab.begin("w", "approval", 0)
    lab.store.target.hidden.update(lab.store.target.blobs)
    await lab.approve("w")
    await lab.reaches("w", Status.STALLED, within=3)
    sidecar.kill()
    lab.store.target.hidden.clear()
    repair = make_unreadable(lab.store, "w", damage)
    sidecar.start()
    await asyncio.sleep(20)
    repair()

    assert await lab.output("w", within=125) == "yes"


@pytest.mark.parametrize("damage", ["newer format", "version"])
@simulated()
async def test_a_purge_by_filter_skips_a_row_that_cannot_be_purged(lab, damage):
    [sidecar] = await lab.deploy()
    for instance_id in ("a", "b"):
        await lab.start(instance_id, "chain", {"steps": 0})
    await lab.outputs(["a", "b"], within=1)
    make_unreadable(lab.store, "a", damage)

    assert await sidecar.call("purge_matching", pb.PurgeInstanceFilter(), False, False) == 1
    assert (lab.status("a"), lab.status("b")) == (Status.COMPLETED, Status.PURGED)


@simulated()
async def test_a_child_that_a_later_release_has_written_does_not_fail_its_parent(lab):
    [sidecar] = await lab.deploy()
    started = after_commit(lab.store, lambda write: write.instance_id == "child", sidecar.kill)
    await lab.start("w", "parent", {"child_id": "child", "steps": 1})
    await started.wait()
    repair = make_unreadable(lab.store, "child", "newer format")
    sidecar.start()  # It sends the start again, as the reply was lost.
    await asyncio.sleep(20)
    repair()

    assert await lab.output("w", within=65) == ["0"]


@simulated()
async def test_a_stall_reason_of_a_later_release_can_be_read(lab):
    await lab.deploy()
    await lab.begin("w", "approval", 0)
    stall = st.Stall(reason=99, description="Something new is wrong.")
    await lab.plant("w", lambda draft: draft.header.stall.CopyFrom(stall))

    assert (await lab.call("get", "w", False)).failureDetails.errorMessage == stall.description
    assert (await lab.call("explain", "w")).waits[0].detail == stall.description
