"""The page for limits and workers, and the same figures on the command line."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect
from typer.testing import CliRunner

from perdure_cli.main import app as perdure
from tests.support.cluster import await_even_placement
from tests.support.dashboard import ask, journey, region, visit
from tests.support.scale import FULL
from tests.support.waiting import eventually

WORKFLOW = {
    "activityConcurrencyLimits": [{"name": "print_label", "maxConcurrent": 2}],
    "workflowPolicies": [{"name": "label*", "maxRunning": 6}],
}
printer_works = threading.Event()


def register(runtime):
    def label(ctx, _):
        yield ctx.call_activity("print_label")

    runtime.register_workflow(label)
    runtime.register_activity(lambda *_: printer_works.wait(600), name="print_label")


def command(app, *arguments, status=0):
    line = ["limits", *arguments, "--address", app.sidecar.http_url]
    with ThreadPoolExecutor() as thread:  # Playwright holds this thread's event loop.
        done = thread.submit(CliRunner().invoke, perdure, line).result()
    assert done.exit_code == status, done.output
    return done


@pytest.fixture
def labels(app):
    """Two of them print, four wait for the printer, and two wait to start."""
    printer_works.clear()
    ids = [app.client.start("label", instance_id=f"label-{n}") for n in range(6)]
    for instance_id in ids:
        app.client.reaches(instance_id, "RUNNING")
    ids += [app.client.start("label", instance_id=f"label-{n}") for n in (6, 7)]

    def is_settled():
        use = ask(app, "limits")
        waiting = {each["name"]: each["waiting"] for each in use["limits"] + use["maxRunning"]}
        return (waiting["print_label"], waiting["label*"]) == (4, 2)

    eventually(is_settled)
    yield ids
    printer_works.set()
    for instance_id in ids:
        app.client.finished(instance_id)


@journey
def test_each_limit_covers_the_whole_app_and_leads_to_what_waits(app, page, labels):
    replicas, waiting = len(app.sidecars), region(page, "Waiting").locator("tbody a")
    visit(page, "/")
    printing = region(page, "Concurrency limits").locator("li", has_text="print_label")
    expect(printing).to_contain_text("2 / 2")
    expect(page.locator("header.top")).to_contain_text(f"{replicas} worker")
    printing.get_by_role("link", name="4 waiting, the oldest for").click()
    expect(waiting).to_have_count(4)
    assert set(waiting.all_text_contents()) < set(labels[:6])

    region(page, "Sections").get_by_role("link", name="Limits").click()
    expect(region(page, "Replicas").locator("tbody tr")).to_have_count(replicas)
    expect(region(page, "Replicas")).to_contain_text("grpc-python")
    starting = region(page, "Running workflows").locator("li", has_text="label*")
    expect(starting).to_contain_text("6 / 6")
    starting.get_by_role("link").click()
    expect(waiting).to_have_text(labels[6:])
    waiting.first.click()
    expect(page.locator("h1")).to_have_text("label-6")
    visit(page, "/limits?behind=app/activity/gone")
    expect(page.locator("main")).to_contain_text("no limit with the key 'app/activity/gone'")

    rows = [line.split()[:4] for line in command(app, "list").stdout.splitlines()]
    assert ["app/activity/print_label", "2", "2", "4"] in rows
    assert ["maxRunning/workflow/label*", "6", "6", "2"] in rows
    listed = command(app, "waiting", "maxRunning/workflow/label*").stdout.splitlines()
    assert [line.split()[0] for line in listed] == ["ID", *labels[6:]]
    assert "no limit with the key" in command(app, "waiting", "gone", status=1).stderr
    assert command(app, "workers").stdout.count("grpc-python") == replicas
    found = json.loads(command(app, "workers", "-o", "json").stdout)["replicas"]
    assert sum(worker["activities"] for each in found for worker in each["workers"]) == 2


if FULL:

    @pytest.mark.parametrize("app", ["three_replicas"], indirect=True)
    def test_a_replica_that_does_not_answer_is_named(app, page):
        frozen = app.sidecars[2]
        frozen.freeze()
        try:
            visit(page, "/limits")
            warning = command(app, "workers").stderr
            expect(page.locator("main .advice")).to_contain_text(f":{frozen.internal_port}.")
            assert f":{frozen.internal_port} is left out. It did not answer" in warning
        finally:
            frozen.thaw()
        await_even_placement(app.sidecars)
        expect(region(page, "Replicas").locator("tbody tr")).to_have_count(3)
