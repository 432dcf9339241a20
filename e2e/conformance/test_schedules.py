"""The five calls for schedules, which only the Go SDK has. Replies are its structs, as JSON."""

import re
from datetime import datetime

import pytest

from e2e.conformance.apps import CallFailed
from tests.support.waiting import eventually

COMPLETED, RUN_COMPLETED, RUN_FAILED = 1, 1, 3


def get(app, name):
    return app.call("schedule-get", name)["schedule"]


@pytest.mark.sdks("go")
def test_a_schedule_runs_until_its_repeats_are_used_up(app):
    options = {"cron": "* * * * * *", "input": {"start": 1, "count": 2}, "repeats": 2}
    app.call("schedule-create", "twice", "chain", options)
    eventually(lambda: get(app, "twice")["status"].get("state") == COMPLETED)
    run_id = get(app, "twice")["status"]["lastRun"]["instanceId"]
    assert re.fullmatch(r"twice_[0-9a-f]{6}_\d{8}T\d{6}Z", run_id)
    assert app.output(run_id) == 3
    assert len(app.call("list", "twice_")) == 2

    status = get(app, "twice")["status"]
    run = status["lastRun"]
    assert (status["runCount"], "nextRunTime" in status) == (2, False)
    assert (run["runtimeStatus"], run["output"]["value"]) == (RUN_COMPLETED, "3")
    times = [status["createdAt"], status["lastRunTime"], run["createdTimestamp"]]
    seconds = [time["seconds"] for time in (*times, run["lastUpdatedTimestamp"])]
    assert seconds == sorted(seconds)
    app.call("schedule-delete", "twice")


@pytest.mark.sdks("go")
def test_managing_schedules(app):
    due, expires = "2090-01-02T03:04:05Z", "2091-01-01T00:00:00Z"
    options = {"cron": "CRON_TZ=Asia/Tokyo @daily", "due": due, "expires": expires, "input": 7}
    options |= {"app": "orders", "namespace": "default", "repeats": 9, "skipMissed": True}
    for name in ("b", "a"):
        app.call("schedule-create", name, "chain", options)
    with pytest.raises(CallFailed, match="AlreadyExists"):
        app.call("schedule-create", "a", "doomed", options)
    app.call("schedule-create", "a", "doomed", options | {"overwrite": True})

    run_id = app.call("schedule-trigger", "a")["instanceId"]
    assert re.fullmatch(r"a_[0-9a-f]{6}_\d{8}T\d{9}Z_manual", run_id)
    app.failure(run_id)
    found = get(app, "a")
    status = found.pop("status")
    assert found == {
        "name": "a",
        "workflowName": "doomed",
        "input": {"value": "7"},
        "schedule": options["cron"],
        "dueTime": {"seconds": datetime.fromisoformat(due).timestamp()},
        "expirationTime": {"seconds": datetime.fromisoformat(expires).timestamp()},
        "repeats": 9,
        "targetAppID": "orders",
        "targetAppNamespace": "default",
        "skipMissed": True,
    }
    assert status["nextRunTime"] == found["dueTime"]
    assert status["lastRun"]["runtimeStatus"] == RUN_FAILED
    assert "out of stock" in status["lastRun"]["failureDetails"]["errorMessage"]

    first = app.call("schedule-list", "")
    last = app.call("schedule-list", first["continuationToken"])
    assert [each["name"] for page in (first, last) for each in page["schedules"]] == ["a", "b"]
    assert "continuationToken" not in last
    for name in ("a", "b"):
        app.call("schedule-delete", name)
    with pytest.raises(CallFailed, match="NotFound"):
        get(app, "a")
