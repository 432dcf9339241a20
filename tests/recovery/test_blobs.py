"""Offloaded payloads under faults. The audit fails any commit or delete that strands one."""

import asyncio

import pytest

from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core.records import Section, Status
from perdure_sidecar.runtime.outbox import sender as outbox_sender
from tests.recovery.lab import both_paths, simulated
from tests.recovery.meddling import refuse_commits
from tests.simulation.blobs import GRACE, offload
from tests.simulation.loop import until
from tests.simulation.worker import Worker

EVERYTHING = offload()


def blobs_of(lab, instance_id):
    return [key for key in lab.store.target.blobs if key.split("/")[-3] == instance_id]


async def stall_of(lab, instance_id, within=3):
    await lab.reaches(instance_id, Status.STALLED, within)
    return (await lab.call("get", instance_id, True)).failureDetails


def swept(lab):
    return lab.app.metric("payload_sweeper_deleted_total")


@both_paths
@simulated()
async def test_a_missing_blob_stalls_only_its_workflow_which_resumes_by_itself(lab, fast_path):
    await lab.deploy(fast_path=fast_path, offload=EVERYTHING)
    await lab.begin("w", "approval", 0)
    lab.store.target.hidden.update(keys := blobs_of(lab, "w"))
    await lab.approve("w")
    stall = await stall_of(lab, "w")
    assert stall.errorType == "PAYLOAD_UNAVAILABLE"
    assert all(part in stall.errorMessage for part in (keys[0], "'blobs'", "NoSuchKey"))
    await lab.start("other", "chain", {"steps": 1})
    assert await lab.output("other", within=1) == ["0"]
    await asyncio.sleep(600)
    assert lab.kinds("w").count("executionStalled") == 1
    assert lab.app.metric("stalled_instances", reason="PAYLOAD_UNAVAILABLE") == 1
    lab.store.target.hidden.clear()
    assert await lab.output("w", within=31) == "yes"


@both_paths
@simulated()
async def test_a_result_that_cannot_be_offloaded_stalls_and_is_not_lost(lab, fast_path):
    [sidecar] = await lab.deploy(fast_path=fast_path, offload=EVERYTHING)
    await lab.begin("w", "chain", {"steps": 1, "seconds": 1})
    await lab.bodies_running(1)
    sidecar.blob_link.down = True
    assert (await stall_of(lab, "w")).errorType == "PAYLOAD_UNAVAILABLE"
    await asyncio.sleep(20)
    sidecar.blob_link.down = False
    assert await lab.output("w", within=10) == ["0"]
    assert lab.body_starts("w") == [1]


@both_paths
@simulated()
async def test_an_input_that_cannot_be_fetched_stalls_until_its_activity_is_sent(lab, fast_path):
    [sidecar] = await lab.deploy(fast_path=fast_path, offload=offload(threshold=25))
    sidecar.blob_link.refuses = lambda method, *_: method == "get"
    await lab.start("w", "chain", {"steps": 1, "label": "long", "seconds": 60})
    sidecar.blob_link.refuses = lambda method, key, *_: method == "get" and "/00000000-" not in key
    await until(lambda: "taskScheduled" in lab.kinds("w"), 5)
    assert (await stall_of(lab, "w")).errorType == "PAYLOAD_UNAVAILABLE"
    sidecar.blob_link.refuses = lambda *_: False
    await lab.reaches("w", Status.RUNNING, within=5)
    assert await lab.output("w", within=61) == ["long0"]


@simulated()
async def test_with_its_target_down_a_workflow_can_be_terminated_and_purged(lab):
    [sidecar] = await lab.deploy(offload=EVERYTHING)
    await lab.begin("w", "fan", {"steps": 20, "seconds": 1})
    sidecar.blob_link.down = True
    await stall_of(lab, "w")
    await lab.call("terminate", "w", None, True)
    assert await lab.call("purge", "w", True, False) == 1
    sidecar.kill()
    sidecar.start()
    await asyncio.sleep(100)
    sidecar.blob_link.down = False
    await until(lambda: not lab.store.target.blobs and not lab.store.rows, 31)
    assert swept(lab) == 0


@both_paths
@simulated()
async def test_a_blob_that_was_altered_fails_its_workflow(lab, fast_path):
    await lab.deploy(fast_path=fast_path, offload=EVERYTHING)
    await lab.begin("w", "approval", 0)
    lab.store.target.blobs[blobs_of(lab, "w")[0]] = b"1"
    await lab.approve("w")
    await lab.reaches("w", Status.FAILED, within=1)
    failure = (await lab.call("get", "w", True)).failureDetails
    assert (failure.errorType, "checksum" in failure.errorMessage) == ("PAYLOAD_CORRUPT", True)


@simulated()
async def test_a_crash_before_the_commit_leaves_an_orphan_until_the_grace_period_ends(lab):
    [sidecar] = await lab.deploy(offload=EVERYTHING)
    await lab.begin("w", "approval", 0)
    referenced = blobs_of(lab, "w")
    refuse_commits(sidecar, 1)
    raising = asyncio.ensure_future(lab.approve("w"))
    await until(lambda: blobs_of(lab, "w") != referenced, 1)
    sidecar.kill()
    await asyncio.gather(raising, return_exceptions=True)
    sidecar.start()
    await asyncio.sleep(GRACE - 5)
    assert len(blobs_of(lab, "w")) == len(referenced) + 1
    await until(lambda: blobs_of(lab, "w") == referenced, 15)
    await asyncio.sleep(1)
    assert swept(lab) == 1


@simulated()
async def test_the_sweeper_deletes_nothing_that_it_cannot_be_sure_of(lab):
    [sidecar] = await lab.deploy(offload=EVERYTHING)
    await lab.begin("damaged", "approval", 0)
    await lab.corrupt("damaged", put=((Section.HISTORY, 0, b"\x0f"),))
    root, blobs = blobs_of(lab, "damaged")[0].partition("damaged")[0], lab.store.target.blobs
    of_another_app = root.replace("/orders/", "/mailer/") + "w/e/1"
    blobs.update(dict.fromkeys((root + "notes.txt", root + "w/e/1/2", of_another_app), b""))
    kept = dict(blobs)
    blobs[root + "gone/e/1"] = b""
    sidecar.link.down = True
    await asyncio.sleep(GRACE + 10)
    assert len(blobs) == len(kept) + 1
    sidecar.link.down = False
    await asyncio.sleep(10)
    assert blobs == kept


@simulated()
async def test_a_blob_older_than_half_the_grace_period_is_not_committed(lab):
    [sidecar] = await lab.deploy(offload=EVERYTHING)
    await lab.begin("w", "approval", 0)
    sidecar.blob_link.on_request = lambda method: sidecar.process.pause()
    raising = asyncio.ensure_future(lab.approve("w"))
    await asyncio.sleep(GRACE * 0.6)
    sidecar.blob_link.on_request = None
    sidecar.process.resume()
    [refusal] = await asyncio.gather(raising, return_exceptions=True)
    assert "gracePeriod" in str(refusal)
    assert "w" not in lab.store.events


@simulated()
async def test_continue_as_new_and_id_reuse_and_retention_reclaim_blobs(lab):
    await lab.deploy(offload=EVERYTHING, retention=20)
    await lab.begin("w", "collector", [])
    for number in range(5):
        await lab.call("raise_event", "w", "item", str(number))
    await asyncio.sleep(3)
    assert {key.split("/")[-2] for key in blobs_of(lab, "w")} == {lab.store.last("w").execution_id}
    await lab.call("raise_event", "w", "item", '"last"')
    assert await lab.output("w", within=1) == list(range(5))
    await lab.begin("w", "chain", {"steps": 0})
    await asyncio.sleep(3)
    assert len(blobs_of(lab, "w")) == 2
    await until(lambda: not lab.store.target.blobs, 21)
    assert swept(lab) == 0


@simulated()
async def test_a_rerun_outlives_its_source(lab):
    [sidecar] = await lab.deploy(offload=EVERYTHING)
    await lab.start("source", "chain", {"steps": 2, "seconds": 2})
    await lab.output("source", within=6)
    request = pb.RerunWorkflowFromEventRequest(
        sourceInstanceID="source", eventID=2, newInstanceID="again"
    )
    await sidecar.call("rerun", request)
    await lab.call("purge", "source", True, False)
    await until(lambda: not blobs_of(lab, "source"), 1)
    await sidecar.stop()
    sidecar.start()
    assert await lab.output("again", within=10) == ["0", "1"]


@simulated()
async def test_a_parent_hears_of_a_child_whose_output_is_corrupt(lab):
    [sidecar] = await lab.deploy(offload=EVERYTHING)
    blobs = lab.store.target.blobs

    def alter_the_output(method, key="", *_):
        if method == "get" and lab.status("child") == Status.COMPLETED and "/child/" in key:
            blobs[key] = b"altered"

    sidecar.blob_link.refuses = alter_the_output
    await lab.start("w", "parent", {"steps": 1, "child_id": "child"})
    await lab.reaches("w", Status.FAILED, within=2)
    assert "checksum" in lab.store.last("w").output


@pytest.mark.parametrize(
    ("method", "owner", "child_is"),
    [
        ("put", "child", Status.PURGED),
        ("get", "child", Status.COMPLETED),
        ("put", "w", Status.COMPLETED),
    ],
    ids=["its input cannot be stored", "its output is missing", "its result cannot be stored"],
)
@simulated()
async def test_a_parent_stalls_over_its_childs_payload(lab, method, owner, child_is):
    [sidecar] = await lab.deploy(offload=EVERYTHING)
    sidecar.blob_link.refuses = lambda called, key="", *_: (
        called == method and f"/{owner}/" in key and lab.status("child") == child_is
    )
    await lab.start("w", "parent", {"steps": 1, "child_id": "child"})
    assert (await stall_of(lab, "w")).errorType == "PAYLOAD_UNAVAILABLE"
    sidecar.blob_link.refuses = lambda *_: False
    assert await lab.output("w", within=5) == ["0"]


@simulated(schedulers=1)
async def test_a_caller_stalls_over_the_blobs_of_the_app_that_runs_its_activity(lab):
    await lab.deploy()
    mailer = lab.world.app("mailer", offload=EVERYTHING).add_sidecar()
    await lab.world.ready()
    for failing in ("put", "get"):
        mailer.blob_link.refuses = lambda method, *_, failing=failing: method == failing
        await lab.start(failing, "chain", {"steps": 1, "app": "mailer"})
        assert (await stall_of(lab, failing, within=10)).errorType == "PAYLOAD_UNAVAILABLE"
        mailer.blob_link.refuses = lambda *_: False
        assert await lab.output(failing, within=5) == ["0"]


@simulated()
async def test_children_with_large_inputs_are_sent_a_few_at_a_time(lab, monkeypatch):
    monkeypatch.setattr(outbox_sender, "MAX_RESTORED_BYTES", 3)
    [sidecar] = await lab.deploy(offload=EVERYTHING)
    fetched, most = [], 0

    def watch(method, key="", *_):
        nonlocal most
        if method == "get" and "/w/" in key and lab.status("w") == Status.RUNNING:
            fetched.append(key)
            most = max(most, len(fetched) - (len(lab.store.rows) - 1))

    sidecar.blob_link.refuses = watch
    await lab.begin("w", "tree", {"children": 20})
    await until(lambda: len(lab.store.rows) == 21, 5)
    assert most == 3


@both_paths
@simulated()
async def test_a_stalled_workflow_resumes_although_the_state_store_failed_too(lab, fast_path):
    [sidecar] = await lab.deploy(fast_path=fast_path, offload=EVERYTHING)
    sidecar.blob_link.refuses = lambda method, *_: method == "get"
    await lab.start("w", "chain", {"steps": 0})
    await stall_of(lab, "w")
    sidecar.link.down, sidecar.blob_link.refuses = True, lambda *_: False
    await asyncio.sleep(100)
    sidecar.link.down = False
    assert await lab.output("w", within=65) == []


@simulated(schedulers=1)
async def test_a_corrupt_input_for_another_app_fails_its_workflow(lab):
    [sidecar] = await lab.deploy(offload=EVERYTHING)

    def alter_the_input(method, key="", *_):
        if method == "get" and lab.status("w") == Status.RUNNING:
            lab.store.target.blobs[key] = b"altered"

    sidecar.blob_link.refuses = alter_the_input
    await lab.start("w", "chain", {"steps": 1, "app": "mailer"})
    await lab.reaches("w", Status.FAILED, within=2)
    assert "checksum" in lab.store.last("w").output


@simulated()
async def test_propagated_history_outlives_the_parent_that_it_came_from(lab, monkeypatch):
    def propagating(response):
        for action in response.actions:
            for kind in ("createChildWorkflow", "scheduleTask"):
                if action.HasField(kind):
                    scope = pb.HISTORY_PROPAGATION_SCOPE_LINEAGE
                    getattr(action, kind).historyPropagationScope = scope
        return response

    received, run = [], Worker._run

    def noting(worker, stream, request, token):
        received.append(request.propagatedHistory)
        return run(worker, stream, request, token)

    monkeypatch.setattr(Worker, "_run", noting)
    [sidecar] = await lab.deploy(offload=EVERYTHING)
    sidecar.worker.meddle = propagating
    await lab.begin("w", "parent", {"steps": 2, "seconds": 5, "child_id": "child"})
    await lab.bodies_running(1)
    await lab.call("purge", "w", False, True)
    await until(lambda: not blobs_of(lab, "w"), 1)
    assert await lab.output("child", within=15) == ["0", "1"]
    of_parent, _ = received[-1].chunks
    started = pb.HistoryEvent.FromString(of_parent.rawEvents[1]).executionStarted
    assert '"child_id": "child"' in started.input.value
