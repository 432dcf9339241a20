"""What holds on every page: the keyboard, a phone's width, and users' text as text."""

import json
import re
from urllib.parse import urlencode

from playwright.sync_api import expect

from tests.support.dashboard import HOSTILE, ask, region, visit

WORKFLOW = {"workflowPolicies": [{"name": "<img*WWW*", "maxRunning": 1}]}

PAST_THE_EDGE = """() => {
    const edge = document.documentElement.clientWidth + 1;
    const isClipped = (node) => node !== document.body && (
        getComputedStyle(node).overflowX !== "visible" || isClipped(node.parentElement));
    const past = [...document.querySelectorAll("#app *")]
        .filter((node) => node.getBoundingClientRect().right > edge)
        .filter((node) => !isClipped(node.parentElement))
        .map((node) => `${node.localName}.${node.getAttribute("class")}`);
    return document.documentElement.scrollWidth > edge ? ["the page", ...past] : past;
}"""


def register(runtime):
    def hostile(ctx, value):
        ctx.set_custom_status(HOSTILE)
        if value == "wait":
            yield ctx.wait_for_external_event(HOSTILE)
        yield ctx.call_activity(f"{HOSTILE}!", input=HOSTILE)

    def refuse(_, value):
        raise ValueError(value)

    runtime.register_workflow(hostile, name=HOSTILE)
    runtime.register_activity(refuse, name=f"{HOSTILE}!")


def test_every_page_fits_a_phone_and_shows_hostile_text_as_text(app, page):
    def url(path, **parameters):
        return f"{path}?{urlencode(parameters)}"

    word = "W" * 40
    failed, waiting, queued = (f"{n}<img src=x>\u202e{word}" for n in range(3))
    app.client.finished(app.client.start(HOSTILE, HOSTILE, instance_id=failed))
    fields = {"workflow": HOSTILE, "cron": "@yearly", "input": json.dumps(HOSTILE)}
    ask(app, "create-schedule", name=word[:30], **fields)
    app.client.finished(ask(app, "trigger-schedule", name=word[:30])["id"])
    app.client.reaches(app.client.start(HOSTILE, "wait", instance_id=waiting), "RUNNING")
    ask(app, "start", name=HOSTILE, id=queued)
    pages = {
        url("/overview", name=HOSTILE): "ValueError in",
        url("/", name=HOSTILE): failed,
        url("/instance", id=failed): "3 steps",
        url("/instance", id=waiting): "W" * 90,
        url("/instance", id=queued): "<img*WWW*",
        url("/instance", id=HOSTILE): "No such workflow",
        "/schedules": HOSTILE,
        url("/schedule", name=word[:30]): "_manual",
        url("/schedule", name=HOSTILE): "is not a schedule name",
        "/limits": "<img*WWW*",
        url("/limits", behind="maxRunning/workflow/<img*WWW*"): queued,
        url("/limits", behind=HOSTILE): "no limit with the key",
    }
    known = "async () => (await import('/static/pages.js')).PAGES.map(({ path }) => path)"
    assert {path.partition("?")[0] for path in pages} == set(page.evaluate(known))

    page.set_viewport_size({"width": 390, "height": 800})
    too_wide = {}
    try:
        for path, text in pages.items():
            visit(page, path)
            expect(page.locator("main")).to_contain_text(text)
            assert page.locator("main img, main b:text('&')").count() == 0, path
            if past := page.evaluate(PAST_THE_EDGE):
                too_wide[path] = past
        assert too_wide == {}
    finally:
        ask(app, "delete-schedule", name=word[:30])
        for instance_id in (queued, waiting):
            ask(app, "purge", id=instance_id, force=True)


def test_the_frame_works_by_keyboard(page):
    page.goto("/schedules")
    expect(page).to_have_title("Schedules · orders · Perdure")
    page.keyboard.press("Tab")
    expect(page.get_by_role("button", name="Skip to the page")).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.locator("main")).to_be_focused()

    region(page, "Sections").get_by_role("link", name="Limits").press("Enter")
    expect(page).to_have_title(re.compile("^Limits and workers"))
    expect(page.locator("main")).to_be_focused()
    expect(region(page, "Sections").locator("[aria-current=page]")).to_have_text("Limits")

    region(page, "Sections").get_by_role("link", name="Workflows").press("Enter")
    page.get_by_label("ID begins with").press("x")
    expect(page).to_have_url(re.compile("idPrefix=x"))
    expect(page.get_by_label("ID begins with")).to_be_focused()
