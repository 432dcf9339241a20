"""Whether a step costs the sidecar more as a history grows longer, or a fan-out wider."""

import asyncio
from statistics import median

from benchmarks import raw_app
from benchmarks.results import Check, Result, ratios, turns
from benchmarks.usage import own_cpu_seconds

WINDOW = 20
"""Steps in one sample. The early one runs from step 10 to step 30."""
WINDOWS_A_ROUND = 4
LONGEST_DELTA = 10
DEADLINE = 600


def growth(bench):
    """Sidecar CPU for a step of a long history, and for an activity of a wide fan-out"""
    return asyncio.run(_measure(bench, bench.start(bench.sidecar(fast_path=True), "the sidecar")))


async def _measure(bench, sidecar):
    async def cost(work, count):
        before = own_cpu_seconds(sidecar.pid)
        await work
        return (own_cpu_seconds(sidecar.pid) - before) / count * 1000

    late, narrow, wide = bench.scaled(2000, 40), bench.scaled(1000), bench.scaled(10_000, 10)
    async with asyncio.timeout(DEADLINE), raw_app.worker(sidecar) as worker:
        steps, reached = {WINDOW: [], late: []}, late
        await worker.chain("long", late)
        for number, step in enumerate(turns(steps, WINDOWS_A_ROUND * bench.rounds)):
            if step == late:
                reached += WINDOW
                window = worker.chain("long", reached)
            else:
                await worker.chain(f"short-{number}", WINDOW // 2)
                window = worker.chain(f"short-{number}", WINDOW // 2 + WINDOW)
            steps[step].append(await cost(window, WINDOW))
        if worker.longest_past > LONGEST_DELTA:
            raise RuntimeError(f"A turn came with {worker.longest_past} past events, not a delta.")

        widths = {narrow: [], wide: []}
        await worker.fan_out("warm-up", narrow)
        for number, width in enumerate(turns(widths, bench.rounds)):
            widths[width].append(await cost(worker.fan_out(f"fan-out-{number}", width), width))

    lines = {f"Step {step:,}": costs for step, costs in steps.items()}
    lines |= {f"Activity in a fan-out of {width:,}": costs for width, costs in widths.items()}
    longer, wider = ratios(steps[late], steps[WINDOW]), ratios(widths[wide], widths[narrow])
    return Result(
        {name: {"sidecar CPU ms": median(costs)} for name, costs in lines.items()},
        [
            Check(f"CPU of step {late:,} / step {WINDOW}", longer, "at most", 1.3),
            Check(f"CPU an activity, fan-out {wide:,} / {narrow:,}", wider, "at most", 1.3),
        ],
    )
