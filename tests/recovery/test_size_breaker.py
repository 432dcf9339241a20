"""Telling an item that a worker cannot receive from a worker that was only restarted."""

import asyncio

from perdure_sidecar.core.records import Status
from tests.recovery.lab import simulated
from tests.simulation.worker import Worker

LARGE = {"steps": 1, "seconds": 30, "label": "x" * 300_000}


@simulated()
async def test_restarts_during_a_large_activity_stall_nothing(lab):
    [sidecar] = await lab.deploy()
    await lab.begin("w", "chain", LARGE)
    for _ in range(4):
        await asyncio.sleep(3)
        sidecar.worker.kill()
        sidecar.start_worker()
    await lab.output("w", within=40)
    assert "executionStalled" not in lab.kinds("w")


@simulated()
async def test_a_stream_that_breaks_at_an_item_is_tried_ever_more_rarely(lab, monkeypatch):
    receive, breaks = Worker.receive, []

    def up_to_a_limit(worker, stream, raw):
        if len(raw) < 200_000:
            return receive(worker, stream, raw)
        breaks.append(len(raw))
        return stream.close()

    monkeypatch.setattr(Worker, "receive", up_to_a_limit)
    await lab.deploy()
    await lab.start("w", "chain", LARGE)
    await lab.reaches("w", Status.STALLED, within=5)
    await lab.start("small", "chain", {"steps": 1})
    await lab.output("small", within=1)
    await asyncio.sleep(1400)
    assert len(breaks) == 3
    monkeypatch.undo()
    await lab.output("w", within=400)
