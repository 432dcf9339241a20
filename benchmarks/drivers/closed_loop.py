"""Closed-loop load: each user starts a workflow, waits for its output, and starts the next.

A driver reads lines of `SHAPE USERS SECONDS` until its input ends, and answers each with a line of
JSON. `benchmarks/go` does the same. The peers' virtualenv runs this too, so it imports no package.
"""

import asyncio
import itertools
import json
import statistics
import sys
import time

CHAIN_LENGTH = 5
FAN_OUT_WIDTH = 10
OUTPUTS = {
    "chain": lambda number: number + CHAIN_LENGTH,
    "fan-out": lambda number: FAN_OUT_WIDTH * (number + 1),
}


async def batch(run, shape, users, seconds):
    """After `seconds` no user starts another, and the clock runs until the last has ended."""
    latencies, numbers, began = [], itertools.count(), time.perf_counter()

    async def user():
        for number in numbers:
            started = time.perf_counter()
            if (output := await run(shape, number)) != OUTPUTS[shape](number):
                raise RuntimeError(f"A {shape} gave {output!r} for the input {number}.")
            latencies.append(time.perf_counter() - started)
            if time.perf_counter() - began >= seconds:
                return

    await asyncio.gather(*(user() for _ in range(users)))
    return {
        "workflows": len(latencies),
        "seconds": time.perf_counter() - began,
        "p50_ms": statistics.median(latencies) * 1000,
    }


async def serve(run):
    """`run(shape, number)` runs one workflow and returns its output."""
    while line := await asyncio.to_thread(sys.stdin.readline):
        shape, users, seconds = line.split()
        print(json.dumps(await batch(run, shape, int(users), float(seconds))), flush=True)
