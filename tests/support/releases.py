"""Releases of one app, whose stock SDK workers are processes that can crash and be replaced.

    with WorkerProcess(sidecar, directory, "good") as worker:
        worker.deploy("bad")

A worker that dies is started again at once, as Kubernetes would do. Every activity that begins is
noted in a file in `directory`, which `runs` reads.
"""

import json
import multiprocessing
import os
import signal
import threading
import time
from pathlib import Path

from dapr.ext.workflow import WorkflowRuntime

from tests.support.sdk import endpoint
from tests.support.waiting import TIMEOUT_SECONDS

# Importing the SDK takes longer than most tests, so each worker is forked with it imported.
_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload([__name__])


def runs(directory):
    """(instance ID, task ID, name) of every activity body that has begun, in order."""
    journal = Path(directory) / "runs"
    lines = journal.read_text().split("\n")[:-1] if journal.exists() else []
    return [tuple(json.loads(line)) for line in lines]


def _register(runtime, release, directory):
    """`bad` adds a step to `order`, and drops the activity `send`. `crashing` has fatal bugs."""

    def activity(name, body=lambda ctx: time.sleep(0.02)):
        def noted(ctx, _):
            with (directory / "runs").open("a") as journal:
                journal.write(json.dumps([ctx.workflow_id, ctx.task_id, name]) + "\n")
            body(ctx)
            return name

        runtime.register_activity(noted, name=name)

    def crash(_):
        if release == "crashing":
            os.kill(os.getpid(), signal.SIGKILL)

    def linger(ctx):
        """The first run lasts until its worker dies, and the others outlast a crash beside them."""
        is_first = sum(run[0] == ctx.workflow_id for run in runs(directory)) == 1
        time.sleep(TIMEOUT_SECONDS if is_first else 0.2)

    def order(ctx, _):
        yield ctx.call_activity("reserve")
        if release == "bad":
            yield ctx.call_activity("screen")
        yield ctx.call_activity("charge")
        yield ctx.wait_for_external_event("go")
        return (yield ctx.call_activity("ship"))

    def letter(ctx, _):
        yield ctx.call_activity("write")
        yield ctx.wait_for_external_event("go")
        return (yield ctx.call_activity("send"))

    def call(ctx, name):
        return (yield ctx.call_activity(name))

    def fragile(ctx, _):
        yield ctx.wait_for_external_event("go")
        crash(ctx)
        return "survived"

    for name in ("reserve", "charge", "ship", "write", "screen" if release == "bad" else "send"):
        activity(name)
    activity("crash", crash)
    activity("linger", linger)
    for workflow in (order, letter, call, fragile):
        runtime.register_workflow(workflow)


def _serve(address, release, directory):
    runtime = WorkflowRuntime(**endpoint(address), maximum_thread_pool_workers=16)
    _register(runtime, release, directory)
    runtime.start()
    multiprocessing.parent_process().join()
    os._exit(0)


class WorkerProcess:
    def __init__(self, sidecar, directory, release):
        self._address, self._directory = sidecar.grpc_address, Path(directory)
        self._release = release

    def __enter__(self):
        self._ending = False
        self._process = self._start()
        self._supervisor = threading.Thread(target=self._restart_after_crashes)
        self._supervisor.start()
        return self

    def __exit__(self, *_):
        self._ending = True
        while self._supervisor.is_alive():
            self._process.kill()
            self._supervisor.join(0.05)

    def deploy(self, release):
        """Kills the worker in the middle of its work, and starts one of another release."""
        self.__exit__()
        self._release = release
        self.__enter__()

    def _start(self):
        process = _PROCESSES.Process(
            target=_serve, args=(self._address, self._release, self._directory), daemon=True
        )
        process.start()
        return process

    def _restart_after_crashes(self):
        while True:
            self._process.join()
            if self._ending:
                return
            self._process = self._start()
