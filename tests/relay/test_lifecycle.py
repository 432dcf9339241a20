"""What a sidecar does as its daprd starts, fails and stops."""

import queue
import socket

import grpc
from dapr.proto.runtime.v1.dapr_pb2_grpc import DaprStub
from dapr.proto.runtime.v1.pubsub_pb2 import SubscribeTopicEventsRequestAlpha1 as Subscribe

from tests.support.daprd import STAND_IN
from tests.support.http import call
from tests.support.hub import kinds, refused
from tests.support.raw_worker import RawWorker, finish, task
from tests.support.servers import HOST, free_port
from tests.support.waiting import TIMEOUT_SECONDS, eventually

DAPR = "/dapr.proto.runtime.v1.Dapr/"
STATE = "/v1.0/state/statestore/key"


def test_workflows_go_on_while_daprd_is_away(pair):
    public_port = free_port()
    both = pair(flags=[f"--dapr-public-port={public_port}"])
    get_metadata = both.hub.channel.unary_unary(DAPR + "GetMetadata")
    eventually(lambda: get_metadata.future(b"").code() is grpc.StatusCode.OK)
    outgoing = queue.Queue()
    outgoing.put(Subscribe(initial_request={"pubsub_name": "pubsub", "topic": "shipped"}))
    subscription = DaprStub(both.hub.channel).SubscribeTopicEventsAlpha1(iter(outgoing.get, None))
    next(subscription)

    both.daprd.kill()
    with refused("UNAVAILABLE"):
        next(subscription)
    outgoing.put(None)
    with refused("UNAVAILABLE", f"daprd, which does not answer at {both.daprd.address}"):
        get_metadata(b"", timeout=TIMEOUT_SECONDS)
    for path in (STATE, "/v1.0/metadata", "/v1.0/healthz", "/v1.0/healthz/outbound"):
        assert both.http("GET", path).refusal == (503, "ERR_DAPRD_UNAVAILABLE")
    assert call(public_port, "GET", "/v1.0/healthz").status == 204
    assert both.sidecar.metric("perdure_relay_call_count", protocol="http", outcome="unavailable")
    with RawWorker(both.sidecar.grpc_address) as worker:
        turn = worker.begin()
        turn.answer(finish())
        path = f"/v1.0/workflows/dapr/{turn.instance_id}"
        eventually(lambda: both.http("GET", path).body["runtimeStatus"] == "COMPLETED")
    eventually(lambda: "daprd does not answer at" in both.sidecar.logs)

    both.daprd.start()
    assert both.http("GET", STATE).status == 204
    eventually(lambda: get_metadata.future(b"").code() is grpc.StatusCode.OK)
    eventually(lambda: "no longer holds" in both.sidecar.logs)

    assert both.sidecar.stop() == 0
    assert call(both.daprd.http_port, "GET", STATE).status == 204


def test_health_and_the_token_are_shared_and_a_forced_shutdown_ends_both(pair):
    app_port, token = free_port(), {"dapr-api-token": "secret"}
    flags = ["--dapr-graceful-shutdown-seconds=600"]
    both = pair(token="secret", daprd_flags=[f"--app-port={app_port}"], flags=flags)
    assert both.http("GET", "/v1.0/healthz/outbound").status == 204
    assert both.http("GET", "/v1.0/healthz").refusal == (500, "ERR_HEALTH_NOT_READY")

    assert both.http("GET", STATE).status == 401
    assert both.http("GET", STATE, headers=token).status == 204
    assert both.http("POST", "/v1.0/shutdown").status == 401
    get_metadata = both.hub.channel.unary_unary(DAPR + "GetMetadata")
    with refused("UNAUTHENTICATED"):
        get_metadata(b"")
    metadata = list(token.items())
    eventually(lambda: get_metadata.future(b"", metadata=metadata).code() is grpc.StatusCode.OK)

    with socket.create_server((HOST, app_port)):
        both.hub.channel.unary_unary(DAPR + "Shutdown")(
            b"", metadata=[*metadata, ("dapr-force-shutdown", "TRUE")]
        )
        assert both.sidecar.wait() == 0
        assert eventually(lambda: both.daprd.exit_status) == 1
    assert "sidecar is stopping" not in both.sidecar.logs


def test_a_shutdown_drains_perdure_before_it_ends_daprd(pair):
    both = pair(flags=["--dapr-graceful-shutdown-seconds=600"])
    with RawWorker(both.sidecar.grpc_address) as worker:
        worker.begin().answer(task(1))
        activity = worker.activity()
        assert both.http("POST", "/v1.0/shutdown") == (204, "")
        eventually(lambda: both.http("GET", "/v1.0/healthz").status == 500)
        assert both.http("GET", "/v1.0/healthz/outbound").status == 204
        # Neither a repeat nor a supervisor's first signal cuts the drain short.
        assert both.http("POST", "/v1.0/shutdown") == (204, "")
        both.sidecar._process.terminate()
        assert both.http("GET", STATE).status == 204
        activity.answer("paid")
        assert both.sidecar.wait() == 0
    eventually(lambda: both.daprd.exit_status == 0)

    both.daprd.start()
    with RawWorker(both.sidecar.start().grpc_address) as worker:
        assert "taskCompleted" in kinds(worker.turn(activity.instance_id).new)


def test_a_worker_that_reaches_daprd_is_reported(pair):
    both = pair(STAND_IN)  # The real one takes workers only if it has Dapr's control plane.
    with RawWorker(both.daprd.address):
        eventually(lambda: "A workflow worker has connected to daprd" in both.sidecar.logs)
