"""Tampering, repairs, and turning signing on and off, on the virtual clock."""

import asyncio
from dataclasses import replace

import pytest

from perdure.transport import Identity
from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core import slots, tampering
from perdure_sidecar.core.errors import Unavailable, WorkflowError
from perdure_sidecar.core.instance import Detail
from perdure_sidecar.core.policy import MaxRunning, WorkflowPolicy
from perdure_sidecar.core.records import Section, Status, Write
from perdure_sidecar.core.schedule_ids import row_id
from perdure_sidecar.stores.memory import MemoryStore
from perdure_sidecar.stores.protocol import Query
from tests.recovery.lab import both_paths, simulated
from tests.simulation import blobs, schedules
from tests.simulation.loop import until
from tests.support.certificates import Authority

SWEEP = 65
ORDERS = Identity("default", "orders")


async def restart(lab, *sidecars, **settings):
    for sidecar in sidecars or lab.app.sidecars:
        await sidecar.stop()
        sidecar.start(**settings)
        await lab.balanced()


async def edit(lab, instance_id, section=Section.HISTORY):
    """Changes the section's first entry, and returns what undoes that."""
    number, data = next(iter((await lab.snapshot(instance_id)).entries[section].items()))
    await lab.corrupt(instance_id, put=((section, number, data + b"\x78\x01"),))
    return lambda: lab.corrupt(instance_id, put=((section, number, data),))


async def waiting_order(lab, instance_id="w"):
    await lab.begin(instance_id, "order", None)
    await until(lambda: "taskCompleted" in lab.kinds(instance_id), 5)


async def sign_all(lab):
    sidecar = lab.app.sidecars[0]
    store = sidecar.engine.signed_store()
    ids, _ = await lab.store.scan(None, 1000)
    return [await sidecar.process.call(store.sign, instance_id) for instance_id in ids]


def is_refused(state):
    failure = state.failureDetails.errorType
    return failure == "DAPR_WORKFLOW_HISTORY_TAMPERED" and not state.HasField("output")


@pytest.mark.sampled
@both_paths
@simulated()
async def test_a_tampered_workflow_stalls_unexpired_and_resumes_once_restored(lab, fast_path):
    kept = {Status.STALLED: 1}
    await lab.deploy(signing=True, fast_path=fast_path)
    lab.app.policy = replace(lab.app.policy, retention=kept)
    await lab.begin("w", "sleeper", 10)
    await until(lambda: "timerCreated" in lab.kinds("w"), 5)
    undo, signed = await edit(lab, "w"), lab.store.rows["w"]
    await restart(lab, policy=lab.app.policy)
    await lab.reaches("w", Status.STALLED, 15)

    assert is_refused(await lab.call("get", "w", True))
    explained = await lab.call("explain", "w")
    assert explained.waits[0].name == "HISTORY_TAMPERED"
    assert "its history is not what was signed" in explained.waits[0].detail
    with pytest.raises(Unavailable, match="signature verification failed"):
        await lab.approve("w")
    with pytest.raises(WorkflowError, match="signature verification failed"):
        await lab.call("history", "w")
    with pytest.raises(Unavailable, match="signature verification failed"):
        await lab.call("resolve", "w", st.Resolve(task_id=1))
    await lab.call("retry", "w")
    await asyncio.sleep(3 * SWEEP)
    assert lab.store.rows["w"] == tampering.marked(signed)
    assert lab.body_starts("w") == [1]
    assert lab.app.metric("signature_failure_count", cause="mismatch") > 0
    assert lab.app.sidecars[0].metric("stalled_instances", reason="HISTORY_TAMPERED") == 1

    await undo()
    assert await lab.output("w", SWEEP) == "after"


@simulated()
async def test_an_edited_result_reaches_no_client_and_no_rerun_and_is_not_expired(lab):
    await lab.deploy(signing=True, retention=100)
    await lab.start("w", "chain", {"steps": 1})
    await lab.output("w", 5)
    end = (await lab.snapshot("w")).entries[Section.DETAILS][Detail.END]
    await lab.corrupt("w", put=((Section.DETAILS, Detail.END, end.replace(b'"0"', b'"1"')),))
    assert is_refused(await lab.call("get", "w", True))
    waiting = asyncio.ensure_future(lab.call("wait_for_completion", "w", True))
    with pytest.raises(WorkflowError, match="signature verification failed"):
        await lab.app.sidecars[0].call(
            "rerun", pb.RerunWorkflowFromEventRequest(sourceInstanceID="w")
        )
    await asyncio.sleep(100 + 2 * SWEEP)
    assert (lab.status("w"), waiting.done()) == (Status.STALLED, False)
    waiting.cancel()
    assert await lab.call("purge", "w", True, False) == 1
    await lab.start("w", "chain", {"steps": 2})
    assert await lab.output("w", 5) == ["0", "1"]


@pytest.mark.parametrize("what", ["history", "header"])
@simulated()
async def test_a_terminate_keeps_the_evidence_unsigned_and_is_final(lab, what):
    await lab.deploy(signing=True, retention=1000)
    await lab.begin("p", "parent", {"child_id": "c", "steps": 1, "seconds": 500})
    await lab.bodies_running(1)
    if what == "history":
        await edit(lab, "c")
    else:
        await lab.corrupt("c", header=b"\x18\x01" + lab.store.rows["c"].header)
    await restart(lab)
    await lab.reaches("c", Status.STALLED, 5)
    before = (await lab.snapshot("c")).entries

    await lab.call("terminate", "c", None, False)
    await asyncio.sleep(1)
    # Only a header that holds is believed about who the parent is.
    assert lab.status("p") == (Status.FAILED if what == "history" else Status.RUNNING)
    await restart(lab)
    await asyncio.sleep(1000 + SWEEP)
    state = await lab.call("get", "c", True)
    assert (state.workflowStatus, is_refused(state)) == (Status.TERMINATED, True)
    after = (await lab.snapshot("c")).entries
    assert all(after[each] == before[each] for each in (Section.HISTORY, Section.DETAILS))
    assert await lab.call("purge", "c", False, False) == 1


@pytest.mark.parametrize("generation", ["this", "earlier"])
@simulated()
async def test_a_parents_terminate_waits_for_a_child_whose_row_is_not_believed(lab, generation):
    await lab.deploy(signing=True)
    if generation == "this":
        await lab.begin("p", "parent", {"child_id": "p/1", "steps": 1, "seconds": 500})
    else:
        await lab.begin("p", "spawner", {"rounds": 1})
    await asyncio.sleep(2)
    true = lab.store.rows["p/1"].header
    await lab.corrupt("p/1", header=b"\x18\x01" + true)
    await restart(lab)
    await lab.call("terminate", "p", None, True)
    await asyncio.sleep(5)
    assert lab.status("p/1") == Status.STALLED
    await lab.corrupt("p/1", header=true)
    await lab.reaches("p/1", Status.TERMINATED, 5)


@simulated()
async def test_the_cause_of_a_failure_is_not_taken_from_a_tampered_history(lab):
    [sidecar] = await lab.deploy(signing=True)
    await lab.start("w", "chain", {})
    await lab.reaches("w", Status.FAILED, 5)

    async def causes():
        scan = sidecar.engine.inspector().failures(Query(frozenset({Status.FAILED})))
        return [cause async for _, cause, _ in scan]

    undo = await edit(lab, "w")
    assert await sidecar.process.call(causes) == []
    await undo()
    await lab.reaches("w", Status.FAILED, SWEEP)
    assert "KeyError" in str(await sidecar.process.call(causes))


@simulated()
async def test_an_unsigned_list_of_schedules_is_to_be_signed_and_not_deleted(lab):
    [sidecar] = await lab.deploy()
    await schedules.call(sidecar, "create", schedules.definition("job", "@every 1h"), False)
    lab.app.signs = True
    await restart(lab)
    with pytest.raises(WorkflowError, match="perdure workflow sign --all"):
        await schedules.call(sidecar, "page", 0, None)
    await sign_all(lab)
    assert len((await schedules.call(sidecar, "page", 0, None))[0]) == 1


@simulated()
async def test_a_commit_from_memory_does_not_sign_what_was_slipped_into_the_store(lab):
    await lab.deploy(signing=True)
    await waiting_order(lab)
    await edit(lab, "w")
    await lab.approve("w")
    await lab.output("w", 5)
    assert (await lab.call("explain", "w")).waits[0].name == "HISTORY_TAMPERED"


@simulated()
async def test_a_status_is_taken_from_the_signed_header_and_other_columns_are_signed(lab):
    [sidecar] = await lab.deploy(signing=True)
    for instance_id, change in ("a", {"status": Status.COMPLETED}), ("b", {"name": "chain"}):
        await waiting_order(lab, instance_id)
        row = lab.store.rows[instance_id]
        await MemoryStore.commit(lab.store, Write(instance_id, row.fence, row._replace(**change)))
    listed = await sidecar.process.call(sidecar.engine.context.store.find, Query(), None, 9)
    assert [row.status for row in listed] == [Status.RUNNING, Status.STALLED]
    assert (await lab.call("get", "a", True)).workflowStatus == Status.RUNNING
    assert is_refused(await lab.call("get", "b", True))


@simulated(schedulers=1)
async def test_a_parent_that_is_restored_still_gets_the_result_from_another_app(lab):
    await lab.deploy(signing=True)
    mailer = lab.world.app("mailer")
    mailer.signs = True
    mailer.add_sidecar(fast_path=True)
    await lab.world.ready()
    await lab.begin("w", "race", {"child": 20, "app": "mailer"})
    undo = await edit(lab, "w", Section.DETAILS)
    await restart(lab)
    await lab.reaches("w", Status.STALLED, 30)
    await asyncio.sleep(30)
    await undo()
    assert await lab.output("w", 2 * SWEEP) == ["child"]


@simulated()
async def test_an_edited_blob_stalls_its_workflow_and_never_fails_it(lab):
    await lab.deploy(signing=True, offload=blobs.offload())
    await waiting_order(lab)
    stored = lab.store.target.blobs
    true = dict(stored)
    stored.update({key: data.replace(b"charge", b"refund") for key, data in true.items()})
    await restart(lab)
    await lab.approve("w")
    assert (await lab.stall("w")).reason == pb.HISTORY_TAMPERED
    assert lab.body_starts("w") == [1]
    stored.update(true)
    assert await lab.output("w", 2 * SWEEP) == "ship"


@simulated()
async def test_the_blobs_of_a_tampered_workflow_are_not_swept(lab):
    await lab.deploy(signing=True, offload=blobs.offload())
    await waiting_order(lab)
    undo = await edit(lab, "w")
    await restart(lab)
    await asyncio.sleep(blobs.GRACE + 10)
    await undo()
    await lab.reaches("w", Status.RUNNING, SWEEP)
    await lab.approve("w")
    assert await lab.output("w", 5) == "ship"


@simulated()
async def test_a_tampered_schedule_starts_nothing_until_it_is_restored(lab):
    [sidecar] = await lab.deploy(signing=True)
    await schedules.call(sidecar, "create", schedules.definition("job", "@every 30s"), False)
    await until(lambda: schedules.runs_of(lab.store, "job"), 35)
    await asyncio.sleep(1)
    undo, runs = await edit(lab, row_id("job"), Section.DETAILS), len(lab.store.runs)
    await restart(lab)
    await asyncio.sleep(2 * SWEEP)
    schedule = await schedules.call(sidecar, "get", "job")
    assert (schedule.state, len(lab.store.runs)) == ("FAILED", runs)
    assert "not what was signed" in schedule.problem
    await undo()
    await until(lambda: len(lab.store.runs) > runs, SWEEP)


@simulated()
async def test_a_tampered_list_of_slots_is_rebuilt_within_the_limit(lab):
    limit = (WorkflowPolicy("approval", max_running=MaxRunning("approval", 1)),)
    await lab.deploy(signing=True, policy={"workflow_policies": limit})
    for instance_id in "ab":
        await lab.start(instance_id, "approval", 0)
    await lab.reaches("a", Status.RUNNING, 5)
    await lab.corrupt(slots.row_id("approval"), clear=(Section.RECEIPTS,))
    await restart(lab)
    await asyncio.sleep(5)
    assert lab.status("b") == Status.PENDING
    await lab.approve("a")
    await lab.reaches("b", Status.RUNNING, 5)


@simulated()
async def test_a_workflow_resumes_when_the_ca_that_signed_it_is_retired_again(lab, tmp_path):
    [sidecar] = await lab.deploy(signing=False)
    old, new = Authority(tmp_path / "old"), Authority(tmp_path / "new")
    lab.app.signs, lab.app.certificate = True, old.issue(ORDERS)
    await restart(lab)
    await lab.begin("w", "chain", {"steps": 2, "seconds": 30})
    lab.app.certificate, lab.app.retired_ca = new.issue(ORDERS), tmp_path / "retired.crt"
    lab.app.retired_ca.touch()
    await restart(lab)
    await lab.reaches("w", Status.STALLED, 5)
    assert "retired CAs" in (await lab.call("explain", "w")).waits[0].remedy
    assert sidecar.metric("signature_failure_count", cause="untrusted") > 0
    lab.app.retired_ca.write_bytes(old.ca.read_bytes())
    assert await lab.output("w", SWEEP + 65) == ["0", "1"]


@pytest.mark.sampled
@both_paths
@simulated(schedulers=1)
async def test_a_rolling_deploy_turns_signing_on_and_off_with_no_stall(lab, fast_path):
    sidecars = await lab.deploy(2, fast_path=fast_path)
    ids = [f"w{number}" for number in range(6)]
    for instance_id in ids:
        await lab.start(instance_id, "chain", {"steps": 20, "seconds": 1})
    await waiting_order(lab, "asleep")
    await lab.start("finished", "chain", {"steps": 0})

    lab.app.signs = True
    for sidecar in sidecars:
        await restart(lab, sidecar, allow_unsigned=True)
        await asyncio.sleep(2)
    await sign_all(lab)
    for sidecar in sidecars:
        sidecar.reconfigure(allow_unsigned=False)
    await asyncio.sleep(2)
    assert not any(verdict.problem for verdict in await sign_all(lab))

    for sidecar in sidecars:
        sidecar.reconfigure(allow_unsigned=True)
    lab.app.signs = False
    for sidecar in sidecars:
        await restart(lab, sidecar)
        await asyncio.sleep(2)
    await lab.approve("asleep")
    await lab.outputs([*ids, "asleep", "finished"], 60)
    assert lab.app.metric("signature_failure_count") == 0


@pytest.mark.parametrize("then", ["sign", "turn it off"])
@simulated()
async def test_unsigned_workflows_stall_and_lose_nothing(lab, then):
    await lab.deploy()
    await lab.start("finished", "chain", {"steps": 1})
    await lab.begin("w", "chain", {"steps": 2, "seconds": 30})
    lab.app.signs = True
    await restart(lab)
    await lab.reaches("w", Status.STALLED, 5)
    assert "perdure workflow sign" in (await lab.call("explain", "w")).waits[0].remedy
    assert is_refused(await lab.call("get", "finished", True))
    if then == "sign":
        await sign_all(lab)
    else:
        lab.app.signs = False
        await restart(lab)
    assert await lab.output("w", 62) == ["0", "1"]
    assert (await lab.call("get", "finished", True)).output.value == '["0"]'


@simulated()
async def test_the_sign_command_leaves_a_tampered_workflow_as_it_is(lab):
    await lab.deploy(signing=True, allow_unsigned=True)
    await waiting_order(lab)
    await edit(lab, "w")
    before = await lab.snapshot("w")
    [verdict] = await sign_all(lab)
    assert (verdict.problem.cause, await lab.snapshot("w")) == ("mismatch", before)
    assert (await lab.call("explain", "w")).waits[0].name == "HISTORY_TAMPERED"
