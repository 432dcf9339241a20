"""`perdure run` starts and stops a daprd, for which `tests/support/upstream.py` stands in."""

import json
import shlex
import sys

import pytest

from tests.support.daprd import STAND_IN
from tests.support.run import Run
from tests.support.servers import free_port

RUN_STAND_IN = f'exec {shlex.join(STAND_IN)} "$@"'
STORE = """
apiVersion: dapr.io/v1alpha1
kind: Component
metadata: {name: statestore}
spec:
  type: state.sqlite
  metadata: [{name: connectionString, value: state.db}, {name: actorStateStore, value: "true"}]
"""
PUBSUB = "{apiVersion: dapr.io/v1alpha1, kind: Component, spec: {type: pubsub.in-memory}}"

# It uses its state store on each signal. It never listens, so daprd's healthz never passes.
APP = """
import contextlib, os, signal, sys, time
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGUSR1])
from dapr.clients import DaprClient
from dapr.clients.exceptions import DaprGrpcError

print("ready on", os.environ["APP_PORT"], flush=True)
while True:
    number = signal.sigwait([signal.SIGTERM, signal.SIGUSR1])
    with DaprClient() as dapr:
        while True:  # The relay refuses calls until it has connected to a restarted daprd.
            with contextlib.suppress(DaprGrpcError):
                dapr.save_state("statestore", "signal", number.name)
                break
            time.sleep(0.05)
        print("saved", dapr.get_state("statestore", "signal").text(), file=sys.stderr, flush=True)
    if number == signal.SIGTERM:
        sys.exit(5)
"""
SHUT_DOWN = """
import os, sys, time, urllib.request
url = f"http://127.0.0.1:{os.environ['DAPR_HTTP_PORT']}/v1.0/shutdown"
urllib.request.urlopen(urllib.request.Request(url, b"", {"dapr-force-shutdown": sys.argv[1]}))
sys.stdout.write("asked\\n")
"""


@pytest.fixture
def install(tmp_path):
    """Does what `dapr init` would, and returns the variables that lead to it."""

    def write(script=RUN_STAND_IN):
        daprd = tmp_path / ".dapr" / "bin" / "daprd"
        daprd.parent.mkdir(parents=True)
        daprd.write_text(f"#!/bin/sh\n{script}\n")
        daprd.chmod(0o755)
        return {"DAPR_RUNTIME_PATH": str(tmp_path)}

    (tmp_path / "resources").mkdir()
    (tmp_path / "resources" / "store.yaml").write_text(STORE)
    return write


def test_daprd_starts_first_comes_back_from_a_kill_and_stops_last(tmp_path, install):
    port = free_port()
    flags = ["-a", "shop", "-p", port, "-d", "resources", "--app-max-concurrency", 2]
    env = install() | {"DAPR_API_TOKEN": "sesame"}
    with Run(tmp_path, *flags, "--", sys.executable, "-c", APP, env=env) as run:
        run.says(f"ready on {port}")
        given = json.loads(run.errors.partition("started with ")[2].partition("\n")[0])
        expected = {f"--app-port={port}", "--app-max-concurrency=2", "--resources-path=resources"}
        assert expected | {"--app-id=shop", "--dapr-listen-addresses=127.0.0.1"} <= set(given)
        daprd = run.child(STAND_IN[-1])
        assert daprd.environ()["DAPR_API_TOKEN"] == "sesame"

        daprd.kill()
        run.says("The daprd ended with status 137. Starting it again.")
        run.says("started with", times=2)
        run.process.terminate()
        assert run.status() == 5
        order = ["saved SIGTERM\n", "sidecar has stopped", "\nstopped\n"]
        assert sorted(order, key=run.errors.index) == order
        assert run.output == f"ready on {port}\n"
        assert "without a daprd" not in run.errors


@pytest.mark.parametrize("force", ["false", "true"])
def test_an_app_that_shuts_its_sidecar_down_keeps_its_status(tmp_path, install, force):
    app = f"{SHUT_DOWN}\nsys.stdout.flush()\nwhile not os.path.exists('go'): time.sleep(0.01)"
    command = [sys.executable, "-c", app, force]
    with Run(tmp_path, "-d", "resources", "--", *command, env=install()) as run:
        run.says("The sidecar was shut down through its API.")
        (tmp_path / "go").touch()
        assert run.status() == 0
        assert "ended with status" not in run.errors


def test_a_daprd_that_cannot_start_stops_only_a_run_that_asked_for_it(tmp_path, install):
    env = install("echo no Redis; exit 3")
    (tmp_path / "resources" / "pubsub.yaml").write_text(PUBSUB)
    command = ["-d", "resources", "--", "echo", "ran"]
    with Run(tmp_path, *command, env=env) as run:
        assert (run.status(), run.output) == (0, "ran\n")
        assert "Going on without it" in run.errors
        assert "(pubsub.in-memory) will not work without a daprd" in run.errors
    with Run(tmp_path, "--daprd", ".dapr/bin/daprd", *command) as run:
        assert (run.status(), run.output) == (1, "")
        assert "no Redis\n" in run.errors
        assert "ended with status 3 before it was ready" in run.errors


def test_a_run_file_shows_why_it_cannot_start_although_the_logs_go_to_files(tmp_path, install):
    env = install("echo level=error msg=routine; echo level=fatal msg=unreachable; exit 1")
    app = {"appDirPath": ".", "appID": "job", "resourcesPath": "resources", "command": ["true"]}
    (tmp_path / "dapr.yaml").write_text(json.dumps({"version": 1, "apps": [app]}))
    with Run(tmp_path, "-f", ".", env=env) as run:
        assert run.status() == 1
        assert "== DAPRD - job == level=fatal msg=unreachable\n" in run.errors
        assert "routine" not in run.errors
    (tmp_path / "resources" / "store.yaml").write_text(STORE.replace("sqlite", "mongodb"))
    with Run(tmp_path, "-f", ".", "--no-daprd", env=env) as run:
        assert run.status() == 1
        assert "== PERDURE - job == Error: " in run.errors
        assert "store.yaml:6: Perdure cannot keep workflow state in" in run.errors


def test_a_run_file_labels_its_output_and_ends_when_its_sidecars_are_shut_down(tmp_path, install):
    app = SHUT_DOWN + r"os.write(2, b'\x1b[31m' + os.environ['WORD'].encode()); sys.stdout.flush()"
    fields = {"appDirPath": ".", "resourcesPath": "resources", "env": {"WORD": "unfinished"}}
    fields |= {"appID": "job", "command": [sys.executable, "-c", app, "false"]}
    (tmp_path / "dapr.yaml").write_text(json.dumps({"version": 1, "apps": [fields]}))
    with Run(tmp_path, "-f", ".", env=install()) as run:
        assert run.status() == 0
        assert run.output == "== APP - job == asked\n== APP - job == \x1b[31munfinished\n"
        assert "sidecar is ready" not in run.errors
    logs = {path.name.split("_")[1]: path.read_text() for path in tmp_path.glob(".dapr/logs/job_*")}
    assert logs["app"] == "asked\nunfinished\n"
    assert "sidecar has stopped" in logs["perdure"]
    assert logs["daprd"].endswith("\nstopped\n")
