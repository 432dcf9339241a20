"""Single workflows that ask for far too much, on each store. None may hurt the sidecar."""

import asyncio
import time
from contextlib import suppress

import aiohttp

from benchmarks import scripted_app
from benchmarks.results import Check, Result
from benchmarks.rows.waiting import expiring_waits
from benchmarks.usage import peak_mib
from perdure.wire import taskhub_pb2 as pb
from tests.support.cluster import state_store
from tests.support.servers import Postgres, Redis

MOST_MIB, HEALTH_DEADLINE, DEADLINE = 400, 1, 600
MEGABYTE = 10**6
OWN_HISTORY = pb.HISTORY_PROPAGATION_SCOPE_OWN_HISTORY


def _gather(execution, count, outcome, **action):
    for _ in range(count if execution.is_new else 0):
        execution.act(**action)
    if execution.seen[outcome] == count:
        execution.complete()


def _children(execution, count, size, **more):
    call = {"name": "child", "input": {"value": str(size)}, **more}
    _gather(execution, count, "childWorkflowInstanceCompleted", createChildWorkflow=call)


def child(execution):
    ending = {"workflowStatus": pb.ORCHESTRATION_STATUS_COMPLETED}
    execution.act(completeWorkflow=ending | {"result": {"value": "x" * int(execution.input)}})


def too_many_copies(execution):
    _children(execution, 1000, 1, historyPropagationScope=OWN_HISTORY)


def many_copies(execution):
    _children(execution, 60, 1, historyPropagationScope=OWN_HISTORY)


def large_results(execution):
    call = {"name": "step", "input": {"value": str(8 * MEGABYTE)}}
    _gather(execution, 80, "taskCompleted", scheduleTask=call)


def large_child_results(execution):
    _children(execution, 150, 3 * MEGABYTE)


def wide(execution):
    _children(execution, 50_000, 1)


def many_activities(execution):
    call = {"name": "step", "input": {"value": "1"}}
    _gather(execution, 50_000, "taskCompleted", scheduleTask=call)


LOADS = {
    "1,000 children, each with 1 MB of history": (too_many_copies, "x" * MEGABYTE, "STALLED"),
    "60 children, each with 1 MB of history": (many_copies, "x" * MEGABYTE, "COMPLETED"),
    "80 activities return 8 MB each": (large_results, "", "STALLED"),
    "150 children return 3 MB each": (large_child_results, "", "STALLED"),
    "50,000 children": (wide, "", "STALLED"),
    "50,000 activities": (many_activities, "", "STALLED"),
    "20,000 waits time out": (expiring_waits, 20_000, "COMPLETED"),
}


def exhaustion(bench):
    """Peak memory and health checks while one workflow asks for too much, and after a restart"""
    postgres = bench.enter_context(Postgres(bench.directory()))
    redis = bench.enter_context(Redis(bench.directory()))
    stores = {
        "SQLite": [],
        "PostgreSQL": [
            state_store("state.postgresql", connectionString=postgres.connection_string)
        ],
        "Redis": [state_store("state.redis", redisHost=f"localhost:{redis.port}")],
    }
    result, peaks, waits = Result(), [], []
    for number, (name, load) in enumerate(LOADS.items()):
        figures = result.figures[name] = {}
        for store, components in stores.items():
            sidecar = bench.sidecar(app_id=f"app-{number}", fast_path=True, components=components)
            before = asyncio.run(_watch(sidecar.start(), *load, is_new=True))
            sidecar.restart()
            peak, wait = map(max, before, asyncio.run(_watch(sidecar, *load, is_new=False)))
            sidecar.kill()
            figures[f"{store}, MiB"], figures[f"{store}, health ms"] = peak, wait * 1000
            peaks.append(peak)
            waits.append(wait)
    result.checks = [
        Check("Highest peak, MiB", [max(peaks)], "under", MOST_MIB),
        Check("Slowest health check, s", [max(waits)], "under", HEALTH_DEADLINE),
    ]
    return result


async def _watch(sidecar, script, given, endings, *, is_new):
    """The peak memory and the slowest health check, until the load has ended and a bystander has
    run several times."""
    waits = [0]
    async with asyncio.timeout(DEADLINE), scripted_app.worker(sidecar, script, child) as worker:
        probing = asyncio.create_task(_probe(sidecar, waits))
        if is_new:
            await worker.begin("greedy", script, given)
        while await worker.status("greedy") not in endings:  # noqa: ASYNC110
            await asyncio.sleep(0.2)
        for number in range(20):
            await worker.begin(instance_id := f"bystander-{is_new}-{number}", child, 1)
            if not await worker.completes(instance_id):
                raise RuntimeError("A bystander did not complete.")
            await asyncio.sleep(0.2)
        probing.cancel()
    return peak_mib(sidecar.pid), max(waits)


async def _probe(sidecar, waits):
    async with aiohttp.ClientSession(raise_for_status=True) as session:
        while True:
            began, took = time.perf_counter(), 30
            with suppress(TimeoutError, aiohttp.ClientError):
                async with asyncio.timeout(took), session.get(f"{sidecar.http_url}/v1.0/healthz"):
                    took = time.perf_counter() - began
            waits.append(took)
            await asyncio.sleep(0.05)
