import json
import re
from datetime import UTC, datetime, timedelta

import pytest
import yaml

from perdure_cli.client import Client, Refused
from tests.support.waiting import eventually

pytestmark = pytest.mark.xdist_group("management")

GAUDY = "\x1b]0;title\x07\x9b2J[bold]x[/bold]\u202e\r\n"


def plain(text):
    return re.sub(r"\x1b\[\d+m", "", text)


def table(done):
    return [re.split(r"  +", line) for line in plain(done.stdout).splitlines()]


def test_a_workflow_from_start_to_purge(cli, api, p):
    name = p + "a/b"
    assert cli("workflow", "run", "wait", "-i", name, "-x", '"at the gate"').stdout == name + "\n"
    api.reaches(name, "RUNNING")
    header, row = table(cli("wf", "ls", "--filter-id-prefix", p))
    assert header == ["NAME", "ID", "STATUS", "CUSTOM STATUS", "AGE"]
    assert row[:4] == ["wait", name, "RUNNING", "at the gate"]
    explained = plain(cli("wf", "explain", name).stdout)
    assert re.search(r"Waiting for:\n  event go, for \d", explained)
    assert explained.endswith(f"perdure workflow raise-event {name} go\n")

    cli("wf", "suspend", name, "-r", "audit")
    assert api.status(name) == "SUSPENDED"
    cli("wf", "raise-event", f"{name}/go", "-x", '{"ok": 1}')
    cli("wf", "raise-event", name, "with/slash")
    cli("wf", "resume", name)
    assert api.reaches(name, "COMPLETED")["output"]["text"] == '{"ok": 1}'
    history = cli("wf", "history", name, "-o", "wide").stdout
    assert "reason=audit" in history
    assert "with/slash" in history
    assert "already COMPLETED" in cli("wf", "raise-event", f"{name}/go", status=1).stderr

    assert cli("wf", "purge", name).stdout == f"Purged {name}.\n"
    assert "no such instance" in cli("wf", "explain", name, status=1).stderr


def test_history_gives_the_event_id_that_rerun_takes(cli, api, p):
    api.start("order", p, 1, until="COMPLETED")

    header, *rows = table(cli("wf", "history", p))
    assert header == ["TYPE", "NAME", "EVENTID", "ELAPSED", "STATUS", "DETAILS"]
    assert (rows[-1][0], rows[-1][4]) == ("ExecutionCompleted", "COMPLETED")
    [event_id] = [row[2] for row in rows if row[:2] == ["TaskScheduled", "double"]]
    assert "count from 1" in cli("wf", "rerun", p, status=1).stderr
    new_id = cli("wf", "rerun", p, "-e", event_id, "-x", "50").stdout.strip()

    assert api.reaches(new_id, "COMPLETED")["output"]["text"] == "100"


def test_a_start_can_be_delayed_and_its_reminder_is_listed(cli, api, p):
    cli("wf", "run", "echo", "-i", p, "-s", "1m55s")

    assert api.status(p) == "PENDING"
    [held] = eventually(lambda: json.loads(cli("reminders", "ls", p, "-o", "json").stdout))
    assert held["dueAt"] == api.get("instance", id=p).body["scheduledStartAt"]
    header, row = table(cli("reminders", "list", p))
    assert (header, row[0]) == (["INSTANCE", "NAME", "DUE", "EVERY"], p)
    assert row[2].startswith("in ")


def test_list_in_each_format_and_by_each_filter(cli, api, p, monkeypatch):
    monkeypatch.setattr("perdure_cli.client._PAGE", 2)
    monkeypatch.setattr("perdure_cli.workflow.listing.TABLE_ROWS", 3)
    api.start("fail", p + "1", "card declined", until="FAILED")
    api.start("swell", p + "2", until="STALLED")
    api.start("family", p + "3")
    api.reaches(p + "3/c", "RUNNING")

    def listed(*flags):
        return cli("wf", "list", "--filter-id-prefix", p, *flags)

    def ids(*flags):
        return [each.removeprefix(p) for each in listed("-o", "ids", *flags).stdout.split()]

    assert ids() == ids("-m", "1h") == ids("-m", "2001-01-31") == ["1", "2", "3", "3/c"]
    assert ids("--limit", "3") == ["2", "3", "3/c"]
    assert ids("-s", "failed,stalled") == ["1", "2"]
    assert ids("-w", "family") == ["3"]
    assert ids("--filter-parent", p + "3") == ["3/c"]
    assert ids("--filter-stall-reason", "payload_size_exceeded") == ["2"]
    assert ids("-m", "0s") == ids("--filter-min-age", "1h") == []
    assert "newest 3" in listed().stderr
    records = json.loads(listed("-o", "json").stdout)
    assert yaml.safe_load(listed("-o", "yaml").stdout) == records
    assert (records[0]["appID"], records[0]["runtimeStatus"]) == ("orders", "FAILED")
    header, row = table(listed("-o", "wide", "-w", "fail"))
    assert (header[-1], row[:2]) == ("FAILURE MESSAGE", ["default", "orders"])
    assert "card declined" in row[-1]
    assert json.loads(listed("-o", "json", "-w", "none").stdout) == []


def test_stalled_workflows_are_listed_with_their_reason_and_remedy(cli, api, p):
    api.start("swell", p + "1", until="STALLED")
    remedy = api.start("swell", p + "2", until="STALLED")["stallRemedy"]
    assert api.start("wait", p + "3")["stallRemedy"] is None
    stalled = ("wf", "list", "--filter-id-prefix", p, "-s", "stalled")

    done = cli(*stalled)
    assert [row[-1] for row in table(done)] == ["REASON", *["PAYLOAD_SIZE_EXCEEDED"] * 2]
    assert done.stderr == f"\nPAYLOAD_SIZE_EXCEEDED, 2 workflows: {remedy}\n"
    assert [row[-1] for row in table(cli(*stalled, "-o", "wide"))] == ["REMEDY", remedy, remedy]


def test_terminate_and_purge_by_filter(cli, api, p):
    for n in range(20):
        api.start("wait", f"{p}{n}")
    api.start("family", p + "family")
    api.start("echo", p + "done", until="COMPLETED")
    api.reaches(p + "family/c", "RUNNING")
    ours = ("--filter-id-prefix", p)

    preview = cli("wf", "terminate", *ours, "--dry-run")
    assert (len(table(preview)), len(api.ids(idPrefix=p, status="RUNNING"))) == (23, 22)
    assert "22 workflows" in preview.stderr
    refused = cli("wf", "purge", *ours, "--all-filter-status", "RUNNING").stdout
    assert "Purged 0 workflows.\nSkipped 22 (unfinished" in refused

    done = cli(
        "wf", "terminate", *ours, "-w", "wait", "-o", '"enough"', env={"TTY_COMPATIBLE": "1"}
    )
    assert done.stdout == "Terminated 21 workflows.\n"
    assert "21/21" in done.stderr
    assert api.get("instance", id=p + "7").body["output"]["text"] == '"enough"'
    api.reaches(p + "family", "FAILED")
    api.start("wait", p + "live")

    assert cli("wf", "purge", *ours, "--all-older-than", "1h").stdout == "Purged 0 workflows.\n"
    assert cli("wf", "purge", *ours, "-s", "FAILED").stdout == (
        f"Purged {p}family and 1 child workflow.\n"
    )
    assert cli("wf", "purge", *ours, "--all", "--force").stdout == "Purged 21 workflows.\n"
    assert api.ids(idPrefix=p) == [p + "live"]


def test_a_bulk_action_takes_a_parent_before_its_child(cli, api, p, monkeypatch):
    api.start("family", p)
    api.reaches(p + "/c", "RUNNING")
    post, order = Client.post, []

    async def noted(client, route, **fields):
        order.append(fields["id"])
        try:
            return await post(client, route, **fields)
        finally:
            order.append(fields["id"])

    monkeypatch.setattr(Client, "post", noted)

    assert cli("wf", "terminate", "--filter-id-prefix", p).stdout == "Terminated 2 workflows.\n"
    assert api.ids(idPrefix=p, status="TERMINATED") == [p + "/c", p]
    assert cli("wf", "purge", "--filter-id-prefix", p).stdout == "Purged 2 workflows.\n"
    assert order == [p, p, p + "/c", p + "/c"] * 2


def test_a_bulk_action_skips_an_id_that_is_reused_after_the_listing(cli, api, p, monkeypatch):
    api.start("wait", p)
    post = Client.post

    async def after_reuse(client, route, **fields):
        api.post("terminate", id=p)
        api.start("wait", p)
        return await post(client, route, **fields)

    monkeypatch.setattr(Client, "post", after_reuse)

    assert "Skipped 1 (started again" in cli("wf", "terminate", "--filter-id-prefix", p).stdout
    assert api.status(p) == "RUNNING"


@pytest.mark.parametrize("action", [["terminate"], ["purge", "--force", "--filter-status=RUNNING"]])
def test_a_bulk_action_takes_a_workflow_that_continues_as_new(cli, api, p, monkeypatch, action):
    api.start("restless", p)
    post = Client.post

    async def a_generation_later(client, route, **fields):
        eventually(lambda: api.get("instance", id=p).body["createdAt"] > fields["createdAt"])
        return await post(client, route, **fields)

    monkeypatch.setattr(Client, "post", a_generation_later)

    assert cli("wf", *action, "--filter-id-prefix", p).stdout.endswith(f"d {p}.\n")
    assert api.status(p) in ("TERMINATED", None)


def test_one_failure_does_not_stop_the_rest_but_an_outage_does(cli, api, p, monkeypatch):
    api.start("echo", p + "done", until="COMPLETED")
    api.start("wait", p + "live")
    cli("wf", "purge", p + "done", "--dry-run")

    done = cli("wf", "purge", p + "absent", p + "live", p + "done", status=1)

    assert (done.stdout, done.stderr.count("Error: could not")) == ("Purged 1 workflow.\n", 2)
    assert api.ids(idPrefix=p) == [p + "live"]

    async def unanswered(*_, **__):
        raise Refused("ERR_NO_ANSWER", "The sidecar gave no answer.")

    monkeypatch.setattr(Client, "post", unanswered)
    assert "68 to go" in cli("wf", "purge", *(f"{p}{n}" for n in range(100)), status=1).stderr


def test_users_text_stays_text(cli, api, p):
    name = p + GAUDY
    api.start("wait", name, GAUDY)
    api.start("fail", name + "f", GAUDY, until="FAILED")
    soon = datetime.now(UTC) + timedelta(seconds=115)  # Near enough to have a reminder.
    api.post("start", name=GAUDY, id=name + "s", startAt=soon.isoformat())
    eventually(lambda: api.get("reminders", id=name + "s").body["reminders"])
    forms = ("short", "wide", "json", "yaml")

    runs = [cli("wf", "raise-event", name, GAUDY), cli("wf", "history", name + "?", status=1)]
    runs += [cli("wf", "ls", "--filter-id-prefix", p, "-o", form) for form in (*forms, "ids")]
    runs += [cli("wf", c, name + "f", "-o", form) for c in ("history", "explain") for form in forms]
    runs += [cli("wf", "explain", name), cli("reminders", "list", name + "s")]
    runs += [cli("wf", "terminate", name, name + "f"), cli("wf", "purge", name)]

    for done in runs:
        assert "[bold]x[/bold]" in done.output
        assert plain(done.output).replace("\n", "").isprintable(), done.output


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["purge"], "either IDs, or else --all"),
        (["purge", "a", "--all"], "either IDs"),
        (["terminate", "--filter-id-prefix", ""], "it is empty"),
        (["terminate", "--all", "-s", ""], "not a status"),
        (["purge", "--all-older-than", "720h", "--filter-min-age", "1000h"], "given twice"),
        (["terminate", "-w", "one", "-w", "other"], "given twice"),
        (["list", "-s", "FAILED", "-sRUNNING"], "given twice"),
        (["purge", "--all-older-than", "7d"], "168h"),
        (["purge", "--all-older-than=-1h"], "no sign"),
        (["list", "-m", "2030-13-01"], "2030-01-31T09:00:00Z"),
        (["list", "-c", "host=db"], "never the database"),
        (["run", "echo", "-x", "hello"], "not JSON"),
        (["run", "echo", "-x", "NaN"], "not JSON"),
        (["retry"], "either IDs, or else --all"),
        (["resolve", "a", "--task", "1"], "exactly one"),
        (["resolve", "a", "--task", "1", "--output", "1", "--error", "no"], "exactly one"),
        (["resolve", "a", "--task", "1", "--output", "paid"], "not JSON"),
        (["resolve", "a", "--task", "1", "--error", ""], "it is empty"),
        (["resolve", "a", "--output", "1"], "--task"),
        (["raise-event", "order-1"], "order-1/approved"),
    ],
)
def test_a_bad_flag_is_refused_before_anything_is_done(cli, arguments, advice):
    assert advice in cli("wf", *arguments, status=2).stderr


def test_bytes_that_are_not_text_do_not_name_another_instance(cli, api, p):
    api.start("echo", p, until="COMPLETED")

    assert "not UTF-8" in cli("wf", "purge", "--filter-id-prefix", p + "\udcff", status=1).stderr
    assert api.status(p) == "COMPLETED"
