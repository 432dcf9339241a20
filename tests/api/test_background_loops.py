"""The process's own loops meet an error that nobody expected."""

import asyncio
import subprocess
import sys
from types import SimpleNamespace

import pytest

from perdure_sidecar import reloading
from tests.support.waiting import TIMEOUT_SECONDS

CONFIGURATION = """
apiVersion: dapr.io/v1alpha1
kind: Configuration
metadata: {name: orders}
spec: {workflow: {maxConcurrentActivityInvocations: %d}}
"""


@pytest.mark.parametrize("failing", ["reading", "applying"])
async def test_an_edit_is_applied_after_one_that_failed(failing, tmp_path, monkeypatch, caplog):
    path, load, applied = tmp_path / "config.yaml", reloading.load_configuration, asyncio.Queue()
    faults = {failing}

    def step(name, result):
        if name in faults:
            faults.clear()
            path.write_text(CONFIGURATION % 22)
            raise KeyError("bug")
        return result

    monkeypatch.setattr(reloading, "POLL_INTERVAL", 0)
    monkeypatch.setattr(
        reloading, "load_configuration", lambda *a, **k: step("reading", load(*a, **k))
    )
    watch = reloading.ConfigurationWatch(SimpleNamespace(config_files=[path], daprd=None), {})
    path.write_text(CONFIGURATION % 1)
    async with asyncio.TaskGroup() as group:
        watching = group.create_task(
            watch.run(lambda new: applied.put_nowait(step("applying", new)))
        )
        assert (await applied.get()).workflow.max_concurrent_activities == 22
        watching.cancel()
    assert "KeyError: 'bug'" in caplog.text


def test_a_signal_ends_the_process_even_if_its_deadline_cannot_be_set():
    script = (
        "import threading\n"
        "from perdure_sidecar.stopping import watch_for_stop\n"
        "watch_for_stop(1e30)\nprint(flush=True)\nthreading.Event().wait()"
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as process:
        try:
            process.stdout.readline()
            process.terminate()
            assert process.wait(TIMEOUT_SECONDS) == 1
            assert "OverflowError" in process.stderr.read()
        finally:
            process.kill()
