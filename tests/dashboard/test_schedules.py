"""The pages for schedules."""

import re
from datetime import UTC, datetime

from playwright.sync_api import expect

from tests.support.dashboard import HOSTILE, MARKUP, act, ask, journey, press, region, visit
from tests.support.waiting import eventually

YEARLY = "0 0 1 1 *"


def status_of(app, name):
    return ask(app, f"schedule?name={name}").get("status")


@journey
def test_a_schedule_is_triggered_paused_resumed_and_deleted(app, page):
    fields = {"workflow": "approval", "cron": YEARLY, "input": '{"batch": 500}', "repeats": 3}
    ask(app, "create-schedule", name="invoices", **fields)
    app.client.run("echo", instance_id="invoices_of_someone_else")
    dialog, actions = page.locator("dialog"), region(page, "Actions")
    visit(page, "/schedules")
    page.get_by_role("link", name="invoices", exact=True).click()
    expect(region(page, "Next runs").locator("p")).to_have_count(3)
    expect(region(page, "Input")).to_contain_text('"batch": 500')
    expect(region(page, "Recent runs")).to_contain_text("It has started none yet.")

    press(actions, "Trigger")
    expect(dialog).to_contain_text("one run of approval, with the schedule's input")
    expect(dialog).to_contain_text("run 1 of 3")
    assert ask(app, "schedule?name=invoices")["runs"] == 0
    press(dialog, "Trigger")
    expect(region(page, "Runs").locator("a")).to_have_text([re.compile("^invoices_.*_manual$")])
    press(actions, "Trigger")
    expect(dialog).to_contain_text("the two will overlap")
    press(dialog, "Cancel")

    act(page, "Pause")
    expect(actions.get_by_role("button")).to_have_text(["Trigger", "Resume", "Delete"])
    assert status_of(app, "invoices") == "PAUSED"
    act(page, "Resume")
    expect(page.locator(".heading .pill")).to_have_text("Active")

    run = ask(app, "schedule?name=invoices")["lastRun"]["id"]
    region(page, "Runs").get_by_role("link").click()
    expect(page.locator("h1")).to_have_text(run)
    page.go_back()
    press(actions, "Delete")
    expect(dialog).to_contain_text("The runs that it has started are kept")
    press(dialog, "Delete")
    expect(page.locator("h1")).to_have_text("Schedules")
    assert (status_of(app, "invoices"), app.client.status(run)) == (None, "RUNNING")
    visit(page, "/schedule?name=invoices")
    expect(page.locator("main")).to_contain_text("Cannot show this schedule")


def test_skipped_times_failed_runs_and_undelivered_starts_are_shown(app, page):
    made = {
        "busy": {"workflow": "approval", "cron": "@every 1s", "skipOverlap": True},
        "broken": {"workflow": MARKUP, "cron": YEARLY, "input": '"no stock"', "repeats": 1},
        "abroad": {"workflow": HOSTILE[:20], "cron": "@every 1s", "targetAppId": "mailer"},
    }
    for name, fields in made.items():
        ask(app, "create-schedule", name=name, **fields)
    try:
        ask(app, "trigger-schedule", name="busy")
        app.client.finished(ask(app, "trigger-schedule", name="broken")["id"])
        visit(page, "/schedule?name=broken")
        expect(region(page, "Runs")).to_contain_text("no stock")
        expect(region(page, "Actions").get_by_role("button")).to_have_text(["Delete"])

        eventually(lambda: ask(app, "schedule?name=busy")["overlapped"])
        visit(page, "/schedule?name=busy")
        expect(page.locator("main")).to_contain_text("skipped, because the last run had not")

        eventually(lambda: ask(app, "schedule?name=abroad")["undelivered"])
        visit(page, "/schedule?name=abroad")
        expect(page.locator("main .advice")).to_contain_text("1 run could not be started yet")
        expect(region(page, "Recent runs")).to_contain_text("does not cover the app 'mailer'")
        press(region(page, "Actions"), "Delete")
        expect(page.locator("dialog")).to_contain_text("gives up 1 undelivered start")
    finally:
        for name in made:
            ask(app, "delete-schedule", name=name)


def test_schedules_are_listed_fifty_at_a_time(app, page):
    names = [f"a-{n:02}" for n in range(51)]
    for name in names:
        ask(app, "create-schedule", name=name, workflow="echo", cron=YEARLY)
    try:
        links = page.locator("tbody a[href^='/schedule?']")
        visit(page, "/schedules")
        expect(links).to_have_text(names[:50])
        page.get_by_role("link", name="Next page").press("Enter")
        expect(links.first).to_have_text(names[50])
        expect(page.get_by_role("link", name="Next page")).to_have_count(0)
        page.get_by_role("link", name="First page").press("Enter")
        expect(links).to_have_count(50)
    finally:
        for name in names:
            ask(app, "delete-schedule", name=name)


def test_a_run_that_was_refused_is_the_schedules_problem(app, page):
    fields = {"name": "clash", "workflow": "echo", "cron": YEARLY}
    ask(app, "create-schedule", **fields)
    try:
        due = datetime.now(UTC)
        taken = f"{ask(app, 'schedule?name=clash')['runIdPrefix']}{due:%Y%m%dT%H%M%S}Z"
        app.client.start("approval", instance_id=taken)
        ask(app, "create-schedule", **fields, startAt=due.isoformat(), overwrite=True)
        problem = f"The run '{taken}' was not started"
        visit(page, "/schedule?name=clash")
        expect(page.locator("main .problem")).to_contain_text(problem)
        expect(page.locator("main")).to_contain_text("1 refused when the run was to start.")
        visit(page, "/schedules")
        expect(page.locator("tr", has_text="clash").locator(".trouble")).to_contain_text(problem)
    finally:
        ask(app, "delete-schedule", name="clash")
