"""The task hub's transport. What its calls mean is tested through the SDK."""

import grpc
import pytest
from dapr.ext.workflow._durabletask.internal import protos as pb

from tests.support.http import call
from tests.support.hub import Hub, refused
from tests.support.raw_worker import RawWorker, finish, task
from tests.support.sidecar import Sidecar
from tests.support.waiting import TIMEOUT_SECONDS, eventually


def test_refusals_keep_daprds_codes(hub):
    hub.start("order", instance_id="live")
    with refused("ALREADY_EXISTS", "an active workflow with ID 'live' already exists"):
        hub.start("order", instance_id="live")
    with refused("UNKNOWN", "no such instance exists"):
        hub.raise_event("nobody", "go")
    with refused("UNKNOWN", "orchestration has not yet completed"):
        hub.purge("live")
    with refused("NOT_FOUND", "not found"):
        hub.history("nobody")
    with refused("INVALID_ARGUMENT", "workflow name"):
        hub.start("")
    with refused("INVALID_ARGUMENT", "instance ID or a filter"):
        hub.purge()
    with refused("RESOURCE_EXHAUSTED", "--max-body-size"):
        hub.start("order", "x" * 70_000)
    with refused("UNAVAILABLE", "billing"):
        hub.terminate("live", router=pb.TaskRouter(targetAppID="billing"))
    assert (hub.ids(), hub.status("live")) == (["live"], "PENDING")


def test_a_long_message_does_not_cost_the_caller_its_code(hub):
    with refused("UNKNOWN", "no such instance exists"):
        hub.raise_event("\x85" * 512, "go")
    with pytest.raises(grpc.RpcError) as caught:
        hub.history("é" * 20_000)
    assert caught.value.code().name in ("NOT_FOUND", "INVALID_ARGUMENT")


def test_bytes_that_are_no_request(hub):
    start = hub.channel.unary_unary("/TaskHubSidecarService/StartInstance")
    for data in (b"\xff\xff\xff", b"\x0a\x01\xff"):
        with refused("INVALID_ARGUMENT", "not a valid CreateInstanceRequest"):
            start(data, timeout=TIMEOUT_SECONDS)


def test_an_unknown_method(hub):
    with refused("UNIMPLEMENTED", "RewindInstance is not served"):
        hub.channel.unary_unary("/TaskHubSidecarService/RewindInstance")(
            b"", timeout=TIMEOUT_SECONDS
        )


def test_a_start_is_acknowledged_ahead_of_its_deadline_when_the_worker_is_slow(sidecar, http):
    with RawWorker(sidecar.grpc_address) as worker:
        eventually(lambda: http("GET", "/v1.0/metadata").body["workflows"])
        request = pb.CreateInstanceRequest(instanceId="slow", name="order")
        assert worker.stub.StartInstance(request, timeout=7).instanceId == "slow"
        assert worker.status("slow") == "PENDING"


@pytest.mark.parametrize("method", ["CompleteWorkflowTask", "CompleteOrchestratorTask"])
def test_either_name_completes_a_turn(worker, method):
    turn = worker.begin()
    turn.answer(finish("done"), method=method)
    assert worker.output(turn.instance_id) == "done"


def test_an_answer_past_grpcs_default_limit_is_received(worker):
    """The Python SDK takes RESOURCE_EXHAUSTED for an order to fail the workflow."""
    worker.begin().answer(task(1))
    activity = worker.activity()
    activity.answer("x" * (5 << 20))
    state = worker.reaches(activity.instance_id, "STALLED")
    assert state.failureDetails.errorType == "PAYLOAD_SIZE_EXCEEDED"


def test_a_burst_of_calls_is_queued_and_not_shed(hub):
    answer = pb.ActivityResponse(instanceId="nobody", taskId=1)
    calls = [
        hub.stub.CompleteActivityTask.future(answer, timeout=TIMEOUT_SECONDS) for _ in range(4000)
    ]
    assert {call.code().name for call in calls} == {"OK"}


def test_a_worker_that_stops_reading_loses_its_items(tmp_path):
    small_window = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
    with (
        Sidecar(tmp_path, fast_path=True) as sidecar,
        Hub(sidecar.grpc_address, small_window) as hub,
    ):

        def workers():
            metadata = call(sidecar.http_port, "GET", "/v1.0/metadata").body
            return metadata["workflows"].get("connectedWorkers", 0)

        instance_id = hub.start("order", "x" * (2 << 20))
        unread = hub.stub.GetWorkItems(pb.GetWorkItemsRequest())
        eventually(lambda: workers() == 1)
        eventually(lambda: workers() == 0)
        with RawWorker(sidecar.grpc_address) as worker:
            worker.turn(instance_id).answer(finish("done"))
            assert worker.output(instance_id) == "done"
        with refused("UNAVAILABLE", "read nothing"):
            list(unread)
        assert "dropping a worker that stopped reading" in sidecar.logs
        assert "level=error" not in sidecar.logs
