"""Runs `app.py`, and takes its instances to the ends that `dumps/instances.json` lists."""

import json
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from tests.support.sidecar import clean_environment

APP = Path(__file__).with_name("app.py")


@contextmanager
def worker(grpc_port, runs, app=APP, **variables):
    """`runs` is the file that gets a line for each activity."""
    runs.touch()
    variables |= {"DAPR_GRPC_PORT": str(grpc_port), "RUNS": str(runs)}
    with subprocess.Popen([sys.executable, app], env=clean_environment() | variables) as process:
        try:
            yield
        finally:
            process.kill()


def nudge(client, instance):
    for step in instance["toFinish"]:
        if "resume" in step:
            client.resume_workflow(instance["id"])
        else:
            client.raise_workflow_event(instance["id"], step["raise"], data=step["data"])


def check_end(client, instance):
    state = client.reaches(instance["id"], instance["finalStatus"])
    assert json.loads(state.serialized_output or "null") == instance["output"], instance["id"]
    if failure := instance.get("failure"):
        details = state.failure_details
        assert (details.error_type, details.message) == (failure["type"], failure["message"])
