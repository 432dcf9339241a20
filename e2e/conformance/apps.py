"""Runs a conformance app beside a sidecar, and makes calls through the app's own SDK client."""

import json
import os
import subprocess
import urllib.request
import uuid
from contextlib import contextmanager
from pathlib import Path

from tests.support.sidecar import Sidecar, clean_environment
from tests.support.waiting import eventually

HERE = Path(__file__).parent
SDKS = ["js", "go", "java"]
PATHS = ["default", "fast"]


def command(sdk):
    if sdk == "js":
        return ["node", HERE / "js/main.js"]
    if sdk == "go":
        return [HERE / "go/conformance"]
    target = HERE / "java/target"
    classpath = os.pathsep.join([str(target / "classes"), (target / "classpath").read_text()])
    return ["java", "-XX:TieredStopAtLevel=1", "-cp", classpath, "conformance.Main"]


class CallFailed(AssertionError):
    """The SDK's client raised an error."""


class App:
    def __init__(self, sdk, sidecar):
        self.sidecar = sidecar
        self.sdk = sdk
        self._process = None

    def launch(self, **env):
        """Starts the app, in place of one that is running."""
        self.kill()
        with (self.sidecar.directory / "app.log").open("a") as log:
            self._process = subprocess.Popen(
                command(self.sdk),
                env=clean_environment() | {"DAPR_GRPC_PORT": str(self.sidecar.grpc_port)} | env,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                encoding="utf-8",
            )
        self.await_connection()

    def kill(self):
        if self._process:
            with self._process as process:
                process.kill()
            self._process = None

    def call(self, call, instance_id, name=None, value=None):
        request = {"call": call, "id": instance_id, "name": name, "input": value}
        print(json.dumps(request), file=self._process.stdin, flush=True)
        line = self._process.stdout.readline()
        if not line:
            raise RuntimeError(f"The app exited with status {self._process.wait()}.")
        reply = json.loads(line)
        if "error" in reply:
            raise CallFailed(reply["error"])
        return reply.get("result")

    def start(self, name, value=None, instance_id=None):
        instance_id = instance_id or f"{name}-{uuid.uuid4().hex[:8]}"
        self.call("start", instance_id, name, value)
        return instance_id

    def send(self, instance_id, *items):
        for item in items:
            self.call("raise", instance_id, "item", item)

    def status(self, instance_id):
        state = self.call("state", instance_id)
        return state and state["status"]

    def output(self, instance_id, status="COMPLETED"):
        state = self.call("wait", instance_id)
        assert state["status"] == status, state
        return json.loads(state["output"])

    def failure(self, instance_id):
        state = self.call("wait", instance_id)
        assert state["status"] == "FAILED", state
        return state["failure"]

    def run(self, name, value=None):
        return self.output(self.start(name, value))

    def await_connection(self):
        """The worker and the client each have a connection, and each reconnects in its own time."""
        eventually(lambda: self.get("metadata").get("workflows", {}).get("connectedWorkers"))
        eventually(lambda: self.status("absent") is None)

    def get(self, route):
        """Asks the sidecar's HTTP API, for what the SDK's client cannot tell."""
        with urllib.request.urlopen(f"{self.sidecar.http_url}/v1.0/{route}") as reply:
            return json.load(reply)


@contextmanager
def running(sdk, path, directory, **settings):
    """The app of `sdk` and its sidecar. Their logs are left in `directory`."""
    with Sidecar(directory, fast_path=path == "fast", **settings) as sidecar:
        app = App(sdk, sidecar)
        try:
            app.launch()
            yield app
        finally:
            app.kill()


class Gate:
    """Holds the activities that are given its path until it is opened."""

    def __init__(self, path):
        self.path = str(path)

    def open(self):
        Path(self.path).touch()

    @property
    def entered(self):
        return self._tally("entered")

    @property
    def left(self):
        return self._tally("left")

    def _tally(self, name):
        file = Path(f"{self.path}.{name}")
        return file.stat().st_size if file.exists() else 0
