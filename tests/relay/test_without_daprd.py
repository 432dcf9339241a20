"""A sidecar that has no daprd, or is pointed at the wrong part of Dapr."""

from concurrent.futures import ThreadPoolExecutor

import grpc

from tests.support.http import call
from tests.support.hub import only, refused
from tests.support.raw_worker import RawWorker, child
from tests.support.servers import HOST
from tests.support.sidecar import Sidecar

MCP = "dapr.internal.mcp.weather.ListTools"
SUBSCRIPTION = {
    "apiVersion": "dapr.io/v2alpha1",
    "kind": "Subscription",
    "metadata": {"name": "shipped"},
    "spec": {"pubsubname": "pubsub", "topic": "shipped"},
}


def test_what_needs_a_daprd_is_refused_with_the_remedy_and_shutdown_is_served(tmp_path):
    with Sidecar(tmp_path, components=[SUBSCRIPTION]) as sidecar:
        (warning,) = (line for line in sidecar.logs.splitlines() if "level=warn" in line)
        assert "shipped" in warning
        reply = call(sidecar.http_port, "POST", "/v1.0/publish/pubsub/shipped")
        assert "--daprd-grpc-address" in reply.body["message"]

        with RawWorker(sidecar.grpc_address) as worker:
            with refused("UNIMPLEMENTED", "--daprd-grpc-address"):
                worker.channel.unary_unary("/dapr.proto.runtime.v1.Dapr/SaveState")(b"")
            with refused("UNIMPLEMENTED", "run inside daprd itself"):
                worker.start(MCP)
            first = worker.begin()
            first.answer(child(1, name=MCP))
            (failed,) = only(worker.turn(first.instance_id).new, "childWorkflowInstanceFailed")
            assert "run inside daprd itself" in failed.failureDetails.errorMessage
            assert worker.ids() == [first.instance_id]

        assert call(sidecar.http_port, "POST", "/v1.0/shutdown") == (204, "")
        assert sidecar.wait() == 0
        assert "sidecar has stopped" in sidecar.logs


def test_a_scheduler_that_is_not_perdures_ends_the_sidecar(tmp_path):
    """Like Dapr's scheduler, this server has none of Perdure's methods."""
    with ThreadPoolExecutor(1) as threads:
        server = grpc.server(threads)
        address = f"{HOST}:{server.add_insecure_port(f'{HOST}:0')}"
        server.start()
        sidecar = Sidecar(tmp_path, flags=["--scheduler-host-address", address])
        try:
            sidecar.launch()
            assert sidecar.wait() == 1
        finally:
            sidecar.kill()
            server.stop(0).wait()
    assert f"Error: What answers at {address} is not a Perdure scheduler" in sidecar.logs
