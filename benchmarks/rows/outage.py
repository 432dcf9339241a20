"""A sidecar whose PostgreSQL is killed just before many timers come due."""

import asyncio
import time

from benchmarks import raw_app
from benchmarks.results import Check, Result
from benchmarks.rows.resting import asleep
from benchmarks.usage import own_cpu_seconds
from perdure.clock import SystemClock
from perdure_sidecar.core.policy import Policy
from perdure_sidecar.core.records import Status
from perdure_sidecar.stores.opening import open_store
from tests.support.cluster import state_store
from tests.support.servers import Postgres

KIND = "state.postgresql"
DUE_AFTER = 20
"""Seconds in which the sidecar has to start and set its reminders."""


def outage(bench):
    """Timers that come due while the state store is down"""
    count, seconds = bench.scaled(1500), bench.scaled(20, least=2)
    server = bench.enter_context(Postgres(bench.directory()))
    component = state_store(KIND, connectionString=server.connection_string)
    sidecar = bench.sidecar(fast_path=True, components=[component])
    cpu, first, last = asyncio.run(_measure(server, sidecar, count, seconds))
    figures = {"% of a core": cpu, "first done in s": first, "all done in s": last}
    return Result(
        {f"{count:,} timers": figures},
        [
            Check("% of a core during the outage", [cpu], "under", 5),
            Check("Seconds from its end to the first completion", [first], "at most", 2),
        ],
    )


async def _measure(server, sidecar, count, seconds):
    policy, due = Policy(sidecar.app_id), time.monotonic() + DUE_AFTER
    now = SystemClock().now()
    store = await open_store(
        KIND,
        {"connectionstring": server.connection_string},
        data_dir=sidecar.data_dir,
        namespace=policy.namespace,
        app_id=policy.app_id,
    )

    async def completed(number, since):
        async with asyncio.timeout(300):
            while sum((await store.counts(Status.COMPLETED)).values()) < number:  # noqa: ASYNC110
                await asyncio.sleep(0.05)
        return time.monotonic() - since

    try:
        await asyncio.gather(*(store.commit(asleep(policy, now, DUE_AFTER)) for _ in range(count)))
        sidecar.start()
        async with raw_app.worker(sidecar):
            if (left := due - time.monotonic() - 1) < 1:
                raise RuntimeError("The sidecar started too slowly to be ready for the timers.")
            await asyncio.sleep(left)
            server.kill()
            used, began = own_cpu_seconds(sidecar.pid), time.monotonic()
            await asyncio.sleep(seconds)
            share = (own_cpu_seconds(sidecar.pid) - used) / (time.monotonic() - began)
            if sidecar.metric("state_store_reachable") != 0:
                raise RuntimeError("The sidecar did not report the outage.")
            server.start()
            back = time.monotonic()
            return share * 100, await completed(1, back), await completed(count, back)
    finally:
        await store.close()
