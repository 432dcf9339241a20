"""The benchmarks and the chaos run use internal modules, and no other test would see them break."""

import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.rows import resting
from perdure.instants import after
from perdure_sidecar.core.policy import Policy


@pytest.mark.parametrize("program", ["benchmarks", "tests.chaos", "tests.soak"])
def test_it_starts(program):
    command = [sys.executable, "-m", program, "--help"]

    assert b"usage:" in subprocess.check_output(command, cwd=Path(__file__).parents[2])


def test_the_workflows_that_fill_a_store_are_asleep():
    now = after(0, 10**9)
    assert resting.asleep(Policy("orders"), now, 60).summary.due_at == after(now, 60)
