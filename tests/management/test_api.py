import json

import pytest

from tests.support.sdk import Client
from tests.support.waiting import eventually

pytestmark = pytest.mark.xdist_group("management")


def test_pages_hold_each_instance_once_newest_first_whatever_its_id(api, p):
    ids = [p + each for each in ("a", "b/../c", "d&id=e", "é\n%2F +", "f" * 1000)]
    for each in ids:
        api.start("echo", each, until="COMPLETED")

    pages = [api.get("instances", idPrefix=p, limit=1).body]
    while pages[-1]["next"]:
        pages.append(api.get("instances", idPrefix=p, limit=1, cursor=pages[-1]["next"]).body)

    assert [[row["id"] for row in page["instances"]] for page in pages] == [[i] for i in ids[::-1]]
    assert api.get("reminders", cursor=pages[0]["next"]).status == 400


def test_a_page_of_large_custom_statuses_ends_early_and_loses_none(api, p):
    ids = [f"{p}{n}" for n in range(90)]
    for each in ids:
        api.post("start", name="wait", id=each, input=json.dumps("x" * 110_000))
    eventually(lambda: len(api.ids(idPrefix=p, status="RUNNING", limit=100)) == len(ids))
    asked = {"idPrefix": p, "limit": 1000, "payloadLimit": 0}

    first = api.get("instances", **asked).body

    assert len(first["instances"]) == 80
    rest = api.ids(cursor=first["next"], **asked)
    assert [row["id"] for row in first["instances"]] + rest == ids[::-1]


def test_filters_and_counts(api, p):
    before = api.get("counts").body
    done = api.start("order", p + "done", 1, until="COMPLETED")
    stalled = api.start("swell", p + "stalled", until="STALLED")
    api.start("wait", p + "waiting", "at the gate")

    assert api.ids(idPrefix=p, status="running, STALLED") == [p + "waiting", p + "stalled"]
    assert api.ids(idPrefix=p, name="order", status="") == [p + "done"]
    assert api.ids(parent=p + "done") == [p + "done/c"]
    assert api.ids(idPrefix=p, stallReason="PAYLOAD_SIZE_EXCEEDED") == [p + "stalled"]
    assert api.ids(idPrefix=p, stallReason="PATCH_MISMATCH") == []
    assert api.ids(idPrefix=p, createdAfter=stalled["createdAt"]) == [p + "waiting", p + "stalled"]
    assert api.ids(idPrefix=p, createdBefore=done["createdAt"]) == [p + "done"]
    [row] = api.get("instances", idPrefix=p + "w").body["instances"]
    assert row["customStatus"]["text"] == "at the gate"
    after = api.get("counts").body
    grown = {name: count - before["byStatus"][name] for name, count in after["byStatus"].items()}
    assert grown == dict.fromkeys(grown, 0) | {"COMPLETED": 2, "STALLED": 1, "RUNNING": 1}
    assert len(grown) == 8
    reason = "PAYLOAD_SIZE_EXCEEDED"
    assert after["byStallReason"][reason] == before["byStallReason"].get(reason, 0) + 1


def test_an_instance_that_the_sdk_started_has_its_payloads_cut_between_characters(api, sidecar, p):
    with Client(sidecar.grpc_address) as client:
        client.run("echo", "x" * 5000, instance_id=p)
    api.post("start", name="wait", id=p + "é", input='"éé"')

    shown = api.get("instance", id=p).body

    cut = {"text": '"' + "x" * 4095, "size": 5002, "truncated": True, "offloaded": False}
    assert shown["input"] == shown["output"] == cut
    assert shown["createdAt"] <= shown["startedAt"] <= shown["completedAt"]
    assert len(api.get("instance", id=p, payloadLimit=0).body["output"]["text"]) == 5002
    assert api.get("instance", id=p + "é", payloadLimit=4).body["input"]["text"] == '"é'


def test_history_names_outcomes_on_whichever_page_they_fall(api, p):
    instance = api.start("order", p, 21, until="COMPLETED")

    whole = api.get("history", id=p).body

    events = {event["type"]: event for event in whole["events"]}
    assert (whole["executionId"], whole["total"]) == (instance["executionId"], len(whole["events"]))
    task, child = events["taskCompleted"], events["childWorkflowInstanceCompleted"]
    assert (task["name"], task["payload"]["text"]) == ("double", "42")
    assert (task["eventId"], task["scheduledId"]) == (None, events["taskScheduled"]["eventId"])
    assert (child["name"], child["instanceId"], child["appId"]) == ("echo", p + "/c", None)
    assert events["timerFired"]["fireAt"] == events["timerCreated"]["fireAt"] is not None
    assert events["executionCompleted"]["status"] == "COMPLETED"
    singly = [api.get("history", id=p, limit=1, **{"from": n}) for n in range(whole["total"] + 1)]
    assert [event for page in singly for event in page.body["events"]] == whole["events"]


def test_a_failure_is_shown_and_a_wait_without_a_timeout_has_no_time(api, p):
    failed = api.start("fail", p + "f", "card declined", until="FAILED")
    api.start("wait", p + "w")

    def event(instance_id, kind):
        events = api.get("history", id=instance_id).body["events"]
        return next(each for each in events if each["type"] == kind)

    assert "card declined" in failed["failure"]["message"]
    assert event(p + "f", "taskFailed")["failure"]["type"] == "ValueError"
    timer = event(p + "w", "timerCreated")
    assert (timer["name"], timer["timerOrigin"], timer["fireAt"]) == ("go", "externalEvent", None)


def test_reminders_are_paged_and_go_with_their_instance(api, p):
    executions = {f"{p}{n}": api.start("nap", f"{p}{n}")["executionId"] for n in range(3)}

    def timers(**only):
        rows, cursor = [], ""
        while cursor is not None:
            page = api.get("reminders", limit=2, cursor=cursor, **only).body
            rows, cursor = rows + page["reminders"], page["next"]
        ours = (row for row in rows if row["name"] == "timer" and row["instanceId"] in executions)
        return sorted((row["instanceId"], row["executionId"]) for row in ours)

    eventually(lambda: timers() == list(executions.items()))
    assert timers(id=p + "1") == [(p + "1", executions[p + "1"])]
    api.post("terminate", id=p + "1")
    eventually(lambda: [each for each, _ in timers()] == [p + "0", p + "2"])


def test_an_action_skips_an_instance_that_is_not_the_one_that_was_seen(api, p):
    first = api.start("echo", p, until="COMPLETED")
    assert api.post("terminate", id=p).refusal == (409, "ERR_INSTANCE_FINISHED")
    second = api.start("wait", p)

    for route, fields in (("terminate", {}), ("purge", {"force": True})):
        stale = api.post(route, id=p, createdAt=first["createdAt"], **fields)
        assert stale.refusal == (409, "ERR_INSTANCE_REPLACED")
        moved = api.post(route, id=p, status="STALLED", **fields)
        assert moved.refusal == (409, "ERR_INSTANCE_STATUS_CHANGED")

    assert api.post("purge", id=p).refusal == (409, "ERR_INSTANCE_NOT_FINISHED")
    assert api.post("start", id=p, name="wait").refusal == (409, "ERR_INSTANCE_EXISTS")
    assert api.status(p) == "RUNNING"
    assert api.post("terminate", id=p, createdAt=second["createdAt"]) == (200, {})
    assert api.post("purge", id=p) == (200, {"purged": 1})


def test_every_route_says_the_same_of_an_unknown_id(api, p):
    replies = [api.get(route, id=p) for route in ("instance", "history", "explain")]
    replies += [api.post(r, id=p) for r in ("suspend", "resume", "terminate", "purge", "rerun")]
    replies.append(api.post("raise-event", id=p, name="go"))
    replies += [api.post("retry", id=p), api.post("resolve", id=p, task=1, error="gone")]

    assert {reply.refusal for reply in replies} == {(404, "ERR_INSTANCE_ID_NOT_FOUND")}


@pytest.mark.parametrize(
    ("route", "parameters", "advice"),
    [
        ("instances", {"status": "DONE"}, "Use one of RUNNING, COMPLETED"),
        ("instances", {"status": "PURGED"}, "Use one of"),
        ("instances", {"stallReason": "1"}, "PATCH_MISMATCH"),
        ("instances", {"state": "FAILED"}, "has no 'state'. It takes"),
        ("instances", {"limit": "1001"}, "equal to 1000"),
        ("instances", {"limit": "few"}, "integer"),
        ("instances", {"createdAfter": "2030-01-31T09:00:00"}, "2030-01-31T09:00:00Z"),
        ("instances", {"createdBefore": "0001-01-01T00:00:00+01:00"}, "RFC 3339"),
        ("instances", {"name": "\ud800".encode(errors="surrogatepass")}, "not UTF-8"),
        ("instances", {"cursor": "é"}, "List again"),
        ("reminders", {"cursor": "AAAA"}, "List again"),
        ("history", {"id": "a", "from": "-1"}, "'from' is not valid"),
        ("instance", {}, "'id' is missing"),
    ],
)
def test_a_bad_parameter_is_named(api, route, parameters, advice):
    reply = api.get(route, **parameters)

    assert reply.refusal == (400, "ERR_MALFORMED_REQUEST")
    assert advice in reply.body["message"]


@pytest.mark.parametrize(
    ("body", "advice"),
    [
        ("hunter2", "not a JSON object"),
        ('["hunter2"]', "not a JSON object"),
        (b'{"name": "\xff"}', "UTF-8"),
        ('{"name": "\\ud800"}', "UTF-8"),
        ('{"name": "echo", "input": {"password": "hunter2"}}', "'input' is not valid"),
        ('{"name": "echo", "startAt": 5}', "RFC 3339"),
        (json.dumps({"name": "echo", "id": "é" * 600}), "limit is 1024"),
    ],
)
def test_a_bad_body_is_refused_without_being_quoted(api, body, advice):
    reply = api.post("start", body)

    assert reply.refusal == (400, "ERR_MALFORMED_REQUEST")
    assert advice in reply.body["message"]
    assert "hunter2" not in reply.body["message"]
