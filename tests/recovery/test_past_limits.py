"""What was stored before a limit existed still runs, and a listing is bounded."""

from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core import limits
from perdure_sidecar.core.records import Status
from tests.recovery.lab import both_paths, simulated
from tests.simulation.clients import request


@both_paths
@simulated()
async def test_an_instance_stored_with_a_long_execution_id_runs_and_can_be_ended(lab, fast_path):
    await lab.deploy(fast_path=fast_path)
    for instance_id, seconds in (("runs", 5), ("ended", 10**6)):
        start = pb.ExecutionStartedEvent(name="sleeper", input=request("", "", seconds).input)
        start.workflowInstance.executionId.value = instance_id + "e" * 17_000
        await lab.plant(instance_id, st.Command(start=st.Start(event=start)))
    await lab.start("bystander", "sleeper", 5)

    assert await lab.output("bystander", within=10) == "after"
    assert await lab.output("runs", within=600) == "after"
    await lab.call("terminate", "ended", None, True)
    assert lab.status("ended") == Status.TERMINATED
    assert await lab.call("purge", "ended", True, False) == 1


@simulated()
async def test_a_listing_ends_its_page_once_that_is_large(lab, monkeypatch):
    await lab.deploy()
    monkeypatch.setattr("perdure_sidecar.runtime.commands.client.PAGE", 2)
    monkeypatch.setattr(limits, "MAX_LISTED_ID_BYTES", 3)
    for instance_id in "abcde":
        await lab.start(instance_id, "approval", 0)
    workflows = lab.app.sidecars[0].engine.workflows()

    for page_size in (None, 2**32 - 1):
        ids, token = await workflows.list_ids(page_size, None)
        assert ids == list("abcd")
        assert await workflows.list_ids(page_size, token) == (["e"], None)
