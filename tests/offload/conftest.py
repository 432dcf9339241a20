"""Tests share these two sidecars, at the default --max-body-size, and bring their own workers."""

import pytest

from tests.offload.lab import offloading


@pytest.fixture
def plain(pool):
    with pool.borrow("default", "no-offload") as deployment:
        yield deployment.sidecars[0]


@pytest.fixture
def offloader(pool):
    """Its sweeper has the default grace of a day, so it hides no blob that was left behind."""
    periods = {"reaper_scan_interval": "200ms"}  # The gauge of stalled instances follows it.
    with pool.borrow("fast", "offload", periods=periods, **offloading()) as deployment:
        yield deployment.sidecars[0]
