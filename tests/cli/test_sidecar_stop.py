import os
import signal
import subprocess
import sys

import grpc
import pytest
from dapr.ext.workflow._durabletask.internal import protos as pb
from google.protobuf.empty_pb2 import Empty

from tests.support.http import call
from tests.support.hub import kinds, refused
from tests.support.raw_worker import RawWorker, task
from tests.support.sidecar import Sidecar
from tests.support.waiting import TIMEOUT_SECONDS, eventually

PATIENT = ["--dapr-graceful-shutdown-seconds", "600"]


def running_activity(worker):
    worker.begin().answer(task(1))
    return worker.activity()


def stopping(sidecar, number=signal.SIGTERM):
    os.kill(sidecar.pid, number)
    eventually(lambda: call(sidecar.http_port, "GET", "/v1.0/healthz").status == 500)


@pytest.mark.parametrize(("fast_path", "number"), [(False, signal.SIGTERM), (True, signal.SIGINT)])
def test_a_stop_saves_what_is_out_and_ends_calls_cleanly(tmp_path, fast_path, number):
    with Sidecar(tmp_path, fast_path=fast_path, flags=PATIENT) as sidecar:
        with RawWorker(sidecar.grpc_address) as worker:
            wait = worker.stub.WaitForInstanceCompletion.future(
                pb.GetInstanceRequest(instanceId="x")
            )
            activity = running_activity(worker)
            stopping(sidecar, number)
            with refused("UNAVAILABLE"):
                worker.stub.Hello(Empty(), timeout=TIMEOUT_SECONDS)
            activity.answer("paid")
            assert sidecar.wait() == 0
            with refused("UNAVAILABLE", "The sidecar is stopping"):
                wait.result()
            assert eventually(lambda: worker.ended_with) == grpc.StatusCode.UNAVAILABLE
        assert "sidecar has stopped" in sidecar.logs
        assert all(" level=info " in line for line in sidecar.logs.splitlines())

        sidecar.start()
        with RawWorker(sidecar.grpc_address) as worker:
            assert "taskCompleted" in kinds(worker.turn(activity.instance_id).new)


def test_an_activity_that_never_answers_does_not_hold_up_the_stop(tmp_path):
    flags = ["--dapr-graceful-shutdown-seconds", "2"]
    with Sidecar(tmp_path, flags=flags) as sidecar, RawWorker(sidecar.grpc_address) as worker:
        running_activity(worker)
        assert sidecar.stop() == 0


def test_a_second_signal_ends_the_process_at_once(tmp_path):
    with Sidecar(tmp_path, flags=PATIENT) as sidecar, RawWorker(sidecar.grpc_address) as worker:
        running_activity(worker)
        stopping(sidecar)
        assert sidecar.stop() == 0
        assert "sidecar has stopped" not in sidecar.logs


def test_a_blocked_stop_goes_on_serving(tmp_path):
    flags = ["--dapr-block-shutdown-duration", "10m", "--dapr-graceful-shutdown-seconds", "1"]
    with Sidecar(tmp_path, flags=flags) as sidecar:
        os.kill(sidecar.pid, signal.SIGTERM)
        eventually(lambda: "serving for 600 s more" in sidecar.logs)
        assert call(sidecar.http_port, "GET", "/v1.0/healthz").status == 204
        with RawWorker(sidecar.grpc_address) as worker:
            assert running_activity(worker).request.taskId == 1


@pytest.mark.parametrize(
    "stuck",
    [
        "while True: pass",
        "threading.Thread(target=threading.Event().wait).start()",
        "os.dup2(os.pipe()[1], 2); logging.warning('x' * 10**6)",
        "stop.result(); re.match('(a+)+$', 'a' * 99 + 'b')",
    ],
    ids=["main thread", "other thread", "log stream", "interpreter lock"],
)
def test_the_deadline_holds_whatever_is_stuck(stuck):
    script = (
        "import logging, os, re, threading\n"
        "from perdure_sidecar.stopping import watch_for_stop\n"
        f"stop = watch_for_stop(1)\nprint(flush=True)\n{stuck}"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            process.terminate()
            # On a busy machine either guard can be the first to act.
            assert process.wait(TIMEOUT_SECONDS) in (0, -signal.SIGALRM)
        finally:
            process.kill()


FAILING_LOOP = """
import asyncio
from perdure.tasks import Tasks
from perdure_sidecar import process

async def loop():
    raise KeyError("unexpected")

async def serve(*_):
    Tasks().spawn_critical(loop(), "janitor")
    await asyncio.Event().wait()

process.serve = serve
"""


def test_a_failed_background_loop_ends_the_process(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(FAILING_LOOP)
    sidecar = Sidecar(tmp_path, env={"PYTHONPATH": str(tmp_path)})
    sidecar.launch()
    try:
        assert sidecar.wait() == 1
    finally:
        sidecar.kill()
    cause, conclusion = sidecar.logs.splitlines()
    assert "KeyError" in cause
    assert conclusion.startswith("Error: The background task 'janitor' failed")
