"""What a workflow's page shows that needs a sidecar of its own: signatures, and a lost worker."""

import sqlite3
from contextlib import closing

from playwright.sync_api import expect

from perdure.transport import Identity
from tests.support.browser import dashboard
from tests.support.certificates import Authority
from tests.support.cluster import state_store
from tests.support.dashboard import open_instance, press, region
from tests.support.raw_worker import RawWorker, task, timer
from tests.support.sidecar import Sidecar
from tests.support.waiting import TIMEOUT_SECONDS


def test_lost_deliveries_and_signatures_are_shown(tmp_path, chromium):
    files = Authority(tmp_path / "ca").issue(Identity("default", "orders"))
    sidecar = Sidecar(
        tmp_path,
        features=["WorkflowHistorySigning"],
        flags=["--tls-cert", files.cert, "--tls-key", files.key, "--tls-ca", files.ca],
        components=[state_store("state.sqlite", connectionString=str(tmp_path / "state.db"))],
    )
    with sidecar, dashboard(sidecar) as url, closing(chromium.new_page(base_url=url)) as page:
        page.set_default_timeout(TIMEOUT_SECONDS * 1000)
        problems, facts = [], page.locator("main > .facts")
        page.on("pageerror", problems.append)
        with RawWorker(sidecar.grpc_address) as worker:
            worker.begin(instance_id="edited").answer(timer(1, 86400))
            worker.begin(instance_id="lost").answer(task(1))
            worker.activity()
        with RawWorker(sidecar.grpc_address) as worker:
            worker.activity()
            page.goto("/instance?id=lost")
            expect(region(page, "Explanation")).to_contain_text("1 of 10 deliveries lost")
            expect(facts).to_contain_text("SignatureValid")

        press(page, "Terminate")
        press(page.locator("dialog"), "Terminate")
        press(page, "Rerun")
        press(page.locator("dialog"), "Rerun")
        facts.get_by_role("link", name="lost", exact=True).click()
        expect(facts).to_contain_text("Rerun as")
        expect(facts).to_contain_text("SignatureValid")

        with closing(sqlite3.connect(tmp_path / "state.db")) as database, database:
            database.execute(
                "UPDATE perdure_entries SET data = zeroblob(9) WHERE section = 0 AND instance = "
                "(SELECT instance FROM perdure_instances WHERE instance_id = 'edited')"
            )
        open_instance(page, "edited")
        expect(facts).to_contain_text("SignatureDoes not hold")
        expect(page.locator("main")).to_contain_text("its history is not", ignore_case=True)
        buttons = region(page, "Actions").get_by_role("button")
        expect(buttons).to_have_text(["Terminate", "Purge"])
        assert problems == []
