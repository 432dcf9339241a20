"""A sidecar that is told of a small memory limit has to stay within it."""

import asyncio

from benchmarks import scripted_app
from benchmarks.results import Check, Result
from benchmarks.usage import peak_mib
from tests.support.cluster import state_store
from tests.support.servers import Postgres

LIMITS_MIB = (128, 192, 256, 512)
WORKFLOWS, RESULTS, RESULT_BYTES, DEADLINE = 100, 3, 10**6, 300


def collect(execution):
    """It gathers its results, and then waits for an event."""
    for _ in range(RESULTS if execution.is_new else 0):
        execution.act(scheduleTask={"name": "step", "input": {"value": str(RESULT_BYTES)}})
    if any(event.eventRaised.name == "item" for event in execution.raised):
        execution.complete()


def memory_limit(bench):
    """Peak memory with 100 histories of 3 MB on PostgreSQL, under each --memory-limit"""
    postgres = bench.enter_context(Postgres(bench.directory()))
    components = [state_store("state.postgresql", connectionString=postgres.connection_string)]
    result = Result()
    for limit in LIMITS_MIB:
        flags = [f"--memory-limit={limit}Mi"]
        sidecar = bench.sidecar(
            app_id=f"app-{limit}", fast_path=True, components=components, flags=flags
        )
        asyncio.run(_fill(sidecar.start()))
        filling = peak_mib(sidecar.pid)
        asyncio.run(_wake(sidecar.restart()))
        waking = peak_mib(sidecar.pid)
        sidecar.kill()
        result.figures[f"{limit}Mi"] = {"filling, MiB": filling, "waking, MiB": waking}
        result.checks.append(Check(f"Peak at {limit}Mi", [max(filling, waking)], "under", limit))
    return result


async def _fill(sidecar):
    async with asyncio.timeout(DEADLINE), scripted_app.worker(sidecar, collect) as worker:
        await asyncio.gather(*(worker.begin(f"w{n}", collect, "") for n in range(WORKFLOWS)))
        while worker.seen("taskCompleted") < WORKFLOWS * RESULTS:  # noqa: ASYNC110
            await asyncio.sleep(0.2)


async def _wake(sidecar):
    """All at once, so each is loaded and sent whole to a worker that has not seen it."""
    async with asyncio.timeout(DEADLINE), scripted_app.worker(sidecar, collect) as worker:
        await asyncio.gather(*(worker.raise_event(f"w{n}") for n in range(WORKFLOWS)))
        for number in range(WORKFLOWS):
            if not await worker.completes(f"w{number}"):
                raise RuntimeError("A workflow did not complete.")
