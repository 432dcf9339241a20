"""Twelve messages of 100 MiB at once, with the limit at 4 MiB, on each gRPC server."""

import time
from collections import Counter

from dapr.ext.workflow._durabletask.internal import protos as pb

from benchmarks.results import Check, Result
from benchmarks.usage import MIB, peak_mib
from tests.support.grpc_servers import SERVERS
from tests.support.http import call
from tests.support.hub import Hub

COUNT, SIZE_MIB = 12, 100
MEMORY_MIB = 400
DEADLINE = 120


def large_requests(bench):
    """Twelve messages of 100 MiB at once"""
    text = {"value": "x" * bench.scaled(SIZE_MIB * MIB, least=6 * MIB)}
    loads = {
        "starts": (
            "StartInstance",
            pb.CreateInstanceRequest(name="order", input=text).SerializeToString(),
            "RESOURCE_EXHAUSTED",
        ),
        "results": (
            "CompleteActivityTask",
            pb.ActivityResponse(instanceId="gone", result=text).SerializeToString(),
            "OK",
        ),
    }
    figures, checks = {}, []
    for server in SERVERS:
        sidecar = bench.sidecar(flags=["--grpc-server", server]).start()
        for load, (method, request, expected) in loads.items():
            name = f"{server}, {load}"
            codes, slowest = _send(sidecar, method, request)
            memory = peak_mib(sidecar.pid)
            figures[name] = {"peak MiB": memory, "slowest health check, ms": slowest * 1000}
            checks += [
                Check(f"Peak MiB: {name}", [memory], "at most", MEMORY_MIB),
                Check(f"Slowest health check, s: {name}", [slowest], "at most", 1),
                Check(f"Calls not {expected}: {name}", [COUNT - codes[expected]], "at most", 0),
            ]
        sidecar.kill()
    return Result(figures, checks)


def _send(sidecar, method, request):
    with Hub(sidecar.grpc_address) as hub:
        send = hub.channel.unary_unary(f"/TaskHubSidecarService/{method}")
        calls, slowest = [send.future(request, timeout=DEADLINE) for _ in range(COUNT)], 0
        while True:
            began = time.perf_counter()
            if call(sidecar.http_port, "GET", "/v1.0/healthz").status != 204:
                raise RuntimeError("The sidecar failed a health check.")
            slowest = max(slowest, time.perf_counter() - began)
            if all(each.done() for each in calls):
                return Counter(each.code().name for each in calls), slowest
            time.sleep(0.02)
