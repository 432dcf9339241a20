"""The command on Windows, imitated by taking away what Python lacks there."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.servers import HOST, free_port
from tests.support.sidecar import clean_environment

# The libraries are loaded first, since they would look for Windows's own modules.
AS_ON_WINDOWS = """
import os, signal, sys
import aiohttp, asyncio, subprocess, sysconfig, typer.main
sysconfig.get_config_vars()
sys.platform = "win32"
sys.modules.update(dict.fromkeys(["fcntl", "resource", "uvloop"]))
del os.getuid, signal.SIGHUP, signal.SIGQUIT
from perdure_cli.main import main
main()
"""


def on_windows(*arguments, **variables):
    command = [sys.executable, "-c", AS_ON_WINDOWS, *arguments]
    environment = clean_environment() | variables
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("command", ["run", "sidecar"])
def test_a_command_that_cannot_work_says_where_it_does(command):
    done = on_windows(command, "--app-id", "orders")
    assert (done.returncode, done.stderr) == (
        1,
        f"perdure {command} needs Linux or macOS. On Windows, run it in WSL or a container.\n",
    )


def test_manifests_can_be_validated_and_a_sidecar_can_be_called():
    config = Path(__file__).parents[2] / "examples" / "orders" / "config.yaml"
    assert on_windows("validate", config).returncode == 0

    address = f"{HOST}:{free_port()}"
    done = on_windows("workflow", "list", DAPR_HTTP_ENDPOINT=address)
    assert address in done.stderr
    assert "Traceback" not in done.stderr
