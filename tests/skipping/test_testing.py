"""`perdure.testing`, `--skip-time` and `perdure clock`, on real processes."""

import os
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

import psutil
import pytest
from typer.testing import CliRunner

from perdure.testing import Sidecar, SidecarError
from perdure_cli.main import app
from tests.support.sidecar import PERDURE, clean_environment
from tests.support.waiting import TIMEOUT_SECONDS, eventually

A_USERS_TESTS = """
import os, sys
from perdure.testing import sidecar_fixture

sidecar = sidecar_fixture(config={"features": [{"name": "WorkflowsFastPath", "enabled": True}]})

def test_it_imports_no_dependency():
    assert not {"grpc", "aiohttp", "pydantic", "perdure_sidecar"} & set(sys.modules)

def test_that_fails(sidecar):
    assert not sidecar.grpc_port
"""
IS_KILLED = """
import os, signal, sys, psutil
from perdure.testing import Sidecar

assert "pytest" not in sys.modules
with Sidecar():
    print(psutil.Process().children()[0].pid, flush=True)
    os.kill(os.getpid(), signal.SIGKILL)
"""


def run(directory, *command):
    environment = clean_environment() | {"TMPDIR": str(directory)}
    environment |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""}
    options = {"capture_output": True, "text": True, "timeout": 3 * TIMEOUT_SECONDS}
    return subprocess.run(command, cwd=directory, env=environment, **options)


def clock(sidecar, *arguments):
    address = f"--address={sidecar.host}:{sidecar.http_port}"
    return CliRunner().invoke(app, ["clock", *arguments, address])


def test_the_clock_is_controlled_from_python_and_from_the_command_line(monkeypatch):
    monkeypatch.setenv("DAPR_GRPC_ENDPOINT", "127.0.0.1:1")
    before = dict(os.environ)
    with Sidecar() as sidecar:
        assert os.environ["DAPR_GRPC_ENDPOINT"] == f"127.0.0.1:{sidecar.grpc_port}"
        sidecar.advance(timedelta(days=2))
        assert "3d1h ahead of real time.\n" in clock(sidecar, "advance", "25h").output
        assert (sidecar.now() - datetime.now(UTC)).days == 3
        sidecar.pause()
        assert "paused" in clock(sidecar, "show").output
        assert "paused" not in clock(sidecar, "resume").output
        assert "paused" in clock(sidecar, "pause").output
        sidecar.resume()
        assert "paused" not in clock(sidecar, "show").output

        assert "Write it in hours: 720h" in clock(sidecar, "advance", "30d").output
        with pytest.raises(SidecarError, match="never runs backwards"):
            sidecar.advance(timedelta(seconds=-1))
    assert dict(os.environ) == before
    with pytest.raises(SidecarError, match="not running"):
        sidecar.now()


def test_a_sidecar_in_real_time_refuses_to_advance_and_the_error_carries_its_log():
    with (
        pytest.raises(SidecarError, match="keeps real time") as raised,
        Sidecar(skip_time=False) as sidecar,
    ):
        sidecar.advance(timedelta(days=1))
    assert "sidecar is ready" in raised.value.__notes__[0]


def test_a_run_marks_a_store_of_its_own_which_is_refused_without_the_flag(tmp_path):
    done = run(tmp_path, *PERDURE, "run", "--skip-time", "--", "true")
    assert done.returncode == 0, done.stderr
    assert os.listdir(tmp_path / ".perdure") == ["skip-time"]

    flags = ["--data-dir", tmp_path / ".perdure" / "skip-time"]
    with pytest.raises(SidecarError, match="made for tests with --skip-time"):
        Sidecar(skip_time=False, flags=flags).__enter__()


def test_a_cluster_is_refused():
    flags = ["--app-id=a", "--skip-time", "--scheduler-host-address=127.0.0.1:1"]
    with pytest.raises(SidecarError, match="Leave it out in a cluster"):
        Sidecar(flags=flags).__enter__()


def test_the_fixture_shows_the_log_of_a_failed_test_and_leaves_nothing(tmp_path):
    (tmp_path / "test_mine.py").write_text(A_USERS_TESTS)

    output = run(tmp_path, sys.executable, "-m", "pytest", "test_mine.py").stdout

    assert "1 failed, 1 passed" in output
    assert "sidecar is ready" in output
    assert "fast_path=true" in output.lower()
    assert not list(tmp_path.glob("perdure-*/data"))


def test_the_sidecar_ends_if_the_tests_are_killed(tmp_path):
    pid = int(run(tmp_path, sys.executable, "-c", IS_KILLED).stdout)

    def has_ended():
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    eventually(has_ended)


def test_a_run_file_with_several_apps_is_refused():
    run_file = Path(__file__).parents[2] / "examples/multi_app"

    result = CliRunner().invoke(app, ["run", "--skip-time", "--no-daprd", "-f", str(run_file)])

    assert result.exit_code == 2
    assert "--skip-time is for one app" in result.output
