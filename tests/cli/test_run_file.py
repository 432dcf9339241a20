"""The three-app example, run from its `dapr.yaml` with nothing else installed, and killed."""

import json
import re
import shutil
import urllib.request

from tests.support.run import EXAMPLES, Run
from tests.support.waiting import TIMEOUT_SECONDS, eventually

TOKEN = "sesame"
# It ignores SIGTERM for a while, so a killed run's processes are still there when the next starts.
SLOW_TO_STOP = """
  - appID: slow
    appDirPath: .
    command: [sh, -c, "trap '' TERM; until [ -e let-go ]; do sleep 0.05; done"]
"""


class Shop(Run):
    def __init__(self, directory):
        super().__init__(directory, "-f", "example", env={"DAPR_API_TOKEN": TOKEN})

    def started(self):
        self.says("Started shipping")
        self._addresses = dict(
            re.findall(r"Started (\w+) with its sidecar at ([\d.:]+\d)", self.errors)
        )

    def call(self, app_id, path, body=None):
        """None while the sidecar or the instance is not there."""
        url = f"http://{self._addresses[app_id]}/v1.0/workflows/dapr/{path}"
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(url, data, {"dapr-api-token": TOKEN})
        try:
            with urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS) as response:
                return json.loads(response.read() or "{}") or True
        except OSError:
            return None

    def order(self, name):
        body = {"amount": 7, "address": name}
        assert self.call("orders", f"process_order/start?instanceID={name}", body)

    def deliver(self, name):
        eventually(lambda: self.call("shipping", f"{name}-parcel/raiseEvent/delivered", ""))

        def output():
            state = self.call("orders", name) or {}
            return state.get("properties", {}).get("dapr.workflow.output")

        assert json.loads(eventually(output)) == f"paid $7; delivered to {name}"


def test_orders_cross_three_apps_and_survive_each_kind_of_kill(tmp_path):
    example = shutil.copytree(
        EXAMPLES / "multi_app", tmp_path / "example", ignore=shutil.ignore_patterns(".*")
    )
    run_file = example / "dapr.yaml"
    as_shipped = run_file.read_text()
    run_file.write_text(as_shipped + SLOW_TO_STOP)

    with Shop(tmp_path) as first:
        first.started()
        first.order("one")
        first.says("== APP - payments == charged $7 for one\n")
        eventually(lambda: "one-parcel" in first.perdure("wf", "ls", "-a", "shipping").stdout)
        second = first.perdure("run", "-f", "example")
        assert second.returncode == 1
        assert "Another `perdure run -f` is running 'orders'" in second.stderr

        first.order("two")
        first.descendants()
        first.process.kill()
        run_file.write_text(as_shipped)
        with Shop(tmp_path) as second:
            second.says("Waiting for the processes of an earlier run")
            (example / "let-go").touch()
            assert first.status() == -9
            second.started()
            second.deliver("one")
            second.order("three")
            second.kill_everything()

    with Shop(tmp_path) as third:
        third.started()
        third.order("four")
        third.child("sidecar", "--app-id=shipping").kill()
        third.child("scheduler").kill()
        third.says("The sidecar of shipping ended with status 137. Starting it again.")
        for name in ("two", "three", "four"):
            third.deliver(name)

        third.child("payments.py").kill()
        third.says("The app payments ended with status 137.")
        assert third.perdure("wf", "ls", "-a", "payments").returncode == 0
        third.process.terminate()
        assert third.status() == 1
