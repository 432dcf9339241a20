"""The dashboard in Chromium, over one real sidecar and the stock SDK."""

import json
import re
from urllib.parse import urlencode

import pytest
from dapr.ext.workflow._durabletask.internal import protos as pb
from playwright.sync_api import expect

from tests.support.dashboard import (
    BIG_NUMBER,
    MARK,
    MARKUP,
    act,
    journey,
    open_instance,
    press,
    region,
    request,
    rows,
    step,
    visit,
)
from tests.support.http import call
from tests.support.hub import new_id
from tests.support.raw_worker import RawWorker, finish, task, timer
from tests.support.waiting import eventually

TIMERS = 10_000


def prepare(sidecar):
    with RawWorker(sidecar.grpc_address) as worker:
        timers = [timer(n, 86400, name=f"nap-{n}") for n in range(TIMERS)]
        timers[7000] = task(7000, name="needle")
        worker.begin(instance_id="long").answer(*timers)
        failure = pb.TaskFailureDetails(errorType="Lost", errorMessage="in the haystack")
        failure.stackTrace.value = "at barn.py, line 7"
        worker.activity().answer(failureDetails=failure)
        worker.turn("long").answer(finish())
        worker.finished("long")


def test_markup_stays_text(app, page):
    instance_id = f"{MARKUP}/../?id=#%41"
    app.client.finished(app.client.start(MARKUP, MARKUP, instance_id=instance_id))

    visit(page, f"/?{urlencode({'name': MARKUP})}")
    expect(page.locator("tbody td").nth(2)).to_have_text(MARKUP)
    assert page.locator("main img, main b").count() == 0
    page.get_by_role("link", name=instance_id).click()
    expect(page.locator("h1")).to_have_text(instance_id)
    expect(region(page, "Input")).to_contain_text(MARKUP)
    expect(region(page, "Explanation")).to_contain_text(MARKUP)
    step(page, MARKUP).click()
    expect(region(page, "Step").locator(".failure")).to_contain_text(MARKUP)
    press(page, "Purge")
    expect(page.locator("dialog")).to_contain_text(instance_id)
    assert page.locator("main img, main b, dialog img, dialog b").count() == 0


@journey
def test_the_timeline_joins_retries_links_children_and_reruns(app, page):
    instance_id = app.client.start("order", {"amount": 5})
    app.client.output(instance_id)
    open_instance(page, instance_id)

    expect(page.locator(".step .name")).to_have_text(["Started", "charge", "echo", "Completed"])
    bars = step(page, "charge").locator(".bar")
    assert [bar.get_attribute("data-state") for bar in bars.all()] == ["failed", "done"]
    step(page, "charge").click()
    output = region(page, "Step").locator("[aria-label=Output]")
    expect(output).to_contain_text(f'"ledger": {BIG_NUMBER},')
    expect(output).to_contain_text("the end")
    page.get_by_text("Attempt 1").click()
    expect(page.get_by_text("the gateway is down", exact=True)).to_be_visible()
    expect(region(page, "Contributors")).to_contain_text("charge")

    step(page, "echo").get_by_role("link").click()
    expect(page.locator("h1")).to_have_text(f"box-{instance_id}")
    page.go_back()
    step(page, "echo").locator(".track").click()
    press(page, "Rerun from here")
    page.get_by_label("New instance ID").fill("again")
    page.get_by_label("New input").fill('"crate"')
    press(page.locator("dialog"), "Rerun")
    expect(page.locator("h1")).to_have_text("again")
    app.client.output("again")
    [child] = rows(app, parent="again")
    assert app.client.output(child["id"]) == "crate"


def test_a_page_follows_its_workflow_and_keeps_the_readers_place(app, page):
    instance_id = app.client.start("approval", "keep me selected")
    open_instance(page, instance_id)
    expect(region(page, "Explanation")).to_contain_text("approve")
    expect(step(page, "approve")).to_contain_text("waiting")
    region(page, "Steps").press("End")
    page.evaluate("getSelection().selectAllChildren(document.querySelector('.columns pre'))")

    with page.expect_request(re.compile(r"/api/history\?.*from=[1-9]")):
        app.client.raise_workflow_event(instance_id, "APPROVE", data="yes")
    expect(page.locator(".step .name")).to_have_text(["Started", "approve", "repeat", "Completed"])
    expect(page.locator(".heading .pill")).to_have_text("Completed")
    expect(region(page, "Step")).to_contain_text('"yes"')
    expect(region(page, "Steps")).to_be_focused()
    assert page.evaluate("getSelection().toString()") == '"keep me selected"'

    app.client.run("echo", instance_id=instance_id)
    expect(page.locator(".step .name")).to_have_text(["Started", "Completed"])


def test_a_stall_is_found_by_its_reason_and_an_outcome_by_hand_is_marked(app, page):
    instance_id = app.client.start("incomplete")
    app.client.reaches(instance_id, "STALLED")

    visit(page, "/?status=STALLED&stallReason=CODE_NOT_AVAILABLE")
    expect(page.locator("td .stall")).to_have_text("Code not available")
    page.get_by_role("link", name=instance_id).click()
    expect(region(page, "Explanation")).to_contain_text(f"resolve {instance_id} --task 1")
    body = json.dumps({"id": instance_id, "task": 1, "output": "7"})
    as_json = {"Content-Type": "application/json"}
    assert call(app.sidecar.http_port, "POST", "/perdure/v1/resolve", body, as_json).status == 200

    expect(step(page, "absent").filter(has_text="by hand")).to_have_count(1)
    step(page, "by hand").click()
    expect(region(page, "Step")).to_contain_text("given by hand")


@journey
def test_actions_ask_first(app, page):
    visit(page, "/")
    press(page, "Start workflow")
    page.locator("dialog [name=name]").fill("approval")
    page.locator("dialog [name=id]").fill("by-hand")
    press(page.locator("dialog"), "Start")
    press(page, "Terminate")
    page.keyboard.press("Enter")  # The focus begins on Cancel.
    expect(page.locator("dialog")).to_have_count(0)

    act(page, "Suspend")
    app.client.reaches("by-hand", "SUSPENDED")
    act(page, "Resume")
    app.client.reaches("by-hand", "RUNNING")
    act(page, "Purge")
    expect(page.locator("dialog [role=alert]")).to_be_visible()
    press(page, "Cancel")
    press(page, "Raise approve")
    page.locator("dialog textarea").fill("{not JSON")
    press(page.locator("dialog"), "Raise event")
    expect(page.locator("dialog textarea:invalid")).to_be_visible()
    page.locator("dialog textarea").fill(str(BIG_NUMBER))
    press(page.locator("dialog"), "Raise event")
    assert app.client.output("by-hand") == BIG_NUMBER

    expect(page.locator(".heading .pill")).to_have_text("Completed")
    act(page, "Purge")
    app.client.reaches("by-hand", None)
    open_instance(page, "by-hand")
    expect(page.get_by_text("No such workflow")).to_be_visible()


@journey
def test_the_list_filters_pages_and_acts_on_exactly_what_matches(app, page):
    done = [app.client.start("echo", instance_id=f"batch-{n:02}") for n in range(50)]
    waiting = [app.client.start("approval", instance_id=f"batch-w{n}") for n in range(2)]
    bystander = app.client.start("approval")
    for instance_id in done:
        app.client.finished(instance_id)
    ids = page.locator("tbody a.id")

    visit(page, "/")
    expect(region(page, "Concurrency limits")).to_contain_text("0 / 3")
    expect(region(page, "Rate limits")).to_contain_text("<b>sms*activity7 per 1 min")
    expect(page.locator("header.top")).to_contain_text(f"{len(app.sidecars)} worker")
    too_old = {"errorCode": "ERR_UNSUPPORTED", "message": "Upgrade it."}
    page.route("**/api/total?*", lambda route: route.fulfill(status=501, json=too_old))
    page.get_by_label("ID begins with").fill("batch")
    expect(page.locator(".total")).to_have_text("At least 50 workflows match")
    page.unroute("**/api/total?*")
    page.get_by_label("ID begins with").fill("batch-")
    expect(ids).to_have_text([*done, *waiting][:1:-1])
    expect(page.locator(".total")).to_have_text("52 workflows match")
    press(page, "Older")
    expect(ids).to_have_text(["batch-01", "batch-00"])
    page.locator(".tile", has_text="Running").click()
    expect(page).to_have_url(f"{app.url}/?idPrefix=batch-&status=RUNNING")
    page.reload()
    expect(ids).to_have_text(waiting[::-1])

    press(page, "Terminate matching")
    page.get_by_label("Type 2 to confirm").fill("2")
    latecomer = app.client.start("approval", instance_id="batch-late")
    press(page.locator("dialog"), "Terminate")
    expect(page.locator("dialog")).to_contain_text("Terminated 2 of 2.")
    for instance_id in waiting:
        app.client.reaches(instance_id, "TERMINATED")
    assert [app.client.status(each) for each in (bystander, latecomer)] == ["RUNNING"] * 2

    visit(page, "/?status=TERMINATED&idPrefix=batch-")
    press(page, "Purge matching")
    page.get_by_label("Type 2 to confirm").fill("2")
    press(page.locator("dialog"), "Purge")
    expect(page.get_by_text("No workflow matches")).to_be_attached()
    assert app.client.status(done[0]) == "COMPLETED"


def test_terminating_a_family_begins_with_the_parent(app, page):
    app.client.start("delegate", instance_id="family")
    app.client.reaches("family/child", "RUNNING")
    visit(page, "/?idPrefix=family&status=running")
    press(page, "Terminate matching")
    page.get_by_label("Type 2 to confirm").fill("2")

    with page.expect_request("**/api/terminate") as first:
        press(page.locator("dialog"), "Terminate")

    assert first.value.post_data_json["id"] == "family"
    expect(page.locator("dialog")).to_contain_text("Terminated 2 of 2.")


@pytest.mark.parametrize(
    ("query", "advice"),
    [("age=>2d", ">7d"), ("age=>1h&createdBefore=2020-01-31T09:00:00Z", "Remove one")],
)
def test_an_age_that_cannot_be_applied_selects_nothing(page, query, advice):
    visit(page, f"/?{query}")
    expect(page.locator("section.list")).to_contain_text(advice)
    expect(page.get_by_role("button", name="Purge matching")).to_have_count(0)


def test_slow_counts_are_asked_for_seldom(page):
    calls = """async () => {
        const list = new (await import("/static/list.js")).ListPage();
        const [realFetch, realNow] = [window.fetch, performance.now];
        let [now, counted] = [0, []];
        try {
            performance.now = () => now;
            window.fetch = async (url) => {
                if (url.includes("counts")) counted.push(now), (now += 150);
                return { ok: true, json: async () => ({ instances: [] }) };
            };
            for (now of [0, 2000, 15000, 16000]) {
                list.arrive();
                await new Promise((resolve) => setTimeout(resolve));
            }
        } finally {
            list.poll.stop();
            [window.fetch, performance.now] = [realFetch, realNow];
        }
        return counted;
    }"""
    page.goto("/static/list.css")  # Nothing else polls here.
    try:
        assert page.evaluate(calls) == [0, 16000]
    finally:
        page.goto("/")


def test_similar_calls_keep_their_own_attempts(page):
    attempts = """async () => {
        const events = [
            ["taskScheduled", "a", 1], ["taskScheduled", "b", 2],
            ["taskFailed", "a", 1], ["taskFailed", "b", 2], ["timerCreated", "b", 3],
            ["timerFired", "b", 3], ["taskScheduled", "b", 4], ["taskCompleted", "b", 4],
        ].map(([type, taskExecutionId, id], position) => ({
            type, taskExecutionId, position, eventId: id, scheduledId: id, name: "charge",
            at: "2030-01-31T09:00:00Z", timerOrigin: type.includes("timer") && "activityRetry",
        }));
        return (await import("/static/steps.js")).stepsOf(events, null)
            .map((step) => [step.state, step.spans.length, step.pauses.length]);
    }"""
    assert page.evaluate(attempts) == [["failed", 1, 0], ["done", 2, 1]]


def test_ten_thousand_events(page):
    open_instance(page, "long")
    expect(region(page, "Timeline")).to_contain_text("10,002 steps")
    assert page.locator(".step").count() < 50

    region(page, "Steps").press("End")
    region(page, "Steps").press("ArrowUp")
    expect(page.locator(".step[aria-selected=true]")).to_contain_text(f"nap-{TIMERS - 1}")
    expect(page.locator(".step[aria-selected=true]")).to_be_in_viewport()
    region(page, "State").select_option("failed")
    expect(page.locator(".step .name")).to_have_text(["needle"])
    step(page, "needle").click()
    expect(region(page, "Stack trace")).to_have_text("at barn.py, line 7")
    region(page, "State").select_option("")
    page.get_by_label("Filter by name").fill("NAP-999")
    expect(region(page, "Timeline")).to_contain_text("11 of 10,002 steps")


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        (
            '{"a":1.10,"a":[1e400,-0,{ }]}',
            '{\n  "a": 1.10,\n  "a": [\n    1e400,\n    -0,\n    {}\n  ]\n}',
        ),
        (r'["a\\","{\":, \u0041"]', '[\n  "a\\\\",\n  "{\\":, \\u0041"\n]'),
        ("{not JSON", None),
    ],
)
def test_indenting_json_changes_only_white_space(page, text, shown):
    indent = """async (text) => (await import("/static/json.js")).indented(text, false)
        ?.map(([, piece]) => piece).join("")"""
    assert page.evaluate(indent, text) == shown


def test_a_long_wait_is_folded_and_a_slow_activity_is_not(page):
    folds = """async (type) => {
        const step = (type, start, end) => ({spans: [{opened: {type}, start, end}], pauses: []});
        const steps = [step("taskScheduled", 0, 50), step(type, 50, 86400050)];
        const axis = (await import("/static/axis.js")).axisOf(steps, 0, true);
        return [axis.folds.length, axis.place(50) > 0.5, Math.round(axis.place(86400050) * 1000)];
    }"""
    assert page.evaluate(folds, "timerCreated") == [1, True, 1000]
    assert page.evaluate(folds, "taskScheduled") == [0, False, 1000]


@pytest.mark.parametrize(
    ("changes", "status"),
    [
        ({}, 200),
        ({"Host": "localhost:9", "Origin": "http://localhost:9"}, 200),
        ({"X-Perdure-Dashboard": None}, 403),
        ({"Origin": "http://shop.example"}, 403),
        ({"Origin": "http://127.0.0.1:9"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),
        ({"Host": "shop.example", "Origin": "http://shop.example"}, 403),
        ({"Host": "127.0.0.1.shop.example"}, 403),
        ({"Content-Type": "text/plain"}, 415),
    ],
)
def test_only_the_dashboards_own_pages_can_act(app, changes, status):
    headers = MARK | {"Content-Type": "application/json"} | changes
    body = {"name": "echo", "id": new_id()}
    sent = {name: value for name, value in headers.items() if value}
    assert request(app, "POST", "/api/start", sent, body)[0] == status
    assert bool(app.client.status(body["id"])) == (status == 200)


@pytest.mark.parametrize(
    ("method", "path", "headers", "status"),
    [
        ("GET", "/", {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}, 200),
        ("GET", "/", {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "iframe"}, 403),
        ("GET", "/", {"Host": "shop.example"}, 403),
        ("GET", "/api/instances", {}, 403),
        ("GET", "/api/instances?name=%ED%A0%80", MARK, 400),
        ("GET", "/%61pi/instances", {}, 403),
        ("OPTIONS", "/api/purge", {"Origin": "http://shop.example"}, 403),
        ("GET", "/api/purge?id=long", MARK, 405),
        ("GET", "/api/../v1.0/metadata", MARK, 404),
        ("GET", "/static/../server.py", {}, 404),
    ],
)
def test_what_is_served_and_with_which_headers(app, method, path, headers, status):
    found, received, _ = request(app, method, path, headers)
    assert found == status
    assert "frame-ancestors 'none'" in received["Content-Security-Policy"]
    assert "script-src 'self';" in received["Content-Security-Policy"]
    assert "Access-Control-Allow-Origin" not in received


def test_an_outage_is_shown_until_the_sidecar_is_back(app, page):
    visit(page, "/?idPrefix=long")
    expect(page.locator("tbody a.id")).to_have_text(["long"])
    app.sidecar.kill()
    try:
        expect(page.locator(".outage")).to_contain_text(f"{app.sidecar.http_port} does not answer")
        expect(page.locator("tbody a.id")).to_have_text(["long"])
    finally:
        app.sidecar.start()
    expect(page.locator(".outage")).to_have_count(0)
    eventually(lambda: app.client.status("long"))
