"""`workflowPolicies`, from a Configuration file to the stock SDK, the APIs and the CLI."""

from functools import partial

import pytest

from perdure.wire import dapr_api_pb2 as api
from tests.support.app import probe
from tests.support.deployment import LAYOUTS
from tests.support.http import call
from tests.support.hub import new_id, refused
from tests.support.operating import Commands
from tests.support.scale import sized
from tests.support.waiting import eventually

POLICIES = [
    {"name": "wai*", "maxRunning": 2},
    {"name": "call", "idReuse": "reject"},
    {"name": "sleep", "timeout": "300ms"},
    {"name": "fail", "retention": {"failed": "0s"}},
]


@pytest.fixture(params=sized(usual=["fast", "cluster-default"], full=LAYOUTS))
def layout(request, pool):
    return request.param


@pytest.fixture
def deployment(shared):
    return shared("policies", workflow={"workflowPolicies": POLICIES})


@pytest.fixture
def cli(deployment):
    return Commands(deployment.sidecars[-1])


def test_those_past_max_running_wait_for_a_slot_or_an_edit(deployment, sync_client, cli):
    client = sync_client
    running = [client.start("wait") for _ in range(2)]
    for instance_id in running:
        client.reaches(instance_id, "RUNNING")
    third, fourth = client.start("wait"), client.start("wait")
    eventually(lambda: "Ahead of it: 1." in cli.json("explain", fourth)["waits"][0]["detail"])
    assert "Waiting for a slot under maxRunning" in cli("explain", fourth).stdout
    client.raise_workflow_event(running[0], "go")
    client.reaches(third, "RUNNING")
    assert client.status(fourth) == "PENDING"
    for sidecar in deployment.sidecars:
        raised = [{"name": "wai*", "maxRunning": 3}, *POLICIES[1:]]
        sidecar.reconfigure(workflow={"workflowPolicies": raised})
    client.reaches(fourth, "RUNNING")


def test_a_timeout_and_a_retention_go_by_name(sync_client, cli):
    client, child = sync_client, new_id()
    failed = client.start("fail", "x")
    told = client.run("parent", {"workflow": "sleep", "input": 3600, "instance_id": child})
    assert told["failed"] == "WorkflowTimeout"
    state = client.finished(child)
    assert state.runtime_status.name == "TERMINATED"
    assert "its timeout of 0.3s" in state.failure_details.message
    assert "terminated by its timeout" in cli("explain", child).stdout
    client.reaches(failed, None)


def test_three_starts_of_one_payment_charge_once(deployment, sync_client, cli):
    client, pay = sync_client, new_id("pay")
    post = partial(call, deployment.sidecars[0].http_port, "POST")
    client.run("call", ["repeat", "charge"], instance_id=pay)
    with refused("ALREADY_EXISTS", "idReuse: reject"):
        client.start("call", ["repeat", "charge"], instance_id=pay)
    answer = post(f"/v1.0/workflows/dapr/call/start?instanceID={pay}")
    assert answer.body["errorCode"] == "ERR_START_WORKFLOW"
    assert "already exists" in answer.body["message"]
    assert "already exists" in cli("run", "call", "-i", pay, status=1).output
    told = client.run("parent", {"workflow": "call", "instance_id": pay})
    assert told["failed"] == "WorkflowInstanceAlreadyExists"
    assert probe.inputs(pay) == ["charge"]


def test_one_start_can_refuse_a_finished_id(deployment, sync_client, hub, cli):
    once, post = new_id(), partial(call, deployment.sidecars[0].http_port, "POST")
    path = f"/v1.0/workflows/dapr/echo/start?instanceID={once}&idReuse="
    assert post(path + "reject", b"1").status == 202
    assert sync_client.output(once) == 1
    assert "already exists" in post(path + "reject", b"2").body["message"]
    assert post(path + "never", b"2").status == 400
    cli("run", "echo", "-i", once, "--id-reuse", "reject", status=1)
    start = api.StartWorkflowRequest(
        instance_id=once, workflow_name="echo", options={"perdure.id_reuse": "reject"}
    )
    with refused("INTERNAL", "already exists"):
        hub.channel.unary_unary("/dapr.proto.runtime.v1.Dapr/StartWorkflowBeta1")(
            start.SerializeToString()
        )
    assert sync_client.output(once) == 1


def test_an_event_starts_its_workflow_if_need_be(sync_client, cli):
    cart = new_id("cart")
    add = partial(cli, "raise-event", f"{cart}/item", "--or-start", "collect", "--start-input", 2)
    assert f"Started collect as {cart}." in add("-x", 7).stdout
    assert "Started" not in add("-x", 8).stdout
    assert sync_client.output(cart) == [7, 8]
    assert "already exists" in add("--id-reuse", "reject", status=1).output
    cli("raise-event", f"{cart}/item", "--start-input", 2, status=2)
