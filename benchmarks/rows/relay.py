"""What relaying costs a sidecar, and what is left for workflows when an app floods the relay."""

import asyncio
import time
from collections import defaultdict

import aiohttp
import grpc
from dapr.proto.runtime.v1.state_pb2 import GetStateRequest

from benchmarks.contenders import PYTHON_SDK, Contender
from benchmarks.results import Check, Result, medians, ratios, turns
from benchmarks.usage import cpu_seconds
from tests.support.daprd import Daprd

CPU, RATE = "sidecar CPU ms each", "a second"
SECONDS, FLOOD = 2, 1000
READ = GetStateRequest(store_name="statestore", key="key").SerializeToString()


def relay(bench):
    """Reads of state, relayed to the tests' stand-in for daprd"""
    daprd = bench.enter_context(Daprd(bench.directory()))
    sidecar = bench.start(bench.sidecar(fast_path=True, flags=daprd.sidecar_flags), "the relay")
    app = Contender(bench, [*PYTHON_SDK, sidecar.grpc_address])
    app.measure("chain", 5, 0.25)
    rounds = asyncio.run(_measure(bench, sidecar, app))

    def samples(name, column):
        return [figures[column] for figures in rounds[name]]

    checks = [
        Check(f"Sidecar CPU ms, {name}", samples(name, CPU), "at most", 1.5)
        for name in rounds
        if CPU in rounds[name][0]
    ]
    for protocol in ("gRPC", "HTTP"):
        name = f"Chains beside {FLOOD} {protocol} callers"
        share = ratios(samples(name, RATE), samples("Chains alone", RATE))
        checks.append(Check(f"{name} / alone", share, "at least", 0.33))
    return Result({name: medians(each) for name, each in rounds.items()}, checks)


async def _measure(bench, sidecar, app):
    seconds, rounds = SECONDS * bench.scale, defaultdict(list)
    async with (
        grpc.aio.insecure_channel(sidecar.grpc_address) as channel,
        aiohttp.ClientSession(sidecar.http_url, connector=aiohttp.TCPConnector(limit=0)) as session,
    ):
        get_state = channel.unary_unary("/dapr.proto.runtime.v1.Dapr/GetState")
        invoke = channel.unary_unary("/test.Echo/Echo")

        async def over_http():
            (await session.get("/v1.0/state/statestore/key", raise_for_status=True)).release()

        calls = {
            "gRPC": lambda: get_state(READ),
            "gRPC to another app": lambda: invoke(b"", metadata=[("dapr-app-id", "orders")]),
            "HTTP": over_http,
        }
        for name in turns(calls, bench.rounds):
            for users in (1, bench.users):
                until, cpu = time.perf_counter() + seconds, cpu_seconds(sidecar.pid)
                count = await _repeat(calls[name], users, lambda at=until: time.perf_counter() > at)
                each = (cpu_seconds(sidecar.pid) - cpu) / count * 1000
                rounds[f"{name}, {users} at a time"].append({RATE: count / seconds, CPU: each})

        for name in turns([None, "gRPC", "HTTP"], bench.rounds):
            chains = asyncio.create_task(asyncio.to_thread(app.measure, "chain", 10, seconds))
            if name:
                await _repeat(calls[name], FLOOD, chains.done)
            line = f"Chains beside {FLOOD} {name} callers" if name else "Chains alone"
            rounds[line].append({RATE: (await chains)["workflows a second"]})
    return rounds


async def _repeat(call, users, done):
    async def user():
        count = 0
        while not done():
            await call()
            count += 1
        return count

    return sum(await asyncio.gather(*(user() for _ in range(users))))
