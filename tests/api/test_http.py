import gzip
import socket
import uuid
from datetime import UTC, datetime
from importlib.metadata import version
from urllib.parse import quote

import pytest
from dapr.ext.workflow._durabletask.internal import protos as pb
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from tests.support.http import call
from tests.support.hub import only
from tests.support.raw_worker import finish, task
from tests.support.servers import HOST
from tests.support.waiting import TIMEOUT_SECONDS

W = "/v1.0/workflows/dapr"
LIMIT = 64 << 10


def exchange(sidecar, data):
    """Sends bytes that an HTTP client would not, and returns the start of the reply."""
    with socket.create_connection((HOST, sidecar.http_port), timeout=TIMEOUT_SECONDS) as connection:
        connection.sendall(data)
        return connection.recv(4096)


@pytest.mark.parametrize("prefix", ["v1.0", "v1.0-beta1", "v1.0-alpha1"])
def test_a_workflow_from_start_to_purge(http, worker, prefix):
    base = f"/{prefix}/workflows/anything"
    before = datetime.now(UTC)
    started = http("POST", f"{base}/order/start?instanceID=order-1", '{"é": 1}'.encode())
    assert started == (202, {"instanceID": "order-1"})
    turn = worker.turn("order-1")
    assert only(turn.new, "executionStarted")[0].input.value == '{"é": 1}'
    turn.answer(customStatus={"value": '"waiting"'})
    worker.reaches("order-1", "RUNNING")

    assert http("POST", f"{base}/order-1/raiseEvent/approved", "true") == (202, {})
    turn = worker.turn("order-1")
    assert [(e.name, e.input.value) for e in only(turn.new, "eventRaised")] == [
        ("approved", "true")
    ]
    turn.answer(finish("shipped"), customStatus={"value": '"done"'})
    worker.finished("order-1")

    status, body = http("GET", f"{base}/order-1")
    created, updated = (datetime.fromisoformat(body.pop(k)) for k in ("createdAt", "lastUpdatedAt"))
    assert before <= created <= updated <= datetime.now(UTC)
    assert status == 200
    assert body == {
        "instanceID": "order-1",
        "workflowName": "order",
        "runtimeStatus": "COMPLETED",
        "properties": {
            "dapr.workflow.input": '{"é": 1}',
            "dapr.workflow.output": '"shipped"',
            "dapr.workflow.custom_status": '"done"',
        },
    }
    assert http("POST", f"{base}/order-1/purge") == (202, {})
    assert http("GET", f"{base}/order-1").status == 404


def test_pause_resume_and_terminate(http, worker):
    turn = worker.begin()
    turn.answer()
    path = f"{W}/{turn.instance_id}"
    worker.reaches(turn.instance_id, "RUNNING")
    steps = [("pause", "SUSPENDED"), ("resume", "RUNNING"), ("terminate", "TERMINATED")]
    for action, status in steps:
        assert http("POST", f"{path}/{action}") == (202, {})
        assert http("GET", path).body["runtimeStatus"] == status


def test_terminate_and_purge_reach_children(http, worker):
    parent = worker.begin()
    child = pb.CreateChildWorkflowAction(instanceId="child", name="child")
    parent.answer(pb.WorkflowAction(id=1, createChildWorkflow=child))
    worker.turn("child").answer()
    http("POST", f"{W}/{parent.instance_id}/terminate")
    worker.reaches("child", "TERMINATED")
    assert http("POST", f"{W}/{parent.instance_id}/purge") == (202, {})
    assert worker.ids() == []


def test_a_failure_is_shown_in_place_of_the_output(http, worker):
    turn = worker.begin()
    failure = {"errorType": "Oops", "errorMessage": "no stock", "stackTrace": {"value": "line 1"}}
    turn.answer(finish("ignored", "FAILED", failureDetails=failure))
    worker.finished(turn.instance_id)
    body = http("GET", f"{W}/{turn.instance_id}").body
    assert body["runtimeStatus"] == "FAILED"
    assert body["properties"] == {
        "dapr.workflow.failure.error_type": "Oops",
        "dapr.workflow.failure.error_message": "no stock",
        "dapr.workflow.failure.stack_trace": "line 1",
    }


def test_a_stall_is_shown_as_unknown(http, worker):
    turn = worker.begin()
    turn.answer(pb.WorkflowAction(id=1, workflowVersionNotAvailable={}))
    worker.reaches(turn.instance_id, "STALLED")
    assert http("GET", f"{W}/{turn.instance_id}").body["runtimeStatus"] == "UNKNOWN"


def test_an_empty_body_is_no_payload(http, worker):
    instance_id = http("POST", f"{W}/order/start").body["instanceID"]
    assert uuid.UUID(instance_id).version == 4
    turn = worker.turn(instance_id)
    assert not only(turn.new, "executionStarted")[0].HasField("input")
    turn.answer(task(1))
    worker.activity()
    http("POST", f"{W}/{instance_id}/raiseEvent/go")
    assert not only(worker.turn(instance_id).new, "eventRaised")[0].HasField("input")


@pytest.mark.parametrize(
    ("call_", "status", "code", "text"),
    [
        ("GET /nobody", 404, "ERR_INSTANCE_ID_NOT_FOUND", "unable to find workflow with the"),
        ("POST /nobody/terminate", 404, "ERR_INSTANCE_ID_NOT_FOUND", "instance ID: nobody"),
        ("POST /nobody/purge", 404, "ERR_INSTANCE_ID_NOT_FOUND", "instance ID: nobody"),
        ("POST /nobody/pause", 500, "ERR_PAUSE_WORKFLOW", "no such instance exists"),
        ("POST /nobody/resume", 500, "ERR_RESUME_WORKFLOW", "no such instance exists"),
        ("POST /nobody/raiseEvent/e", 500, "ERR_RAISE_EVENT_WORKFLOW", "no such instance exists"),
        ("POST /live/purge", 500, "ERR_PURGE_WORKFLOW", "has not yet completed"),
        ("POST /w/start?instanceID=live", 500, "ERR_START_WORKFLOW", "already exists"),
        ("POST /w/start?instanceID=" + "x" * 65, 400, "ERR_INSTANCE_ID_TOO_LONG", "64"),
        ("POST /w/start?instanceID=" + "%C3%A9" * 33, 400, "ERR_INSTANCE_ID_TOO_LONG", "66 bytes"),
        ("POST /w/start?instanceID=a:b", 400, "ERR_INSTANCE_ID_INVALID", "'a:b'"),
        ("POST /w/start?instanceID=a%0A", 400, "ERR_INSTANCE_ID_INVALID", "letters, digits"),
        ("POST /w/start?instanceID=%FF", 400, "ERR_MALFORMED_REQUEST", "UTF-8"),
        ("GET /%FF", 400, "ERR_MALFORMED_REQUEST", "UTF-8"),
        ("POST //start", 400, "ERR_WORKFLOW_NAME_MISSING", "name"),
        ("POST //pause", 400, "ERR_INSTANCE_ID_PROVIDED_MISSING", "instance ID"),
        ("GET /", 400, "ERR_INSTANCE_ID_PROVIDED_MISSING", "instance ID"),
        ("POST /live/raiseEvent/", 400, "ERR_WORKFLOW_EVENT_NAME_MISSING", "event name"),
        ("GET /live?appID=a.b", 400, "ERR_WORKFLOW_APP_ID_INVALID", "'a.b'"),
        ("POST /live/terminate?appID=billing", 503, "ERR_TERMINATE_WORKFLOW", "billing"),
        ("GET /live/terminate", 405, "ERR_METHOD_NOT_ALLOWED", "POST"),
        ("POST /live/rewind", 404, "ERR_NOT_FOUND", "no such route"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_refusals_change_nothing(http, hub, call_, status, code, text):
    hub.start("order", instance_id="live")
    method, path = call_.split()
    reply = http(method, W + path)
    assert reply.refusal == (status, code)
    assert text in reply.body["message"]
    assert (hub.ids(), hub.status("live")) == (["live"], "PENDING")


@pytest.mark.parametrize("instance_id", ["x" * 64, "注文_1-é"])
def test_ids_that_a_start_accepts(http, instance_id):
    reply = http("POST", f"{W}/order/start?appID=orders&instanceID={quote(instance_id)}")
    assert reply == (202, {"instanceID": instance_id})


@settings(
    derandomize=True,
    deadline=None,
    max_examples=15,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(st.text(min_size=1) | st.text("%2Ff5/{}+ ?#.:;\\\n", min_size=1))
@example("parent:0001")
@example("%2F")
@example("..")
@example("é" * 512)
def test_any_id_survives_the_url(http, hub, instance_id):
    hub.start("order", instance_id=instance_id)
    path = f"{W}/{quote(instance_id, safe='')}"
    assert http("GET", path).body["instanceID"] == instance_id
    assert http("POST", f"{path}/terminate").status == 202
    assert http("POST", f"{path}/purge").status == 202


def test_names_survive_the_url(http, worker):
    name = "a/b {c}+%20é"
    http("POST", f"{W}/{quote(name, safe='')}/start?instanceID=one")
    turn = worker.turn("one")
    assert only(turn.new, "executionStarted")[0].name == name
    turn.answer()
    http("POST", f"{W}/one/raiseEvent/{quote(name, safe='')}")
    assert only(worker.turn("one").new, "eventRaised")[0].name == name


def test_a_body_has_to_be_text(http, hub):
    hub.start("order", instance_id="live")
    for method, path in [
        ("POST", f"{W}/order/start"),
        ("POST", f"{W}/live/raiseEvent/e"),
        ("PUT", "/v1.0/metadata/key"),
    ]:
        assert http(method, path, b'"caf\xe9"').refusal == (400, "ERR_MALFORMED_REQUEST")
    assert hub.ids() == ["live"]


def test_a_large_body_is_refused_before_it_is_sent(sidecar):
    head = f"POST {W}/order/start HTTP/1.1\r\nHost: x\r\nContent-Length: {10**10}\r\n\r\n"
    assert exchange(sidecar, head.encode()).startswith(b"HTTP/1.1 413")


def test_the_body_limit_holds_however_the_body_is_sent(http, hub):
    large, path = b"1" * (LIMIT + 1), f"{W}/order/start"
    for reply in (
        http("POST", path, large),
        http("POST", path, iter([large])),
        http("POST", path, gzip.compress(large), {"Content-Encoding": "gzip"}),
        http("POST", path, large[1:]),
    ):
        assert reply.status == 413
        assert "--max-body-size" in reply.body["message"]
    assert hub.ids() == []
    assert http("POST", path, large[200:]).status == 202


def test_a_malformed_request_is_refused_and_not_logged(sidecar, http, hub):
    assert b" 400 " in exchange(sidecar, b"GET / HTTP/1.1\r\nhunter2 hunter2\r\n\r\n")
    assert b" 400 " in exchange(
        sidecar, f"GET {W}/\xff HTTP/1.1\r\nHost: x\r\n\r\n".encode("latin1")
    )
    assert http("POST", f"{W}/order/start", b"hunter2", {"Content-Encoding": "gzip"}).status == 400
    assert hub.ids() == []
    assert "hunter2" not in sidecar.logs


@pytest.mark.parametrize(
    "route", ["POST /v1.0/state/store", "GET /v1.0/secrets/a/b", "POST /v1.0-alpha1/jobs/nightly"]
)
def test_other_building_blocks_are_refused_by_name(http, route):
    reply = http(*route.split())
    assert reply.refusal == (501, "ERR_API_UNIMPLEMENTED")
    assert "Perdure runs only workflows" in reply.body["message"]


def test_health_needs_no_worker(http):
    assert http("GET", "/v1.0/healthz") == (204, "")
    assert http("GET", "/v1.0/healthz/outbound") == (204, "")
    assert http("GET", "/v1.0/healthz?appid=orders") == (204, "")
    assert http("GET", "/v1.0/healthz?appid=x").refusal == (500, "ERR_HEALTH_APPID_NOT_MATCH")


def test_metadata(sidecar, http, worker):
    assert http("PUT", "/v1.0/metadata/build%20id", "41") == (204, "")
    status, body = http("GET", "/v1.0/metadata")
    assert status == 200
    assert body.pop("extended")["build id"] == "41"
    assert body.pop("enabledFeatures", None) == (
        ["WorkflowsFastPath"] if sidecar.fast_path else None
    )
    assert body == {
        "id": "orders",
        "runtimeVersion": version("perdure"),
        "actorRuntime": {"runtimeStatus": "RUNNING", "hostReady": True},
        "workflows": {"connectedWorkers": 1},
    }


def test_metadata_attributes_are_bounded(http):
    replies = [http("PUT", f"/v1.0/metadata/large-{n}", "x" * LIMIT) for n in range(16)]
    assert [reply.status for reply in replies] == [204] * 15 + [413]
    for n in range(15):
        assert http("PUT", f"/v1.0/metadata/large-{n}", "").status == 204
    assert "large-15" not in http("GET", "/v1.0/metadata").body["extended"]


@pytest.mark.parametrize("path", ["/", "/metrics", "/any/thing"])
def test_metrics_are_served_on_any_path(sidecar, path):
    status, text = call(sidecar.metrics_port, "GET", path)
    assert status == 200
    assert 'app_id="orders",namespace="default",status="janitor_recovered"} 0' in text
    assert "\nprocess_resident_memory_bytes " in text
