"""One dashboard for the three apps of a run file, in Chromium."""

import re
import shutil

from playwright.sync_api import expect

from tests.support.dashboard import region, step
from tests.support.run import EXAMPLES, Run
from tests.support.waiting import TIMEOUT_SECONDS


def test_one_dashboard_follows_a_workflow_from_app_to_app(tmp_path, chromium):
    shutil.copytree(EXAMPLES / "multi_app", tmp_path / "shop", ignore=shutil.ignore_patterns(".*"))
    with Run(tmp_path, "-f", "shop", "--dashboard") as run:
        run.says("The dashboard is at")
        order = ("-i", "order-1", "-x", '{"amount": 7, "address": "Quay 1"}')
        assert run.perdure("wf", "run", "process_order", "-a", "orders", *order).returncode == 0
        page = chromium.new_page(base_url=re.search(r"dashboard is at (\S+)", run.errors)[1])
        page.set_default_timeout(TIMEOUT_SECONDS * 1000)
        problems = []
        page.on("pageerror", problems.append)
        switch = page.get_by_role("combobox", name="App", exact=True)

        def follow(name):
            page.get_by_role("link", name=name, exact=True).first.click()

        page.goto("/")
        expect(switch.locator("option")).to_have_text(["orders", "payments", "shipping"])
        follow("order-1")
        follow("order-1-parcel")
        expect(switch).to_have_value("shipping")

        page.locator("[aria-label=Actions]").get_by_role("button", name="Raise event").click()
        page.locator("dialog").get_by_label("Event name").fill("delivered")
        page.locator("dialog").get_by_role("button", name="Raise event").click()
        follow("Workflows")
        expect(page.locator("tbody tr")).to_have_text([re.compile("order-1-parcel")])
        follow("order-1-parcel")
        expect(page.locator("h1")).to_contain_text("order-1-parcel")
        follow("order-1")
        expect(switch).to_have_value("orders")
        expect(page.locator("main")).to_contain_text("paid $7; delivered to Quay 1")

        step(page, "payments").first.locator(".track").click()
        region(page, "Step").get_by_role("link", name="payments").click()
        expect(page).to_have_title(re.compile("payments"))
        follow("Limits")
        switch.select_option("shipping")
        expect(page).to_have_title("Limits and workers · shipping · Perdure")
        page.goto("/?app=gone")
        expect(page.get_by_role("alert")).to_contain_text("does not cover the app 'gone'")
        page.close()
        assert problems == []
