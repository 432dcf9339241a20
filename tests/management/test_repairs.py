"""`retry` and `resolve`, through the command and the management API."""

import json

import pytest

from perdure_cli.client import Client
from tests.support.waiting import eventually

pytestmark = pytest.mark.xdist_group("management")


def outcomes(api, instance_id):
    events = api.get("history", id=instance_id).body["events"]
    return [(e["type"], e["resolvedByHand"]) for e in events if e["scheduledId"] is not None]


def test_outcomes_given_by_hand_reach_the_code_and_are_marked(cli, api, p):
    assert api.start("absent", p, until="STALLED")["stallReason"] == "CODE_NOT_AVAILABLE"
    assert "resolve ID --task" in cli("wf", "ls", "--filter-id-prefix", p, "-s", "STALLED").stderr
    assert "task 2 (" in cli("wf", "resolve", p, "--task", "3", "-o", "0", status=1).stderr

    done = cli("wf", "resolve", p, "--task", "2", "--output", '{"sent": true}')
    assert done.stdout == f"Resolved task 2 of {p}.\n"
    assert "not an open" in cli("wf", "resolve", p, "--task", "2", "-o", "0", status=1).stderr
    assert api.post("resolve", id=p, task=1, output="null") == (200, {})

    assert json.loads(api.reaches(p, "COMPLETED")["output"]["text"]) == [None, {"sent": True}]
    assert outcomes(api, p) == [("taskCompleted", True)] * 2
    assert cli("wf", "history", p).stdout.count("resolved=byHand") == 2
    records = json.loads(cli("wf", "history", p, "-o", "json").stdout)
    assert [each["type"] for each in records if each["resolvedByHand"]] == ["TaskCompleted"] * 2


def test_an_error_given_by_hand_fails_the_activity(cli, api, p):
    api.start("absent", p, until="STALLED")
    api.start("fail", p + "f", "declined", until="FAILED")

    for task in "12":
        cli("wf", "resolve", p, "--task", task, "--error", "the printer is gone")

    assert "the printer is gone" in api.reaches(p, "FAILED")["failureMessage"]
    assert outcomes(api, p)[0] == ("taskFailed", True)
    assert outcomes(api, p + "f") == [("taskFailed", False)]


@pytest.mark.parametrize(
    ("fields", "status", "advice"),
    [
        ({}, 400, "either 'output' or 'error'"),
        ({"output": "1", "error": "no"}, 400, "either 'output' or 'error'"),
        ({"output": "paid"}, 400, "does not hold JSON"),
        ({"output": "NaN"}, 400, "does not hold JSON"),
        ({"error": ""}, 400, "'error' is not valid"),
        ({"output": "1", "task": 2**31}, 400, "'task' is not valid"),
        ({"output": "1", "status": "RUNNING"}, 409, "is STALLED now"),
        ({"output": "1", "createdAt": "2001-01-01T00:00:00Z"}, 409, "Read it again"),
    ],
)
def test_a_resolve_that_is_refused_changes_nothing(api, p, fields, status, advice):
    api.start("absent", p, until="STALLED")

    reply = api.post("resolve", **{"id": p, "task": 1} | fields)

    assert (reply.status, advice in reply.body["message"]) == (status, True), reply
    assert api.post("resolve", id=p, task=1, output="1", status="STALLED") == (200, {})


def test_retry_takes_only_stalled_workflows(cli, api, p):
    for name, status in (("absent", "STALLED"), ("wait", "RUNNING"), ("echo", "COMPLETED")):
        api.start(name, p + name, until=status)
    api.start("swell", p + "swell", until="STALLED")
    ours = ("--filter-id-prefix", p)

    assert "2 workflows selected to retry.\n" in cli("wf", "retry", *ours, "--dry-run").stderr
    assert cli("wf", "retry", *ours).stdout == "Retried 2 workflows.\n"
    eventually(lambda: len(api.ids(idPrefix=p, status="STALLED")) == 2)
    for name in ("wait", "echo"):
        assert "is not stalled" in cli("wf", "retry", p + name, status=1).stderr
        assert api.post("retry", id=p + name).refusal == (400, "ERR_MALFORMED_REQUEST")


def test_a_bulk_retry_skips_a_workflow_that_has_gone_on(cli, api, p, monkeypatch):
    api.start("absent", p, until="STALLED")
    post = Client.post

    async def after_repair(client, route, **fields):
        for task in (1, 2):
            api.post("resolve", id=p, task=task, output="0")
        return await post(client, route, **fields)

    monkeypatch.setattr(Client, "post", after_repair)

    assert "Skipped 1 (changed status" in cli("wf", "retry", "--filter-id-prefix", p).stdout
