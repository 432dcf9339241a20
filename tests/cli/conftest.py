import subprocess
import sys

import pytest

from tests.support.sidecar import clean_environment
from tests.support.waiting import TIMEOUT_SECONDS


@pytest.fixture
def perdure(tmp_path):
    """Runs the command to its end."""

    def run(*arguments, env=None, **options):
        done = subprocess.run(
            [sys.executable, "-m", "perdure_cli", *map(str, arguments)],
            cwd=tmp_path,
            env=clean_environment() | (env or {}),
            capture_output=True,
            text=True,
            timeout=TIMEOUT_SECONDS,
            **(options or {"stdin": subprocess.DEVNULL}),
        )
        assert "Traceback" not in done.stderr, done.stderr
        return done

    return run
