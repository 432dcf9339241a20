"""Schedules on a real sidecar: `perdure schedule`, its routes, and the task hub's five calls."""

import json
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import grpc
import pytest

from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core.limits import MAX_SCHEDULE_INPUT_BYTES
from tests.support.hub import refused
from tests.support.waiting import TIMEOUT_SECONDS, eventually


@pytest.fixture
def name(api, p):
    yield f"{p}job"
    for row in api.get("schedules").body["schedules"]:
        assert api.post("delete-schedule", name=row["name"]).status == 200


@pytest.fixture
def hub(sidecar):
    """Only the Go SDK has these calls, and the conformance suite makes them through it."""
    with grpc.insecure_channel(sidecar.grpc_address) as channel:

        def call(method, **fields):
            request = getattr(pb, f"{method}Request")(**fields).SerializeToString()
            send = channel.unary_unary(f"/TaskHubSidecarService/{method}")
            return getattr(pb, f"{method}Response").FromString(send(request, TIMEOUT_SECONDS))

        yield call


def test_a_schedule_runs_its_workflow_and_is_no_instance_itself(api, cli, name):
    before = api.get("counts").body
    cli("schedule", "create", name, "-w", "echo", "--cron", "@every 100s")
    assert api.get("counts").body == before
    assert not [i for i in api.ids(limit=1000) if name in i]
    assert name not in json.dumps(api.get("reminders", limit=1000).body)

    again = ("--cron", "* * * * * *", "--input", '"hi"', "--repeats", "2", "--overwrite")
    cli("schedule", "create", name, "-w", "echo", *again)
    eventually(lambda: len(api.ids(idPrefix=name, status="COMPLETED")) == 2)
    shown = json.loads(cli("schedule", "get", name, "-o", "json").stdout)
    assert (shown["status"], shown["runs"], shown["nextRuns"]) == ("COMPLETED", 2, [])
    assert shown["lastRun"]["status"] == "COMPLETED"
    assert api.get("instance", id=shown["lastRun"]["id"]).body["output"]["text"] == '"hi"'


def test_the_commands(api, cli, name):
    daily = ("--cron", "30 9 1 * *", "--time-zone", "Asia/Tokyo", "--skip-overlap")
    created = cli("schedule", "create", name, "--workflow", "wait", *daily).stdout
    assert "Cron:        CRON_TZ=Asia/Tokyo 30 9 1 * *\n" in created
    assert created.count("-01T00:30:00Z (in ") == 5
    [row] = json.loads(cli("schedule", "list", "-o", "json").stdout)
    local = datetime.fromisoformat(row["nextRuns"][0]).astimezone(ZoneInfo("Asia/Tokyo"))
    assert (local.day, local.hour, local.minute, row["skipOverlap"]) == (1, 9, 30, True)
    taken = cli("schedule", "create", name, "--workflow", "wait", *daily, status=1)
    assert "already exists" in taken.stderr

    cli("schedule", "pause", name)
    run_id = cli("schedule", "trigger", name).stdout.strip()
    api.reaches(run_id, "RUNNING")
    [_, line] = cli("schedule", "ls", "-o", "wide").stdout.splitlines()
    assert (line.split()[:3], line.split()[-1]) == ([name, "PAUSED", "wait"], run_id)
    cli("schedule", "resume", name)
    assert api.get("schedule", name=name).body["nextRuns"] == row["nextRuns"]

    cli("schedule", "delete", name)
    assert api.status(run_id) == "RUNNING"
    assert "no schedules" in cli("schedule", "list").stderr
    for verb in ("get", "trigger", "pause", "resume", "delete"):
        assert "There is no schedule" in cli("schedule", verb, name, status=1).stderr
    cli("workflow", "terminate", run_id)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"name": "a_b"}, "letters, digits and '-'"),
        ({"name": "x" * 31}, "1 to 30"),
        ({"cron": "0 25 * * *"}, "hour field"),
        ({"cron": "0 0 31 4,6 *"}, "never matches"),
        ({"cron": "CRON_TZ=Europe/Berlin * * 30,31 2 *"}, "never matches"),
        ({"cron": "CRON_TZ=Berlin @daily"}, "time zone 'Berlin' is not known"),
        ({"cron": "1," * 300 + "1 * * * *"}, "the limit is 512"),
        ({"cron": "@every 10ms"}, "at least 1s"),
        ({"repeats": 0}, "'repeats' is not valid"),
        ({"endAt": "2020-01-01T00:00:00Z"}, "expire before its first run"),
        ({"startAt": "2099-01-02T00:00:00Z", "endAt": "2099-01-01T00:00:00Z"}, "expire before"),
        ({"targetAppId": "a.b"}, "No app can have the ID"),
    ],
)
def test_a_bad_schedule_is_refused_and_not_stored(api, name, fields, cause):
    reply = api.post(
        "create-schedule", **{"name": name, "workflow": "echo", "cron": "@daily"} | fields
    )
    assert reply.refusal == (400, "ERR_MALFORMED_REQUEST")
    assert cause in reply.body["message"]
    assert api.get("schedules").body == {"schedules": [], "next": None}
    assert api.get("schedule", name=name).refusal == (404, "ERR_SCHEDULE_NOT_FOUND")


def test_the_task_hubs_calls(api, hub, name):
    due = datetime.now(UTC) + timedelta(days=1)
    spec = pb.WorkflowSchedule(workflowName="echo", schedule="@hourly", dueTime=due, repeats=5)
    spec.input.value = "7"
    for suffix in "cab":
        spec.name = name + suffix
        hub("CreateWorkflowSchedule", schedule=spec)
    with refused("ALREADY_EXISTS"):
        hub("CreateWorkflowSchedule", schedule=spec)
    run_id = hub("TriggerWorkflowSchedule", name=spec.name).instanceId
    api.reaches(run_id, "COMPLETED")

    got = hub("GetWorkflowSchedule", name=spec.name).schedule
    status = got.status
    assert (status.runCount, status.nextRunTime) == (1, spec.dueTime)
    assert (status.lastRun.instanceId, status.lastRun.output.value) == (run_id, "7")
    assert status.lastRun.runtimeStatus == pb.ORCHESTRATION_STATUS_COMPLETED
    got.ClearField("status")
    assert got == spec

    first = hub("ListWorkflowSchedules", pageSize=2)
    rest = hub("ListWorkflowSchedules", continuationToken=first.continuationToken)
    assert [[s.name[-1] for s in page.schedules] for page in (first, rest)] == [["a", "b"], ["c"]]
    assert not rest.HasField("continuationToken")
    with refused("INVALID_ARGUMENT", "continuation token"):
        hub("ListWorkflowSchedules", continuationToken="?")

    hub("DeleteWorkflowSchedule", name=spec.name)
    with refused("NOT_FOUND"):
        hub("GetWorkflowSchedule", name=spec.name)


@pytest.mark.parametrize(
    ("fields", "code", "cause"),
    [
        ({"repeats": 0}, "INVALID_ARGUMENT", "at least 1"),
        ({"workflowName": ""}, "INVALID_ARGUMENT", "workflow name is empty"),
        ({"dueTime": {"seconds": 2**40}}, "INVALID_ARGUMENT", "not a valid time"),
        ({"targetAppNamespace": "default"}, "INVALID_ARGUMENT", "Give the app ID"),
        ({"targetAppNamespace": "b", "targetAppID": "a"}, "UNIMPLEMENTED", "one namespace"),
        ({"input": {"value": "x" * (MAX_SCHEDULE_INPUT_BYTES + 1)}}, "INVALID_ARGUMENT", "limit"),
    ],
)
def test_the_task_hub_refuses_a_bad_schedule(hub, name, fields, code, cause):
    with refused(code, cause):
        hub(
            "CreateWorkflowSchedule",
            schedule={"name": name, "workflowName": "echo", "schedule": "@daily"} | fields,
        )
