"""The quick batch. `make simulate` runs many more."""

import os
import subprocess
import sys

import pytest

from tests.simulation.scenario import Shape, simulate
from tests.support.scale import sized

LATER_SEEDS = [pytest.param(n, marks=pytest.mark.slow) for n in range(4, sized(usual=16, full=100))]


@pytest.mark.parametrize("seed", [*range(4), *LATER_SEEDS])
def test_the_invariants_hold_and_everything_finishes(seed):
    report = simulate(seed)
    assert report.violations == [], f"replay with: python -m tests.simulation {seed}"
    assert report.commits > 50


@pytest.mark.slow
def test_a_seed_replays_exactly_in_another_process():
    seed = next(s for s in range(100) if Shape.of(s).schedulers == 3 and "storm" in Shape.of(s))
    script = f"from tests.simulation.scenario import simulate; print(simulate({seed}).trace)"
    environment = os.environ | {"PYTHONHASHSEED": "random"}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment)
    assert int(output) == simulate(seed).trace != simulate(seed + 1).trace
