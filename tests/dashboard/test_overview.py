"""The overview, and finding workflows in the list by when they ended."""

from urllib.parse import urlencode

from playwright.sync_api import expect

from tests.support.dashboard import HOSTILE, journey, press, region, rows, visit

PHONE = {"width": 390, "height": 800}
WORKFLOW = {"activityPolicies": [{"name": "unshipped", "onMissing": "stall"}]}
mended = set()


def register(runtime):
    def collect(ctx, value):
        if value not in mended:
            raise ConnectionError(f"no route for {ctx.workflow_id}")

    def invoice(ctx, value):
        if value == "late":
            yield ctx.wait_for_external_event("go")
        if value == "malformed":
            raise KeyError("sku")
        yield ctx.call_activity("unshipped" if value == "stuck" else "collect", input=value)

    def spoil(ctx, value):
        raise type(HOSTILE, (Exception,), {})(HOSTILE)

    def spoiled(ctx, value):
        yield ctx.call_activity(f"spoil {HOSTILE}")

    runtime.register_activity(collect)
    runtime.register_activity(spoil, name=f"spoil {HOSTILE}")
    runtime.register_workflow(invoice)
    runtime.register_workflow(spoiled, name=f"spoiled {HOSTILE}")


def fail(app, value, *ids):
    for instance_id in ids:
        app.client.reaches(app.client.start("invoice", value, instance_id=instance_id), "FAILED")


def purge(app):
    for row in rows(app, name="invoice"):
        app.client.purge_workflow(row["id"])


def overflows(page):
    return page.evaluate(
        """() => [document.documentElement, ...document.querySelectorAll(".list .scroll")]
            .some((node) => node.scrollWidth > node.clientWidth)"""
    )


@journey
def test_an_old_workflow_that_has_just_failed_is_found_by_its_end(app, page):
    app.client.reaches(app.client.start("invoice", "late", instance_id="bill-old"), "RUNNING")
    fail(app, "malformed", "bill-new")
    app.client.raise_workflow_event("bill-old", "go")
    app.client.reaches("bill-old", "FAILED")
    app.client.reaches(app.client.start("approval", instance_id="bill-open"), "RUNNING")
    ids, [new] = page.locator("tbody a.id"), rows(app, idPrefix="bill-new")

    visit(page, "/?" + urlencode({"status": "FAILED", "createdAfter": new["createdAt"]}))
    expect(ids).to_have_text(["bill-new"])
    expect(page.locator(".filters .chip")).to_contain_text("Created after")

    visit(page, "/?idPrefix=bill-&age=<1h")
    expect(ids).to_have_text(["bill-open", "bill-new", "bill-old"])
    expect(region(page, "Created").locator(":checked")).to_have_text("Created in the last hour")
    region(page, "Ended").select_option(label="Ended in the last hour")
    expect(ids).to_have_text(["bill-old", "bill-new"])
    expect(page.locator("th[aria-sort]")).to_have_text("Ended")
    expect(page.locator("[data-label=Ended] time").last).to_have_attribute(
        "datetime", new["endedAt"]
    )
    expect(page.locator(".total")).to_have_text("2 workflows match")
    expect(page.locator(".summary button")).to_have_text(["Rerun matching", "Purge matching"])
    region(page, "Order").select_option("created")
    expect(ids).to_have_text(["bill-new", "bill-old"])

    page.set_viewport_size(PHONE)
    error = "Activity task #2 failed: no route for bill-old"
    expect(page.locator("tbody tr").last.locator("td.muted")).to_have_text(error)
    assert not overflows(page)
    region(page, "Ended").select_option(label="Ended over an hour ago")
    expect(page.get_by_text("No workflow matches")).to_be_visible()
    purge(app)


@journey
def test_one_bug_is_one_line_that_leads_to_its_list_and_its_repair(app, page):
    fail(app, "outage", "bill-0", "bill-1", "bill-2")
    fail(app, "malformed", "bill-bad")
    app.client.reaches(app.client.start("invoice", "stuck", instance_id="bill-stuck"), "STALLED")
    visit(page, "/overview?name=invoice")
    lines, dialog = page.locator(".groups .group"), page.locator("dialog")
    try:
        expect(lines).to_have_text(
            [
                "3 invoice ConnectionError in collect",
                "1 invoice KeyError",
                "1 invoice Code not available",
            ]
        )
        expect(page.locator(".message code")).to_contain_text("resolve bill-stuck")
        press(page, "Retry 1…")
        expect(dialog).to_contain_text("bill-stuck")
        page.keyboard.press("Escape")
    finally:
        app.client.terminate_workflow("bill-stuck")
        app.client.reaches("bill-stuck", "TERMINATED")
    press(page, "Refresh")
    sums = ["Started 5", "Completed 0", "Failed 4", "Terminated 1"]
    expect(page.locator(".series .sum")).to_have_text(sums)
    expect(page.get_by_role("img", name="Failed: at most")).to_be_visible()

    page.get_by_text("Show as a table").press("Enter")
    page.locator(".figures td:last-child a").press("Enter")
    expect(page.locator("tbody a.id")).to_have_text(["bill-stuck"])
    page.go_back()
    lines.first.press("Enter")
    expect(page.locator("tbody a.id")).to_have_text(["bill-2", "bill-1", "bill-0"])
    expect(page.locator(".filters .chip").last).to_contain_text("ConnectionError in collect")
    page.go_back()

    mended.add("outage")
    press(page, "Rerun 3…")
    page.get_by_label("Type 3 to confirm").fill("3")
    press(dialog, "Rerun")
    expect(dialog).to_contain_text("3 of 3")
    expect(dialog.get_by_role("button")).to_have_text(["Close"])
    page.keyboard.press("Escape")
    expect(dialog).to_have_count(0)
    copies = [row["id"] for row in rows(app, name="invoice")][:-5]
    assert [app.client.output(each) for each in copies] == [None] * 3
    mended.clear()
    purge(app)


def test_users_text_stays_text_in_the_overview_and_fits_a_phone(app, page):
    name = f"spoiled {HOSTILE}"
    app.client.reaches(instance_id := app.client.start(name), "FAILED")
    page.set_viewport_size(PHONE)
    visit(page, "/overview?" + urlencode({"name": name}))
    page.get_by_role("link", name="7 days").click()
    expect(page.locator(".overview[aria-busy=false] .cause bdi")).to_have_text(
        [HOSTILE, f"spoil {HOSTILE}"]
    )
    assert (page.locator("main img, main b").count(), overflows(page)) == (0, False)
    page.locator(".groups .group").click()
    expect(page.locator("tbody a.id")).to_have_text([instance_id])
    expect(page.locator(".filters .chip bdi").first).to_have_text(HOSTILE)
    assert (page.locator(".list img, .list b").count(), overflows(page)) == (0, False)

    visit(page, "/overview?period=fortnight")
    expect(page.locator("main")).to_contain_text("Write it like 90m")
