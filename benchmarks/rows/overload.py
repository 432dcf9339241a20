"""Starts offered at five times the rate at which a sidecar and a Python SDK worker finish them."""

import asyncio
import time
import uuid
from collections import Counter
from contextlib import suppress

import aiohttp
import grpc

from benchmarks import contenders, raw_app
from benchmarks.pacing import paced
from benchmarks.results import Check, Result
from benchmarks.usage import peak_mib

FACTOR, SECONDS = 5, 60
START_DEADLINE = 30
RETRYABLE = {"UNAVAILABLE", "RESOURCE_EXHAUSTED"}
HEALTH_DEADLINE = 1
"""Seconds: what a Kubernetes probe allows by default."""
AUDITORS, AUDIT_DEADLINE = 50, 300


def overload(bench):
    """Starts offered at five times capacity"""
    app = contenders.on_sqlite(bench)
    sidecar = app.sidecar
    app.measure("chain", 5, 0.25)
    capacity = app.measure("chain", bench.users, 2)["workflows a second"]
    flood = _Flood(sidecar)
    asyncio.run(flood.run(FACTOR * capacity, SECONDS * bench.scale))
    memory = peak_mib(sidecar.pid)

    app.stop_app()
    if not bench.profiling:  # A kill would lose the profile.
        sidecar.restart()
    lost = asyncio.run(_unfinished(sidecar, flood.acknowledged))

    offered = len(flood.acknowledged) + flood.errors.total()
    refused = sum(flood.errors[code] for code in RETRYABLE)
    figures = {
        "Capacity, a second": capacity,
        "Offered, a second": offered / flood.seconds,
        "Acknowledged": len(flood.acknowledged),
        **{f"Answered {code}": count for code, count in flood.errors.items()},
        "Peak MiB": memory,
        "Slowest health check, ms": max(flood.health) * 1000,
    }
    late = sum(seconds >= HEALTH_DEADLINE for seconds in flood.health)
    return Result(
        {name: {"value": value} for name, value in figures.items()},
        [
            Check("Peak memory / that at two thirds", [memory / flood.memory], "at most", 1.1),
            Check(f"Health checks not passed in {HEALTH_DEADLINE} s", [late], "at most", 0),
            Check("Share refused with a retryable code", [refused / offered], "over", 0),
            Check("Starts that failed otherwise", [flood.errors.total() - refused], "at most", 0),
            Check("Acknowledged starts lost or stuck", [lost], "at most", 0),
        ],
    )


class _Flood:
    def __init__(self, sidecar):
        self._sidecar = sidecar
        self.acknowledged, self.errors, self.health = [], Counter(), []
        self.seconds = 0
        self.memory = 0
        """The peak when two thirds had been offered."""

    async def run(self, per_second, seconds):
        async with raw_app.client(self._sidecar) as client, asyncio.TaskGroup() as tasks:
            tasks.create_task(self._probe(seconds))
            began = time.perf_counter()
            async for number in paced(per_second, seconds):
                tasks.create_task(self._start(client))
                if number == int(per_second * seconds * 2 / 3):
                    self.memory = peak_mib(self._sidecar.pid)
            self.seconds = time.perf_counter() - began

    async def _start(self, client):
        try:
            await client.start(instance_id := str(uuid.uuid4()), "chain", START_DEADLINE)
            self.acknowledged.append(instance_id)
        except grpc.aio.AioRpcError as error:
            self.errors[error.code().name] += 1

    async def _probe(self, seconds):
        url, deadline = f"{self._sidecar.http_url}/v1.0/healthz", HEALTH_DEADLINE
        async with aiohttp.ClientSession(raise_for_status=True) as session:
            async for _ in paced(1 / deadline, seconds):
                began, took = time.perf_counter(), deadline
                with suppress(TimeoutError, aiohttp.ClientError):
                    async with asyncio.timeout(deadline), session.get(url):
                        took = time.perf_counter() - began
                self.health.append(took)


async def _unfinished(sidecar, instance_ids):
    """The SDK would take minutes over the backlog, so a worker ends each at its next turn."""
    pending, completed = iter(instance_ids), []

    async def auditor(worker):
        for instance_id in pending:
            if await worker.completes(instance_id):
                completed.append(instance_id)

    async with raw_app.worker(sidecar) as worker:
        with suppress(TimeoutError):
            async with asyncio.timeout(AUDIT_DEADLINE):
                await asyncio.gather(*(auditor(worker) for _ in range(AUDITORS)))
    return len(instance_ids) - len(completed)
