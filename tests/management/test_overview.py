"""Finding workflows by when they ended and why they failed, in the API and on the command line."""

import json

import pytest


def test_an_old_workflow_that_has_just_ended_is_found_and_comes_first(api, cli, p):
    api.start("wait", f"{p}old")
    api.start("wait", f"{p}running")
    first = api.start("echo", f"{p}first", until="COMPLETED")
    young = api.start("echo", f"{p}young", until="COMPLETED")
    api.post("terminate", id=f"{p}old")
    old = api.reaches(f"{p}old", "TERMINATED")
    since = young["createdAt"]

    assert old["endedAt"] == old["completedAt"]
    assert api.ids(idPrefix=p, createdAfter=since) == [f"{p}young"]
    assert api.ids(idPrefix=p, endedAfter=since) == [f"{p}old", f"{p}young"]
    assert api.ids(idPrefix=p, endedAfter=since, sort="created") == [f"{p}young", f"{p}old"]
    assert api.ids(idPrefix=p, endedBefore=first["endedAt"]) == [f"{p}first"]
    page = api.get("instances", idPrefix=p, sort="ended", limit=2).body
    assert api.ids(idPrefix=p, sort="ended", cursor=page["next"]) == [f"{p}first"]
    assert api.get("instances", idPrefix=p, cursor=page["next"]).status == 400
    assert [api.get("total", idPrefix=p, endedAfter=t).body["total"] for t in ("", since)] == [4, 2]

    mine = ("--filter-id-prefix", p)
    table = cli("workflow", "list", *mine, "--filter-ended-after", "1h", "--limit", "2")
    heading, *lines = map(str.split, table.stdout.splitlines())
    assert (heading[-1], [line[1] for line in lines]) == ("ENDED", [f"{p}young", f"{p}old"])
    assert "the newest 2 of 3." in table.stderr
    exported = cli("workflow", "export", *mine, "--filter-ended-after", old["endedAt"]).stdout
    assert [json.loads(line)["status"] for line in exported.splitlines()] == ["TERMINATED"]
    cli("workflow", "purge", *mine, "--filter-ended-before", young["endedAt"])
    assert api.ids(idPrefix=p) == [f"{p}running", f"{p}old"]


def test_a_childs_end_does_not_move_when_it_has_told_its_parent(api, p):
    api.start("order", p, 1, until="COMPLETED")
    child = api.get("instance", id=f"{p}/c").body
    assert api.ids(endedAfter=child["completedAt"], endedBefore=child["completedAt"]) == [f"{p}/c"]


def test_the_overview_leads_to_each_causes_workflows(api, cli, p):
    def totals():
        intervals = api.get("stats").body["intervals"]
        return [sum(each[label] for each in intervals) for label in ("started", "failed")]

    before = totals()
    for number in range(3):
        api.start("fail", f"{p}{number}", f"card {number} was refused", until="FAILED")
    api.start("absent", f"{p}stuck", until="STALLED")
    assert api.post("create-schedule", name=p[:-1], workflow="echo", cron="0 0 1 1 *").status == 200
    api.post("delete-schedule", name=p[:-1])

    assert totals() == [before[0] + 4, before[1] + 3]
    [group] = api.get("stats", name="fail").body["failures"]
    assert (group["errorType"], group["step"]) == ("ValueError", "refuse")
    assert "card 2 was refused" in group["latest"]["failureMessage"]
    assert len(api.ids(**group["filters"])) == group["count"]
    assert api.ids(**group["filters"], idPrefix=p) == [f"{p}2", f"{p}1", f"{p}0"]
    assert api.ids(cause="0" * 12) == api.ids(**group["filters"] | {"status": "COMPLETED"}) == []
    [stall] = api.get("stats", name="absent").body["stalls"]
    assert f"{p}stuck" in api.ids(**stall["filters"])

    lines = [line.split() for line in cli("workflow", "overview").stdout.splitlines()]
    [line] = [each for each in lines if each[1:4] == ["fail", "ValueError", "refuse"]]
    assert [str(stall["count"]), "absent", "CODE_NOT_AVAILABLE"] in lines
    flags = ("--filter-cause", line[-1], "--filter-id-prefix", p, "-o", "ids")
    assert cli("workflow", "list", *flags).stdout.split() == [f"{p}0", f"{p}1", f"{p}2"]
    api.post("purge", id=f"{p}stuck", force=True)


@pytest.mark.parametrize(
    ("route", "parameters", "advice"),
    [
        ("stats", {"period": "7 days"}, "like 90m"),
        ("stats", {"period": "9000h"}, "1m to 8784h"),
        ("instances", {"cause": "ValueError"}, "from the overview"),
        ("instances", {"sort": "name"}, "'created' or 'ended'"),
        ("total", {"endedAfter": "yesterday"}, "RFC 3339"),
    ],
)
def test_a_bad_parameter_is_refused_with_advice(api, route, parameters, advice):
    reply = api.get(route, **parameters)
    assert (reply.status, advice in reply.body["message"]) == (400, True), reply.body
