"""Whether a wait, a timer, a queued event or a child costs more when there are more of them."""

import asyncio
import time
from statistics import median

from benchmarks import scripted_app
from benchmarks.results import Check, Result, ratios, turns
from benchmarks.usage import own_cpu_seconds
from perdure.wire import taskhub_pb2 as pb

DEADLINE = 1800
TIMERS_A_SECOND = 200
"""Slow enough for each timer to have a commit and a turn of its own."""


def _timers(execution, first_in, apart, **origin):
    began = time.time() + first_in
    for number in range(int(execution.input) if execution.is_new else 0):
        seconds, nanos = divmod(int((began + number * apart) * 1e9), 10**9)
        execution.act(createTimer={"fireAt": {"seconds": seconds, "nanos": nanos}, **origin})


def timers(execution):
    _timers(execution, 1, 1 / TIMERS_A_SECOND)
    if execution.seen["timerFired"] == int(execution.input):
        execution.complete()


def expiring_waits(execution):
    _timers(execution, 1, 0, externalEvent={"name": "item"})
    if execution.seen["timerFired"] == int(execution.input):
        execution.complete()


def answered_waits(execution):
    _timers(execution, 86400, 1, externalEvent={"name": "item"})
    if execution.seen["eventRaised"] == int(execution.input):
        execution.complete()


def queued_events(execution):
    """Reads one event, and continues as new."""
    if execution.raised and (left := int(execution.input) - 1):
        execution.continue_as_new(str(left), execution.raised[1:])
    elif execution.raised:
        execution.complete()


def children(execution):
    for _ in range(int(execution.input) if execution.is_new else 0):
        execution.act(createChildWorkflow={"name": "child"})
    if execution.seen["childWorkflowInstanceCompleted"] == int(execution.input):
        execution.complete()


def child(execution):
    execution.complete()


LOADS = {
    "Wait that times out": expiring_waits,
    "Wait that is answered": answered_waits,
    "Timer": timers,
    "Queued event": queued_events,
    "Child": children,
}


def waiting(bench):
    """Sidecar CPU for each wait, timer, queued event and child of one workflow"""
    return asyncio.run(_measure(bench, bench.start(bench.sidecar(fast_path=True), "the sidecar")))


async def _run(worker, script, count, instance_id):
    await worker.begin(instance_id, script, count)
    if script is queued_events:
        await worker.call("SuspendInstance", pb.SuspendRequest(instanceId=instance_id))
    for _ in range(count if script in (queued_events, answered_waits) else 0):
        await worker.raise_event(instance_id)
    if script is queued_events:
        await worker.call("ResumeInstance", pb.ResumeRequest(instanceId=instance_id))
    if not await worker.completes(instance_id):
        raise RuntimeError(f"{instance_id} did not complete.")


async def _measure(bench, sidecar):
    few, many, result = bench.scaled(1000), bench.scaled(10_000, 10), Result()
    scripts = (*LOADS.values(), child)
    async with asyncio.timeout(DEADLINE), scripted_app.worker(sidecar, *scripts) as worker:
        for name, script in LOADS.items():
            costs = {few: [], many: []}
            for number, count in enumerate(turns(costs, bench.rounds)):
                before = own_cpu_seconds(sidecar.pid)
                await _run(worker, script, count, f"{script.__name__}-{number}")
                costs[count].append((own_cpu_seconds(sidecar.pid) - before) / count * 1000)
            result.figures[name] = {f"CPU ms, of {n:,}": median(ms) for n, ms in costs.items()}
            growth = ratios(costs[many], costs[few])
            result.checks.append(Check(f"{name}, {many:,} / {few:,}", growth, "at most", 1.5))
    return result
