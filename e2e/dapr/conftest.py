"""Tests against the real daprd that `DAPRD` names. `make e2e-dapr` runs them."""

import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def daprd():
    """Its path. Dapr's `scheduler` and `placement` are in the same directory."""
    return Path(os.environ["DAPRD"]).absolute()
