"""The shop example, run from its `dapr.yaml` beside the real daprd."""

import json
import re
import shutil

from tests.support.http import call
from tests.support.run import EXAMPLES, Run
from tests.support.servers import free_port
from tests.support.waiting import eventually


class Shop(Run):
    def open(self):
        self.says("Started orders")
        self._port = int(re.search(r"Started orders .*:(\d+), beside a daprd", self.errors)[1])

    def workflow(self, *arguments):
        done = self.perdure("workflow", *arguments, "-a", "orders")
        assert done.returncode == 0, done.stderr
        return done.stdout

    def order(self, name, quantity):
        basket = json.dumps({"item": "kettle", "quantity": quantity})
        self.workflow("run", "place_order", "-i", name, "-x", basket)

    def ends_as(self, name, status):
        self.says(f"== APP - orders == Mail to the customer: {name} is {status}.\n")
        assert call(self._port, "GET", f"/v1.0/state/statestore/{name}").body["status"] == status

        def output():
            state = call(self._port, "GET", f"/v1.0/workflows/dapr/{name}").body
            return state["properties"].get("dapr.workflow.output")

        assert json.loads(eventually(output)) == status


def test_orders_save_state_invoke_and_publish_across_a_kill(tmp_path, daprd):
    made_by_a_run = shutil.ignore_patterns(".*", "*.db*")
    shop = shutil.copytree(EXAMPLES / "shop", tmp_path / "shop", ignore=made_by_a_run)
    run_file = shop / "dapr.yaml"
    run_file.write_text(run_file.read_text().replace("6101", str(free_port())))
    installed = tmp_path / ".dapr" / "bin" / "daprd"  # As `dapr init --slim` leaves it.
    installed.parent.mkdir(parents=True)
    installed.symlink_to(daprd)
    env = {"DAPR_RUNTIME_PATH": str(tmp_path)}

    with Shop(tmp_path, "-f", "shop", env=env) as run:
        run.open()
        run.order("first", 2)
        run.workflow("raise-event", "first/paid")
        run.ends_as("first", "confirmed")
        run.order("second", 2)
        run.says("== APP - warehouse == reserve: 2 x kettle for second\n")
        run.kill_everything()

    with Shop(tmp_path, "-f", "shop", env=env) as run:
        run.open()
        run.workflow("raise-event", "second/paid")
        run.ends_as("second", "confirmed")
        run.order("third", 2)
        run.ends_as("third", "out of stock")
        run.process.terminate()
        assert run.status() == 0
