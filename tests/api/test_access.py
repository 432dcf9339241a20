import pytest
from dapr.clients import DaprClient
from dapr.conf import settings
from dapr.ext.workflow._durabletask.internal import protos as pb
from google.protobuf.empty_pb2 import Empty

from tests.support.http import call
from tests.support.hub import Hub, refused
from tests.support.sdk import Client
from tests.support.servers import free_port
from tests.support.sidecar import Sidecar
from tests.support.waiting import TIMEOUT_SECONDS

TOKEN = "s3cret-t0ken"
START = "/v1.0/workflows/dapr/order/start"


def dapr_call(hub, method, **options):
    path = f"/dapr.proto.runtime.v1.Dapr/{method}"
    return hub.channel.unary_unary(path)(b"\x0a\x01a", timeout=TIMEOUT_SECONDS, **options)


def rule(name, version, protocol):
    return {"name": name, "version": version, "protocol": protocol}


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    sidecar = Sidecar(tmp_path_factory.mktemp("token"), env={"DAPR_API_TOKEN": TOKEN})
    sidecar.public_port = free_port()
    sidecar.flags = ["--dapr-public-port", sidecar.public_port, "--log-level", "debug"]
    with sidecar:
        yield sidecar
    assert TOKEN not in sidecar.logs


@pytest.mark.parametrize("token", [None, "", "wrong", TOKEN[:-1], TOKEN + "x", TOKEN.upper()])
def test_calls_without_the_token_are_refused(guarded, token):
    headers = {} if token is None else {"dapr-api-token": token}
    for route in (f"POST {START}", "GET /v1.0/metadata", "POST /v1.0/healthz", "GET /nowhere"):
        reply = call(guarded.http_port, *route.split(), headers=headers)
        assert reply.refusal == (401, "ERR_UNAUTHENTICATED")
    metadata = list(headers.items())
    with Hub(guarded.grpc_address) as hub:
        with refused("UNAUTHENTICATED", "invalid api token"):
            hub.stub.Hello(Empty(), metadata=metadata, timeout=TIMEOUT_SECONDS)
        with refused("UNAUTHENTICATED"):
            next(hub.stub.GetWorkItems(pb.GetWorkItemsRequest(), metadata=metadata))
        with refused("UNAUTHENTICATED"):
            dapr_call(hub, "GetMetadata", metadata=metadata)


def test_a_header_that_is_not_text_is_just_a_wrong_token(guarded):
    assert call(guarded.http_port, "POST", START, headers={"dapr-api-token": b"\xff"}).status == 401


def test_health_is_open_to_probes(guarded):
    for port in (guarded.http_port, guarded.public_port):
        assert call(port, "GET", "/v1.0/healthz").status == 204
        assert call(port, "GET", "/v1.0/healthz/outbound").status == 204


def test_the_public_port_changes_nothing(guarded):
    port, headers = guarded.public_port, {"Dapr-Api-Token": TOKEN}
    assert call(port, "GET", "/v1.0/metadata").status == 401
    assert call(port, "GET", "/v1.0/metadata", headers=headers).body["id"] == "orders"
    assert call(port, "POST", START, headers=headers).status == 404
    assert call(port, "PUT", "/v1.0/metadata/key", headers=headers).status == 404
    assert call(guarded.http_port, "POST", START, headers=headers).status == 202


def test_the_stock_sdk_presents_the_token(guarded, monkeypatch):
    monkeypatch.setattr(settings, "DAPR_API_TOKEN", TOKEN)
    monkeypatch.setattr(settings, "DAPR_HTTP_ENDPOINT", guarded.http_url)
    with DaprClient(guarded.grpc_address) as client:
        assert client.get_metadata().application_id == "orders"
    with Client(guarded.grpc_address) as client:
        assert client.status(client.start("order")) == "PENDING"


def test_denied_apis(tmp_path):
    denied = [rule("workflows", "v1.0", "http"), rule("workflows", "v1alpha1", "grpc")]
    with Sidecar(tmp_path, spec={"api": {"denied": denied}}) as s, Hub(s.grpc_address) as hub:
        assert call(s.http_port, "POST", START).refusal == (404, "ERR_API_NOT_ALLOWED")
        with refused("UNIMPLEMENTED", "requested endpoint is not available"):
            dapr_call(hub, "GetWorkflowAlpha1")
        assert hub.ids() == []
        assert call(s.http_port, "POST", START.replace("v1.0", "v1.0-beta1")).status == 202
        assert dapr_call(hub, "GetWorkflowBeta1")
        assert dapr_call(hub, "GetMetadata")


def test_allowed_apis(tmp_path):
    allowed = [rule("workflows", "v1beta1", "http"), rule("metadata", "v1", "grpc")]
    with Sidecar(tmp_path, spec={"api": {"allowed": allowed}}) as s, Hub(s.grpc_address) as hub:
        assert call(s.http_port, "POST", START.replace("v1.0", "v1.0-beta1")).status == 202
        assert call(s.http_port, "GET", "/v1.0/healthz").status == 204
        for route in (f"POST {START}", "GET /v1.0/metadata", "PUT /v1.0/metadata/key"):
            assert call(s.http_port, *route.split()).refusal == (404, "ERR_API_NOT_ALLOWED")
        assert dapr_call(hub, "GetMetadata")
        with refused("UNIMPLEMENTED", "requested endpoint is not available"):
            dapr_call(hub, "GetWorkflowBeta1")
        assert len(hub.ids()) == 1  # As in daprd, the rules leave the task hub alone.
