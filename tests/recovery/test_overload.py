"""Starts that outrun the workers are refused, and a queue that was asked for is not."""

import asyncio

import pytest

from perdure_sidecar.core import sdks
from perdure_sidecar.core.errors import Unavailable
from perdure_sidecar.runtime.dispatch import admission
from perdure_sidecar.runtime.settings import Limit
from tests.recovery.lab import both_paths, simulated
from tests.recovery.meddling import HeldTurns


@pytest.fixture(autouse=True)
def small_bounds(monkeypatch):
    monkeypatch.setattr(admission, "MAX_UNSTARTED", 10)
    monkeypatch.setattr(sdks, "UNKNOWN", sdks.UNKNOWN._replace(most_turns=2))


async def start_some(lab, count, prefix="w"):
    return [await lab.start(f"{prefix}{i}", "chain", {"steps": 0}) for i in range(count)]


@both_paths
@simulated()
async def test_starts_are_refused_until_the_workers_catch_up(lab, fast_path):
    [sidecar] = await lab.deploy(fast_path=fast_path)
    held = HeldTurns(sidecar)
    accepted = await start_some(lab, 20)
    await asyncio.sleep(admission.LONGEST_WAIT)
    with pytest.raises(Unavailable, match="was not started"):
        await lab.start("excess", "chain", {"steps": 0})
    assert "excess" not in lab.store.rows
    await held.release()
    await lab.outputs(accepted, within=2)
    await lab.outputs(await start_some(lab, 1, "later"), within=1)


@pytest.mark.parametrize("cause", ["a limit", "no worker"])
@simulated()
async def test_a_chosen_queue_refuses_nothing(lab, cause):
    [sidecar] = await lab.deploy(workflow_limit=Limit(1 if cause == "a limit" else None))
    HeldTurns(sidecar)
    await start_some(lab, 20)
    if cause == "no worker":
        sidecar.worker.kill()
    await asyncio.sleep(2 * admission.LONGEST_WAIT)
    assert await start_some(lab, 1, "later") == ["later0"]
