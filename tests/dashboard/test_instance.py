"""A workflow's page and the dialogs of its actions, single and bulk."""

import re
import threading
from collections import Counter
from datetime import timedelta

import pytest
from dapr.ext.workflow import RetryPolicy, when_all, when_any
from playwright.sync_api import expect

from tests.support.dashboard import (
    HOSTILE,
    act,
    journey,
    open_instance,
    press,
    region,
    rows,
    step,
    visit,
)
from tests.support.hub import new_id
from tests.support.waiting import eventually

WORKFLOW = {
    "activityConcurrencyLimits": [{"name": "hold", "maxConcurrent": 1}],
    "activityPolicies": [
        {"name": "unwritten", "onMissing": "stall"},
        {"name": "hold", "timeout": "1h"},
        {"name": "dawdle", "timeout": "1s"},
        {"name": "rationed", "rateLimit": {"count": 1, "per": "1h"}, "priority": 2},
    ],
    "workflowPolicies": [{"name": "solo", "maxRunning": 1}],
}
PHONE = {"width": 390, "height": 760}

calls, mended, runtimes = Counter(), set(), []
"""What ran for each order, the orders whose shipping works now, and the workers."""
released = threading.Event()


def register(runtime):
    def work(ctx, asked):
        name, order = asked
        calls[order, name] += 1
        if (name, calls[order, name]) == ("debit", 1) or (name == "ship" and order not in mended):
            raise ConnectionError(f"{name} is down")

    def saga(ctx, order):
        twice = RetryPolicy(
            first_retry_interval=timedelta(milliseconds=10), max_number_of_attempts=2
        )
        yield ctx.call_activity("debit", input=["debit", order], retry_policy=twice)
        try:
            yield ctx.call_activity("ship", input=["ship", order], retry_policy=twice)
        except Exception:
            yield ctx.call_activity("refund", input=["refund", order])
            raise
        return "shipped"

    def outsource(ctx, order):
        yield ctx.call_child_workflow("saga", input=order)

    def brood(ctx, _):
        yield when_all([ctx.call_child_workflow("approval") for _ in range(2)])

    def rounds(ctx, left):
        if left:
            return ctx.continue_as_new(left - 1)
        yield ctx.wait_for_external_event("approve")

    def race(ctx, _):
        yield when_any([ctx.wait_for_external_event(name) for name in ("approve", "reject")])
        return (yield ctx.wait_for_external_event("paid"))

    def call(ctx, name):
        return (yield ctx.call_activity(name))

    def hostile_parent(ctx, _):
        yield ctx.call_child_workflow("echo", instance_id=f"{ctx.instance_id}/last-of-all")
        yield ctx.call_activity(HOSTILE, input=["ship", HOSTILE])

    def solo(ctx, _):
        yield ctx.wait_for_external_event("go")

    for name in ("debit", "ship", "refund", HOSTILE):
        runtime.register_activity(lambda ctx, asked: work(ctx, asked), name=name)
    for name in ("hold", "dawdle"):
        runtime.register_activity(lambda ctx, _: released.wait(), name=name)
    for workflow in (saga, outsource, brood, rounds, race, call, hostile_parent, solo):
        runtime.register_workflow(workflow)
    runtimes.append(runtime)


@pytest.fixture
def p(app):
    """A prefix for this test's IDs. What it leaves unfinished is ended."""
    prefix = new_id()[:8]
    released.clear()
    yield prefix
    released.set()
    for row in rows(app, idPrefix=prefix, status="PENDING,RUNNING,SUSPENDED,STALLED"):
        app.client.terminate_workflow(row["id"])


def begin(app, name, instance_id, value=None, until="RUNNING"):
    app.client.reaches(app.client.start(name, value, instance_id=instance_id), until)
    return instance_id


def begin_broods(app, p):
    parents = [begin(app, "brood", p + n) for n in "12"]
    eventually(lambda: len(rows(app, idPrefix=p, status="RUNNING")) == 6)
    return parents


def bulk(page, query, verb):
    visit(page, f"/?{query}")
    press(page, f"{verb} matching")
    return page.locator("dialog")


def confirm(dialog, number, verb):
    dialog.get_by_label(f"Type {number} to confirm").fill(str(number))
    press(dialog, verb)


@journey
def test_a_failure_is_found_and_rerun_from_the_step_that_failed(app, page, p):
    begin(app, "saga", p, p, "FAILED")
    visit(page, f"/?status=FAILED&idPrefix={p}")
    page.get_by_role("link", name=p, exact=True).click()
    expect(region(page, "Explanation").locator("h2")).to_contain_text("activity 'ship'")
    event_id = step(page, "ship").locator(".position").inner_text()
    mended.add(p)

    press(region(page, "Actions"), "Rerun")
    expect(page.get_by_label("Begin at")).to_have_value(event_id)
    expect(region(page, "Runs again").locator("code")).to_have_text(["ship"])
    expect(region(page, "Runs again if the code reaches it").locator("code")).to_have_text("refund")
    expect(region(page, "Kept, and not run again").locator("code")).to_have_text(["debit"])
    press(page.locator("dialog"), "Rerun")

    expect(page.locator("main > .facts")).to_contain_text(f"Rerun of{p} from event {event_id}")
    copy = page.locator("h1").inner_text()
    assert app.client.output(copy) == "shipped"
    assert [calls[p, name] for name in ("debit", "ship", "refund")] == [2, 3, 1]
    page.locator("main > .facts").get_by_role("link", name=p).click()
    expect(page.locator("main > .facts").get_by_role("link", name=copy)).to_be_visible()
    press(region(page, "Actions"), "Rerun")
    expect(page.locator("dialog")).to_contain_text(f"It has 1 rerun already: {copy}")
    page.get_by_label("Begin at").select_option(index=1)
    expect(region(page, "Runs again").locator("li")).to_have_text(["activity debit completed"])


def test_a_rerun_from_a_child_says_that_the_child_starts_afresh(app, page, p):
    begin(app, "outsource", p, p, "FAILED")
    open_instance(page, p)
    press(region(page, "Actions"), "Rerun")
    expect(page.locator("dialog .advice")).to_contain_text("starts from its beginning")

    dialog = bulk(page, f"idPrefix={p}", "Rerun")
    expect(dialog.get_by_label("Include 1 that may do a step twice")).not_to_be_checked()
    expect(dialog.locator("h2")).to_have_text("Rerun 0 failed workflows?")


@journey
def test_a_bulk_rerun_makes_one_copy_of_each_however_often_it_is_confirmed(app, page, p):
    orders = [begin(app, "saga", p + n, p + n, "FAILED") for n in "12"]
    mended.add(orders[0])

    dialog = bulk(page, f"idPrefix={p}&status=FAILED", "Rerun")
    expect(dialog.locator("h2")).to_have_text("Rerun 0 failed workflows?")
    dialog.get_by_label("Include 2 that may do a step twice").press("Space")
    expect(dialog.locator(".advice")).to_contain_text("What was undone stays undone.")
    expect(region(page, "Begins at")).to_contain_text("activity ship in 2")
    expect(region(page, "May be done twice")).to_contain_text("refund in 2")
    confirm(dialog, 2, "Rerun")
    expect(dialog).to_contain_text("Reran 2 of 2.")
    eventually(lambda: len(rows(app, idPrefix=p, status="COMPLETED,FAILED")) == 4)

    dialog = bulk(page, f"idPrefix={p}", "Rerun")
    expect(dialog).to_contain_text("Left out: 2 with a rerun already.")
    expect(dialog.locator("h2")).to_have_text("Rerun 0 failed workflows?")
    dialog.get_by_label("Include 1 that began as a rerun").check()
    dialog.get_by_label("Include 1 that may do a step twice").check()
    expect(dialog.locator("h2")).to_have_text("Rerun 1 failed workflow?")
    assert [calls[order, "debit"] for order in orders] == [2, 2]


@journey
def test_a_stall_can_be_suspended_resumed_and_retried(app, page, p, monkeypatch):
    first, second = (begin(app, "call", p + n, "unwritten", "STALLED") for n in "12")
    open_instance(page, first)
    act(page, "Suspend")
    expect(page.locator(".heading .pill")).to_have_text(["Stalled", "Suspended"])
    act(page, "Resume")
    expect(page.locator(".heading .pill")).to_have_text(["Stalled"])

    with page.expect_response("**/api/retry") as retried:
        act(page, "Retry")
    assert retried.value.ok
    app.client.reaches(first, "STALLED")
    dialog = bulk(page, f"idPrefix={p}", "Retry")
    expect(dialog.locator("h2")).to_have_text("Retry 2 stalled workflows?")
    for runtime in runtimes:
        registry = runtime._WorkflowRuntime__worker._registry  # As a new release would.
        monkeypatch.setitem(registry.activities, "unwritten", lambda ctx, value: "written")
    confirm(dialog, 2, "Retry")
    expect(dialog).to_contain_text("Retried 2 of 2.")
    assert [app.client.output(each) for each in (first, second)] == ["written"] * 2


@journey
def test_an_activity_is_resolved_with_an_output_or_an_error(app, page, p):
    holder = begin(app, "call", p + "1", "hold")
    open_instance(page, holder)
    expect(region(page, "Explanation")).to_contain_text("timeout 1 h")
    expect(region(page, "Explanation")).to_contain_text("A worker has it")

    press(page, "Resolve hold")
    page.locator("dialog textarea").fill('"by hand"')
    press(page.locator("dialog"), "Resolve")
    assert app.client.output(holder) == "by hand"

    open_instance(page, begin(app, "call", p + "2", "hold"))
    step(page, "hold").click()
    press(region(page, "Step"), "Resolve")
    page.get_by_label("Outcome").select_option("error")
    page.get_by_label("Error message").fill("the bank says no")
    page.keyboard.press("Enter")
    expect(region(page, "Explanation")).to_contain_text("the bank says no")


def test_a_wait_links_to_the_policy_behind_it_and_a_timeout_is_named(app, page, p):
    begin(app, "call", p + "late", "dawdle")
    begin(app, "call", p + "1", "hold"), begin(app, "solo", p + "2")
    waiting = {"this limit": begin(app, "call", p + "3", "hold")}
    waiting["this rate"] = begin(app, "call", p + "5", "rationed")
    waiting["this maxRunning"] = begin(app, "solo", p + "4", until="PENDING")

    for policy, instance_id in waiting.items():
        open_instance(page, instance_id)
        expect(page.get_by_role("link", name=f"See {policy}")).to_have_attribute("href", "/limits")

    def behind_busy_workers(route):  # Really blocking the worker would hold up the other tests.
        explained = route.fetch().json()
        explained["waits"][0]["kind"] = "turn"
        route.fulfill(json=explained)

    page.route("**/api/explain?*", behind_busy_workers, times=1)
    open_instance(page, waiting["this rate"])
    expect(page.get_by_role("link", name="See the priorities")).to_have_attribute("href", "/limits")
    expect(region(page, "Explanation")).to_contain_text("priority 2")
    app.client.reaches(p + "late", "FAILED")
    open_instance(page, p + "late")
    expect(step(page, "dawdle")).to_contain_text("timed out")


@journey
def test_bulk_terminate_counts_parents_and_bulk_purge_counts_children(app, page, p):
    parents = begin_broods(app, p)

    dialog = bulk(page, f"idPrefix={p}", "Terminate")
    expect(dialog.locator("h2")).to_have_text("Terminate 6 unfinished workflows?")
    expect(dialog).not_to_contain_text("will see")
    dialog = bulk(page, f"idPrefix={p}&name=approval", "Terminate")
    expect(dialog).to_contain_text("2 parents will see a child fail")
    dialog.get_by_label("Reason").fill("a bad batch")
    confirm(dialog, 4, "Terminate")
    expect(dialog).to_contain_text("Terminated 4 of 4.")
    for parent in parents:
        error = app.client.finished(parent).failure_details.message
        assert re.search(f"""'{parent}:.*' was terminated: "a bad batch\"""", error)

    dialog = bulk(page, f"idPrefix={p}&name=brood", "Purge")
    expect(dialog.locator("h2")).to_have_text("Purge 6 finished workflows?")
    dialog.get_by_label("Purge their children too").uncheck()
    expect(dialog.locator("h2")).to_have_text("Purge 2 finished workflows?")
    dialog.get_by_label("Purge their children too").check()
    confirm(dialog, 6, "Purge")
    expect(dialog).to_contain_text("Purged 2 of 2. 4 child workflows went with them.")
    assert rows(app, idPrefix=p) == []


def test_ending_one_workflow_names_its_children_and_its_parent(app, page, p):
    parent = begin_broods(app, p)[0]
    dialog = page.locator("dialog")

    open_instance(page, rows(app, parent=parent)[0]["id"])
    press(page, "Terminate")
    expect(dialog.locator(".advice")).to_have_text(re.compile(f"1 parent will see.*{parent}$"))
    open_instance(page, parent)
    press(page, "Purge")
    expect(dialog).to_contain_text("refused unless you force it")
    dialog.get_by_label("Force it").check()
    expect(dialog.locator("h2")).to_have_text("Purge 3 workflows?")
    page.keyboard.press("Escape")
    expect(page.get_by_role("button", name="Purge")).to_be_focused()
    page.keyboard.press("Shift+Tab")
    page.keyboard.press("Enter")
    expect(dialog).to_contain_text("It also terminates 2 child workflows")
    page.keyboard.press("Shift+Tab")
    page.keyboard.press("Space")
    expect(dialog).to_contain_text("It leaves running 2 child workflows")
    for key in ("Tab", "Tab", "Enter"):
        page.keyboard.press(key)

    app.client.reaches(parent, "TERMINATED")
    assert len(rows(app, parent=parent, status="RUNNING")) == 2


def test_a_workflow_that_has_continued_as_new_says_so(app, page, p):
    open_instance(page, begin(app, "rounds", p, 2))

    facts = page.locator("main > .facts")
    expect(facts).to_contain_text(re.compile("First created.*Generation3Last continued as new"))
    first, last = (time.get_attribute("datetime") for time in facts.locator("time").all()[:2])
    assert first < last == rows(app, idPrefix=p)[0]["createdAt"]


def test_only_an_open_wait_gets_advice_and_a_padded_name_is_trimmed(app, page, p):
    begin(app, "race", p)
    app.client.raise_workflow_event(p, "approve")
    open_instance(page, p)

    advice = region(page, "Explanation")
    expect(advice.get_by_role("listitem").filter(has_text="reject")).to_contain_text("no longer")
    expect(advice.locator(".remedy:not(:empty)")).to_have_text(["Raise the event 'paid'."])
    expect(advice.get_by_role("button")).to_have_count(1)
    press(page, "Raise event")
    page.get_by_label("Event name").fill(" paid ")
    page.get_by_label("Data").fill("7")
    press(page.locator("dialog"), "Raise event")
    assert app.client.output(p) == 7


def test_an_action_that_was_sent_is_never_shown_as_cancelled(app, page, p):
    ids = [begin(app, "approval", f"{p}{n}") for n in range(6)]
    dialog, held = page.locator("dialog"), []
    page.route(re.compile("/api/(suspend|terminate)"), lambda route: held.append(route))
    try:
        open_instance(page, ids[0])
        act(page, "Suspend")
        expect(dialog).to_contain_text("has been sent, and cannot be taken back")
        dialog.get_by_role("button", name="Cancel").click(force=True)
        page.keyboard.press("Escape")
        expect(dialog).to_be_visible()
        visit(page, "/")
        expect(page.locator(".notice")).to_contain_text("cannot be taken back")
        held.pop().continue_()
        app.client.reaches(ids[0], "SUSPENDED")

        confirm(bulk(page, f"idPrefix={p}", "Terminate"), 6, "Terminate")
        press(dialog, "Stop")
        eventually(lambda: page.evaluate("1") and len(held) == 4)
        for route in held:
            route.continue_()
        expect(dialog).to_contain_text("Terminated 4 of 6. It stopped with 2 not sent.")
        assert len(rows(app, idPrefix=p, status="TERMINATED")) == 4
    finally:
        page.unroute_all()


def test_the_page_and_its_dialogs_fit_a_phone_and_keep_text_as_text(app, page, p):
    instance_id = begin(app, "hostile_parent", p + HOSTILE, until="FAILED")
    page.set_viewport_size(PHONE)
    overflowing = """() => [document.documentElement, ...document.querySelectorAll("dialog")]
        .filter((node) => node.scrollWidth > node.clientWidth).length"""
    shows_its_end = """(link) => {
        const [whole, shown] = [link, link.parentNode].map((node) => node.getBoundingClientRect());
        return shown.width > 40 && whole.right <= shown.right + 1;
    }"""

    open_instance(page, instance_id)
    assert step(page, "echo").get_by_role("link").evaluate(shows_its_end)
    step(page, "echo").locator(".name").click()
    expect(region(page, "Step")).to_contain_text(f"{instance_id}/last-of-all")
    assert page.evaluate(overflowing) == 0
    for action in ("Rerun", "Purge"):
        press(region(page, "Actions"), action)
        expect(page.locator("dialog li code").first).to_contain_text(HOSTILE)
        assert page.evaluate(overflowing) == 0
        assert page.locator("main img, main b, dialog img, dialog b").count() == 0
        page.keyboard.press("Escape")
