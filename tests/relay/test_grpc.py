"""Every shape of gRPC call, through a sidecar and a daprd to an app that echoes."""

import json
import queue

import grpc
import pytest
from dapr.clients import DaprClient
from dapr.clients.exceptions import DaprGrpcError
from dapr.conf import settings
from dapr.proto.runtime.v1 import dapr_pb2_grpc, metadata_pb2, workflow_pb2
from google.rpc.error_details_pb2 import ErrorInfo
from grpc_status import rpc_status

from tests.support.hub import new_id, refused
from tests.support.raw_worker import RawWorker
from tests.support.waiting import TIMEOUT_SECONDS, eventually

TO_APP = (("dapr-app-id", "orders"),)


@pytest.fixture
def echo(over_grpc):
    def start(method, messages, metadata=(), timeout=TIMEOUT_SECONDS):
        method = over_grpc.hub.channel.stream_stream(f"/test.Echo/{method}")
        return method(iter(messages), metadata=(*TO_APP, *metadata), timeout=timeout)

    return start


@pytest.fixture
def sdk(over_grpc, monkeypatch):
    monkeypatch.setattr(settings, "DAPR_HTTP_PORT", over_grpc.sidecar.http_port)
    with DaprClient(over_grpc.sidecar.grpc_address, max_grpc_message_length=32 << 20) as client:
        yield client


def has_seen(echo, what):
    eventually(lambda: what in json.loads(next(echo("Seen", [b""]))))


def test_the_sdk_saves_and_reads_state_larger_than_the_sidecars_own_limit(sdk):
    sdk.save_state("statestore", "large", value := b"x" * (6 << 20))
    assert sdk.get_state("statestore", "large").data == value


def test_the_sdk_reads_a_rich_error(sdk):
    with pytest.raises(DaprGrpcError) as caught:
        sdk.get_state("missing", "key")
    assert caught.value.code().name == "INVALID_ARGUMENT"
    assert caught.value.error_code() == "DAPR_STATE_NOT_FOUND"


def test_the_sdk_receives_what_it_publishes(sdk):
    subscription = sdk.subscribe("pubsub", topic := new_id("topic"))
    try:
        sdk.publish_event("pubsub", topic, "shipped", data_content_type="text/plain")
        message = subscription.next_message()
        subscription.respond_success(message)
    finally:
        subscription.close()
    assert message.data() == "shipped"


@pytest.mark.parametrize(
    ("method", "sent", "received"),
    [
        ("Echo", [b"one"], [b"one"]),
        ("Echo", [b""], [b""]),
        ("Echo", [], []),
        ("Spell", [b"abc"], [b"a", b"b", b"c"]),
        ("Count", [b"x" * 100_000] * 100, [b"100"]),
    ],
    ids=["unary", "empty", "no message", "server stream", "client stream and half-close"],
)
def test_messages_and_trailers(echo, method, sent, received):
    call = echo(method, sent)
    assert list(call) == received
    assert dict(call.trailing_metadata())["x-count"] == str(len(sent))


def test_both_directions_stream_at_once(echo):
    outgoing = queue.Queue()
    call = echo("Echo", iter(outgoing.get, None))
    for message in (b"1", b"2", b"3"):
        outgoing.put(message)
        assert next(call) == message
    outgoing.put(None)
    assert list(call) == []


def test_metadata_goes_there_and_back(echo):
    sent = [("x-a", "1"), ("x-a", "2"), ("x-b-bin", b"\x00\xff"), ("x-large", "v" * 20_000)]
    call = echo("Echo", [b""], sent)
    assert list(call) == [b""]
    assert sorted(pair for pair in call.initial_metadata() if pair[0][:2] == "x-") == sent


@pytest.mark.parametrize("code", ["NOT_FOUND", "UNAVAILABLE", "CANCELLED", "DEADLINE_EXCEEDED"])
def test_an_error_follows_the_messages_before_it(echo, code):
    call = echo("Fail", [f"{code} 100% naïve\nwords".encode()])
    assert next(call) == b"before"
    with refused(code, "100% naïve\nwords"):
        next(call)
    (detail,) = rpc_status.from_call(call).details
    assert ErrorInfo.FromString(detail.value).reason == "AS_ASKED"


def test_the_deadline_is_passed_on_and_none_is_added(echo):
    assert 3000 < json.loads(next(echo("Deadline", [b""], timeout=3600))) < 3700
    assert json.loads(next(echo("Deadline", [b""], timeout=None))) is None
    with refused("DEADLINE_EXCEEDED"):
        next(echo("Hang", [b"late"], timeout=0.2))


def test_cancelling_reaches_the_app_and_frees_the_call(over_grpc, echo):
    call = echo("Hang", [b"by the caller"])
    has_seen(echo, "began by the caller")
    assert over_grpc.sidecar.metric("perdure_relay_open_calls") >= 1
    call.cancel()
    has_seen(echo, "cancelled by the caller")
    eventually(lambda: over_grpc.sidecar.metric("perdure_relay_open_calls") == 0)


def test_metadata_is_daprds_with_perdures_workers(over_grpc):
    stub = dapr_pb2_grpc.DaprStub(over_grpc.hub.channel)
    stub.SetMetadata(metadata_pb2.SetMetadataRequest(key="colour", value="red"))
    request = metadata_pb2.GetMetadataRequest()
    with grpc.insecure_channel(over_grpc.daprd.address) as direct:
        expected = dapr_pb2_grpc.DaprStub(direct).GetMetadata(request)
    # Perdure's definition of the message lacks this field.
    assert expected.HasField("app_connection_properties")
    assert expected.extended_metadata["colour"] == "red"
    expected.workflows.connected_workers = 1
    with RawWorker(over_grpc.sidecar.grpc_address):
        eventually(lambda: stub.GetMetadata(request) == expected)


def test_workflow_calls_are_never_relayed(over_grpc):
    stub = dapr_pb2_grpc.DaprStub(over_grpc.hub.channel)
    start = workflow_pb2.StartWorkflowRequest(instance_id=new_id(), workflow_name="order")
    stub.StartWorkflowBeta1(start, metadata=TO_APP, timeout=TIMEOUT_SECONDS)
    assert start.instance_id in over_grpc.hub.ids()
    over_grpc.hub.purge(start.instance_id, force=True)
    with refused("UNIMPLEMENTED", "Perdure does not have this workflow call"):
        over_grpc.hub.channel.unary_unary("/TaskHubSidecarService/Future")(b"", metadata=TO_APP)


@pytest.mark.parametrize("size", [0, 1 << 20])
def test_a_refusal_that_comes_before_the_request_is_read_keeps_its_code(over_grpc, size):
    with grpc.insecure_channel(over_grpc.daprd.address) as direct:
        expected = direct.unary_unary("/test.Nobody/Home").future(b"").code()
    method = over_grpc.hub.channel.unary_unary("/test.Nobody/Home")
    calls = [method.future(bytes(size), timeout=TIMEOUT_SECONDS) for _ in range(100)]
    assert {call.code() for call in calls} == {expected}
