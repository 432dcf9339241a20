"""Has the release write `fixtures/`. Usage: python -m tests.compatibility.write_fixtures

The fixtures stand for what users have stored, so never write them again to make a test pass.

Each directory holds a store, its blobs, and `answers.json`: what the release answered when it was
asked for the state and the history of each instance, as Base64 of the protobuf messages.
"""

import base64
import json
import shutil
import tempfile
import threading
from contextlib import ExitStack
from pathlib import Path

from tests.compatibility.stored_app import APPS, LARGE, sidecar_of, worker
from tests.compatibility.stores import FIXTURES, KINDS
from tests.compatibility.trees import program_of, released_tree, tree_of
from tests.support.hub import Hub
from tests.support.waiting import TIMEOUT_SECONDS

IN_2020 = """
import runpy, sys, time
real = time.time_ns
shift = real() - 1_577_836_800 * 10**9
time.time_ns = lambda: real() - shift
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""
"""Sets a sidecar's clock to 1 January 2020, so that its one-day timer is overdue on any date."""


def fill(hub):
    hub.start("call", ["echo", "small"], "completed")
    hub.start("call", ["echo", LARGE], "completed-offloaded")
    hub.start("fail", "out of stock", "failed")
    hub.start("wait", "small", "terminated")
    hub.start("wait", "small", "waiting")
    hub.start("wait", LARGE, "waiting-offloaded")
    hub.start("wait", "small", "suspended")
    hub.start("sleep", "small", "sleeping")
    hub.start("parent", "small", "parent")
    hub.start("call", ["slow", "in flight"], "working")

    hub.reaches("child", "RUNNING")
    for name in ("terminated", "waiting", "waiting-offloaded", "suspended", "sleeping", "child"):
        hub.records(name, "timerCreated")
    hub.terminate("terminated")
    hub.suspend("suspended")
    hub.reaches("suspended", "SUSPENDED")
    hub.raise_event("suspended", "go", "sent to the release")
    for name in ("completed", "completed-offloaded", "failed", "terminated"):
        hub.finished(name)


def answers_of(hub):
    def encoded(message):
        return base64.b64encode(message.SerializeToString()).decode()

    return {
        name: {"state": encoded(hub.state(name)), "history": list(map(encoded, hub.history(name)))}
        for name in sorted(hub.ids())
    }


def write(app, store, tree):
    """Kills the sidecar while an activity runs, and returns its answers."""
    python, *arguments = program_of(tree)
    sidecar = sidecar_of(app, store, program=(python, "-c", IN_2020, *arguments))
    running, killed = threading.Event(), threading.Event()

    def slow(_):
        running.set()
        killed.wait()

    with ExitStack() as stack:
        stack.enter_context(sidecar)
        stack.enter_context(worker(sidecar, echo=lambda value: value, slow=slow))
        stack.callback(killed.set)
        hub = stack.enter_context(Hub(sidecar.grpc_address))
        assert tree_of(sidecar) == tree
        fill(hub)
        assert running.wait(TIMEOUT_SECONDS)
        answers = answers_of(hub)
        assert hub.state("completed").createdTimestamp.ToDatetime().year == 2020
        sidecar.kill()
    return answers


def main():
    for kind, new_store in KINDS.items():
        fixture = FIXTURES / kind
        with tempfile.TemporaryDirectory() as directory, new_store(Path(directory)) as store:
            answers = {app: write(app, store, released_tree()) for app in APPS}
            shutil.rmtree(fixture, ignore_errors=True)
            store.save(fixture)
        (fixture / "answers.json").write_text(json.dumps(answers, indent=1) + "\n")


if __name__ == "__main__":
    main()
