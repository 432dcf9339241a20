"""The benchmarks and the chaos run use internal modules, and no other test would see them break."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("program", ["benchmarks", "tests.chaos"])
def test_it_starts(program):
    command = [sys.executable, "-m", program, "--help"]

    assert b"usage:" in subprocess.check_output(command, cwd=Path(__file__).parents[2])
