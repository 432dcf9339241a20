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
    with pool.borrow("fast", "offload", **offloading()) as deployment:
        yield deployment.sidecars[0]
