from datetime import UTC, datetime

import pytest
from dapr.clients import DaprClient
from dapr.clients.exceptions import DaprGrpcError
from dapr.conf import settings
from dapr.proto.runtime.v1 import dapr_pb2_grpc
from dapr.proto.runtime.v1 import workflow_pb2 as api

from tests.support.hub import only, refused
from tests.support.raw_worker import finish
from tests.support.waiting import TIMEOUT_SECONDS


@pytest.fixture(params=["Beta1", "Alpha1"])
def dapr(request, hub):
    stub = dapr_pb2_grpc.DaprStub(hub.channel)

    def call(verb, **fields):
        message = getattr(api, f"{verb}WorkflowRequest")(workflow_component="dapr", **fields)
        return getattr(stub, f"{verb}Workflow{request.param}")(message, timeout=TIMEOUT_SECONDS)

    return call


def test_a_workflow_from_start_to_purge(dapr, worker):
    instance_id = dapr("Start", workflow_name="order", input=b"7").instance_id
    worker.turn(instance_id).answer()
    dapr("RaiseEvent", instance_id=instance_id, event_name="approved", event_data=b"true")
    turn = worker.turn(instance_id)
    assert only(turn.new, "eventRaised")[0].input.value == "true"
    turn.answer(finish(8))
    worker.finished(instance_id)

    found = dapr("Get", instance_id=instance_id)
    assert (found.workflow_name, found.runtime_status) == ("order", "COMPLETED")
    assert dict(found.properties) == {"dapr.workflow.input": "7", "dapr.workflow.output": "8"}
    dapr("Purge", instance_id=instance_id)
    assert dapr("Get", instance_id=instance_id) == api.GetWorkflowResponse(instance_id=instance_id)


def test_pause_resume_and_terminate(dapr, worker):
    turn = worker.begin()
    turn.answer()
    worker.reaches(turn.instance_id, "RUNNING")
    for verb, status in [
        ("Pause", "SUSPENDED"),
        ("Resume", "RUNNING"),
        ("Terminate", "TERMINATED"),
    ]:
        dapr(verb, instance_id=turn.instance_id)
        assert dapr("Get", instance_id=turn.instance_id).runtime_status == status


def test_a_start_time(dapr, hub):
    options = {"dapr.workflow.start_time": "2999-01-31T10:00:00.5+01:00"}
    dapr("Start", instance_id="later", workflow_name="order", options=options)
    start_at = hub.state("later").scheduledStartTimestamp.ToDatetime(UTC)
    assert start_at == datetime(2999, 1, 31, 9, 0, 0, 500_000, UTC)
    for text in ("tomorrow", "2999-01-31", "2999-01-31T10:00:00", "2999-13-01T10:00:00Z", "Z"):
        with refused("INVALID_ARGUMENT", "RFC 3339"):
            dapr("Start", workflow_name="order", options={"dapr.workflow.start_time": text})
    assert hub.ids() == ["later"]


def test_refusals(dapr):
    dapr("Start", instance_id="live", workflow_name="order")
    with refused("INTERNAL", "already exists"):
        dapr("Start", instance_id="live", workflow_name="order")
    with refused("INVALID_ARGUMENT", "letters, digits"):
        dapr("Start", instance_id="a b", workflow_name="order")
    with refused("INVALID_ARGUMENT", "UTF-8"):
        dapr("Start", workflow_name="order", input=b"\xff")
    with refused("RESOURCE_EXHAUSTED", "--max-body-size"):
        dapr("Start", workflow_name="order", input=b"1" * 70_000)
    with refused("INVALID_ARGUMENT", "No instance ID"):
        dapr("Get")
    with refused("NOT_FOUND", "unable to find workflow with the provided instance ID"):
        dapr("Terminate", instance_id="nobody")
    with refused("INTERNAL", "no such instance exists"):
        dapr("Pause", instance_id="nobody")
    with refused("UNAVAILABLE", "billing"):
        dapr("Get", instance_id="live", app_id="billing")


def test_the_stock_dapr_client(sidecar, monkeypatch):
    monkeypatch.setattr(settings, "DAPR_HTTP_ENDPOINT", sidecar.http_url)
    with DaprClient(sidecar.grpc_address) as client:
        client.set_metadata("owner", "payments")
        metadata = client.get_metadata()
        assert metadata.application_id == "orders"
        assert metadata.extended_metadata["owner"] == "payments"
        with pytest.raises(DaprGrpcError, match="Perdure runs only workflows") as caught:
            client.get_state("store", "key")
        assert caught.value.code().name == "UNIMPLEMENTED"
