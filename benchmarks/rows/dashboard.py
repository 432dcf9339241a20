"""What the dashboard's pages cost on a large store."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from functools import partial
from statistics import median
from threading import Event
from urllib.parse import urlencode

from benchmarks.contenders import PYTHON_SDK, Contender
from benchmarks.results import Check, Result, ratios, turns
from benchmarks.usage import cpu_seconds
from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core.history import chunk_of
from perdure_sidecar.core.instance import Detail
from perdure_sidecar.core.records import Section, Status
from perdure_sidecar.stores.opening import open_store
from tests.support.cluster import state_store
from tests.support.http import call
from tests.support.servers import Postgres
from tests.support.store_records import create

INSTANCES = 100_000
WEEK = 7 * 86_400 * 10**6
BATCH_SECONDS = 6
POLL_SECONDS, REST = 2, 100
"""As in the dashboard's `poll.js` and `seldom.js`."""


def instance(number, count, now):
    """They span a week and have 20 names. One in 20 has failed, and one in 200 is stalled."""
    created = now - WEEK + WEEK * number // count
    row = {"name": f"workflow-{number // 20 % 20}", "created_at": created, "updated_at": created}
    row["parent_id"] = "wide" if number % 10 == 5 else None
    instance_id = f"order-{number * 2654435761 % 2**32}-4d6f-9c1e-5b7a20c3e8f1"
    if number % 200 == 1:
        header = st.Header(format=1, stall={"reason": pb.REPLAY_DIVERGED}).SerializeToString()
        row |= {"status": Status.STALLED, "stall_reason": pb.REPLAY_DIVERGED}
        return create(instance_id, header=header, **row)
    status = Status.COMPLETED if number % 20 else Status.FAILED
    row["updated_at"] = min(now, created + number % 3600 * 10**6)
    header = st.Header(format=1, phase=status, ended_at=row["updated_at"]).SerializeToString()
    entries = failure(number // 20 % 3) if status == Status.FAILED else ()
    return create(instance_id, entries, status=status, header=header, **row)


def failure(cause):
    """Ten activities with payloads of 200 bytes, of which the last fails."""
    details = {"errorType": f"Error{cause}", "errorMessage": "the gateway is down"}
    payload, events = {"value": "x" * 200}, []
    for step in range(10):
        events.append(pb.HistoryEvent(eventId=step, taskScheduled={"name": "a", "input": payload}))
        events.append(pb.HistoryEvent(taskCompleted={"taskScheduledId": step, "result": payload}))
    events[-1] = pb.HistoryEvent(taskFailed={"taskScheduledId": 9, "failureDetails": details})
    end = {"workflowStatus": pb.ORCHESTRATION_STATUS_FAILED, "failureDetails": details}
    raw = [
        event.SerializeToString() for event in (*events, pb.HistoryEvent(executionCompleted=end))
    ]
    chunks = ((Section.HISTORY, at, chunk_of(raw[at : at + 2])) for at in range(0, len(raw), 2))
    return [*chunks, (Section.DETAILS, Detail.END, raw[-1])]


async def fill(kind, target, sidecar, count):
    app = {"data_dir": sidecar.directory, "namespace": "default", "app_id": sidecar.app_id}
    store, now = await open_store(kind, {"connectionstring": target}, **app), time.time_ns() // 1000
    try:
        for first in range(0, count, 2000):
            numbers = range(first, min(first + 2000, count))
            await asyncio.gather(*(store.commit(instance(n, count, now)) for n in numbers))
    finally:
        await store.close()


def get(sidecar, route, **parameters):
    reply = call(sidecar.http_port, "GET", f"/perdure/v1/{route}?{urlencode(parameters)}")
    if reply.status != 200:
        raise RuntimeError(f"{route} answered {reply.status}: {reply.body}")
    return reply.body


def timed(function, *arguments, **keywords):
    began = time.perf_counter()
    function(*arguments, **keywords)
    return time.perf_counter() - began


def ago(**length):
    return (datetime.now(UTC) - timedelta(**length)).isoformat()


def lists(cause):
    return {
        "no filter": {},
        "last ended first": {"sort": "ended"},
        "failed in the last hour": {"status": "FAILED", "endedAfter": ago(hours=1)},
        "ended in the week, by creation": {"endedAfter": ago(days=8), "sort": "created"},
        "ended over a day ago, one name": {"endedBefore": ago(days=1), "name": "workflow-3"},
        "ended, a name that none has": {"sort": "ended", "name": "absent"},
        "ended, a rare prefix": {"sort": "ended", "idPrefix": "order-12345"},
        "ended, 10,000 children": {"sort": "ended", "parent": "wide"},
        "created in the last day": {"createdAfter": ago(days=1)},
        "a prefix that all have": {"idPrefix": "order-", "status": "COMPLETED"},
        "a stall reason": {"stallReason": "REPLAY_DIVERGED"},
        "a cause": {"cause": cause},
    }


def answers(sidecar, pids):
    """The first overview finds no cause remembered. A list is a page of 50 rows and its total."""

    def page(**filters):
        get(sidecar, "instances", payloadLimit=200, **filters)
        get(sidecar, "total", **filters)

    def measured(times, function, **parameters):
        before = cpu_seconds(*pids)
        slowest = max(timed(function, **parameters) for _ in range(times))
        used = (cpu_seconds(*pids) - before) / times
        return {"slowest ms": 1000 * slowest, "server CPU ms": 1000 * used}

    stats = partial(get, sidecar, "stats")
    figures = {"first overview of a week": measured(1, stats, period="168h")}
    while (found := stats(period="168h"))["unreadFailures"]:
        pass
    for name, period in (("a week", "168h"), ("an hour", "1h")):
        figures[f"overview of {name}"] = measured(3, stats, period=period)
    for name, filters in lists(found["failures"][0]["filters"]["cause"]).items():
        figures[name] = measured(3, page, **filters)
    return figures


class OpenPage:
    """Makes a page's calls as the browser does. Its clock runs only while it is shown."""

    def __init__(self, sidecar, polled, seldom):
        self._sidecar, self._polled = sidecar, [("overview", {}), ("limits", {}), *polled]
        self._resting = [[read, 0.0] for read in seldom]

    def show_until(self, closed):
        while not closed.is_set():
            began = time.perf_counter()
            for route, parameters in self._polled:
                get(self._sidecar, route, **parameters)
            for entry in self._resting:
                (route, parameters), rest = entry
                if rest <= 0:
                    entry[1] = REST * timed(get, self._sidecar, route, **parameters)
            closed.wait(POLL_SECONDS)
            for entry in self._resting:
                entry[1] -= time.perf_counter() - began

    def beside(self, function, *arguments):
        with ThreadPoolExecutor(1) as thread:
            shown = thread.submit(self.show_until, closed := Event())
            try:
                return function(*arguments)
            finally:
                closed.set()
                shown.result()


def pages(sidecar):
    """Each with the filter or the period that takes in the whole store."""
    week = {"endedAfter": ago(days=8)}
    rows = ("instances", week | {"payloadLimit": 200})
    return {
        "overview": OpenPage(sidecar, [], [("stats", {"period": "168h"})]),
        "list": OpenPage(sidecar, [rows], [("counts", {}), ("total", week)]),
    }


def on_store(bench, label, kind, target, server=None):
    sidecar = bench.sidecar(components=[state_store(kind, connectionString=target)])
    asyncio.run(fill(kind, target, sidecar, bench.scaled(INSTANCES, 1000)))
    if server:
        server.sql("VACUUM ANALYZE")  # Autovacuum would have done this as the table grew.
    servers = [bench.start(sidecar, label), *filter(None, [server])]
    seconds, pids = BATCH_SECONDS * bench.scale, [each.pid for each in servers]
    figures = {f"{label}, {name}": each for name, each in answers(sidecar, pids).items()}
    slowest = max(each["slowest ms"] for each in figures.values())
    checks = [Check(f"{label}, slowest answer in ms", [slowest], "under", 1000)]

    for name, page in pages(sidecar).items():
        before = cpu_seconds(*pids)
        page.beside(time.sleep, 2 * seconds)
        share = 100 * (cpu_seconds(*pids) - before) / (2 * seconds)
        figures[f"{label}, {name} open on idle servers"] = {"% of a core": share}

    app = Contender(bench, [*PYTHON_SDK, sidecar.grpc_address], servers)
    app.measure("chain", bench.users, 1)
    shown, batch = pages(sidecar), ("chain", bench.users, seconds)
    rates = {name: [] for name in ("nothing", *shown)}
    for name in turns(rates, bench.rounds):
        result = shown[name].beside(app.measure, *batch) if name in shown else app.measure(*batch)
        rates[name].append(result["workflows a second"])
    app.stop_app()
    sidecar.kill()
    for name, samples in rates.items():
        figures[f"{label}, {name} open"] = {"workflows a second": median(samples)}
    for name in shown:
        kept = ratios(rates[name], rates["nothing"])
        checks.append(Check(f"{label}, throughput with the {name} / without", kept, "over", 0.95))
    return Result(figures, checks)


def dashboard(bench):
    """The dashboard's overview and lists, with 100,000 stored instances"""
    first = on_store(bench, "SQLite", "state.sqlite", str(bench.directory() / "state.db"))
    server = bench.enter_context(Postgres(bench.directory(), shared_buffers="128MB"))
    second = on_store(bench, "PostgreSQL", "state.postgresql", server.connection_string, server)
    return Result(first.figures | second.figures, first.checks + second.checks)
