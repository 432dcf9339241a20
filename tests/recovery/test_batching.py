"""Answers wait for each other only while that costs nothing."""

import asyncio

from perdure_sidecar.runtime.dispatch import batching
from tests.recovery.lab import simulated
from tests.simulation.loop import until


def busy(out):
    batcher, taken = batching.CompletionBatcher(lambda: out[0]), []
    for _ in range(100):
        batcher.turn_took(60)
    return batcher, taken


@simulated()
async def test_they_are_taken_together_in_order_and_soon(lab):
    batcher, taken = busy([100])
    for number in range(3):
        batcher.add(lambda number=number: taken.append(number))
    await asyncio.sleep(batching.LONGEST_WAIT / 2)
    assert taken == []
    await asyncio.sleep(batching.LONGEST_WAIT / 2)
    assert taken == [0, 1, 2]


@simulated()
async def test_they_are_taken_at_once_when_the_workers_run_short(lab):
    batcher, taken = busy(out := [100])
    batcher.add(lambda: taken.append("first"))
    out[0] = batching.LEAST_UNANSWERED - 1
    batcher.add(lambda: taken.append("second"))
    assert taken == ["first", "second"]


@simulated()
async def test_a_stop_saves_the_answers_in_a_batch(lab):
    [sidecar] = await lab.deploy()
    await lab.begin("slow", "fan", {"steps": 20, "seconds": 600})
    await lab.begin("w", "chain", {"steps": 1, "seconds": 1})
    sidecar.engine._batcher._turn_time = 1000
    await until(lambda: sidecar.engine._batcher._batch, 2)
    await sidecar.stop()
    assert lab.store.has_outcome(lab.store.last("w").execution_id, 1)
