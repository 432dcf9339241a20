"""Everything wakes at once: what a sidecar holds is bounded by its settings, not by its backlog."""

import asyncio
from unittest.mock import patch

import pytest

from perdure_sidecar.core import sdks
from perdure_sidecar.core.records import Snapshot
from perdure_sidecar.runtime.settings import Limit
from tests.recovery.lab import approve, both_paths, simulated
from tests.recovery.meddling import HeldTurns

INSTANCES = 400
BALLAST = 20_000
INSTANCE_BYTES = 2 * BALLAST + 1000
"""Its input is in its history and in its details."""
CACHE_BYTES = 10 * INSTANCE_BYTES
BEING_LOADED = 3 * 16
"""Instances, allowing for those that the store has read and the sweep or a turn has yet to drop."""


class Meter:
    """Counts the bytes that came out of the store and that something still refers to."""

    def __init__(self, store):
        self.held = self.peak = 0
        meter, load = self, store.load

        class Counted(bytes):
            def __del__(self):
                meter.held -= len(self)

        def counted(data):
            self.held += len(data)
            self.peak = max(self.peak, self.held)
            return Counted(data)

        async def metered(instance_id, sections):
            snapshot = await load(instance_id, sections)
            return snapshot and Snapshot(
                snapshot.summary,
                {
                    section: {number: counted(data) for number, data in entries.items()}
                    for section, entries in snapshot.entries.items()
                },
            )

        store.load = metered


@pytest.mark.slow
@both_paths
@pytest.mark.parametrize("limit", [None, 5], ids=["no limit", "five turns"])
@simulated()
async def test_everything_wakes_at_once(lab, fast_path, limit):
    [sidecar] = await lab.deploy(fast_path=fast_path)
    orders = [f"w{i}" for i in range(INSTANCES)]
    await asyncio.gather(*(lab.begin(order, "heavy", "x" * BALLAST) for order in orders))
    sidecar.kill()
    for order in orders:
        await lab.plant(order, approve())
    meter, held = Meter(lab.store), HeldTurns(sidecar)
    sidecar.start(cache_bytes=CACHE_BYTES, workflow_limit=Limit(limit))

    await asyncio.sleep(10)  # Behind a slow worker, the whole backlog is known and waiting.
    in_flight = limit or sdks.UNKNOWN.most_turns
    assert len(held.answers) == in_flight
    assert sidecar.engine._dispatcher.turns.waiting == INSTANCES - in_flight
    assert 0 < meter.held <= CACHE_BYTES + 2 * INSTANCE_BYTES
    assert sidecar.up
    assert await asyncio.wait_for(lab.call("get", orders[-1], False), 0.1)

    await held.release()
    assert await lab.outputs(orders, within=10) == [BALLAST] * INSTANCES
    assert meter.peak <= CACHE_BYTES + (BEING_LOADED + in_flight) * INSTANCE_BYTES


@both_paths
@simulated()
async def test_no_activity_starts_while_too_many_outcomes_cannot_be_stored(lab, fast_path):
    with patch("perdure_sidecar.runtime.activities.sender.MAX_UNDELIVERED_BYTES", 10_000):
        [sidecar] = await lab.deploy(fast_path=fast_path, activity_limit=Limit(5))
        await lab.begin("w", "fan", {"steps": 100, "seconds": 1})
        await lab.bodies_running(5)
        sidecar.link.refuses = lambda method, *_: method == "commit"
        await asyncio.sleep(50)
        assert lab.world.bodies.starts.total() <= 15
        sidecar.link.refuses = lambda *_: False
        assert await lab.output("w", within=60) == list(range(100))
