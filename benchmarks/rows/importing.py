"""How fast `perdure import dapr` copies instances within each kind of store, and in what memory."""

import asyncio
import base64
import json
import subprocess
import time
from contextlib import ExitStack, suppress
from itertools import chain, islice

import asyncpg
import yaml

from benchmarks.results import Check, Result
from benchmarks.usage import children_cpu_seconds, peak_mib
from perdure.wire import taskhub_pb2 as pb
from tests.importing import dapr_stores
from tests.support import servers
from tests.support.sidecar import PERDURE, clean_environment

ROWS_AT_ONCE = 20_000


def importing(bench):
    """Importing what daprd stored, into the same store"""
    copies = bench.scaled(100_000 / len(dapr_stores.INSTANCES))
    count, figures = copies * len(dapr_stores.INSTANCES), {}
    for kind in dapr_stores.KINDS:
        with ExitStack() as stack:
            store = _open(kind, bench.directory(), stack)
            rows = chain.from_iterable(map(_copy, range(1, copies)))
            while some := dict(islice(rows, ROWS_AT_ONCE)):
                asyncio.run(_bulk_insert(store, some)) if "postgres" in kind else store.put(some)
            figures[kind] = _import(store, bench.directory(), count)
    peak = max(line["peak MiB"] for line in figures.values())
    return Result(figures, [Check(f"Peak MiB for {count:,} instances", [peak], "under", 200)])


def _open(kind, directory, stack):
    if kind == "sqlite":
        return dapr_stores.Sqlite(directory / "dapr.db")
    if kind == "redis":
        return dapr_stores.Redis(stack.enter_context(servers.Redis(directory)))
    return dapr_stores.Postgres(stack.enter_context(servers.Postgres(directory)), kind[-2:])


def _copy(number):
    """The rows of the dump, with a number before each id."""
    for name, fields in _DUMP.items():
        *_, instance_id, leaf = name.split("||")
        value = base64.b64decode(fields["data"])
        if instance_id.startswith("parent") and leaf.startswith("history"):
            event = pb.HistoryEvent.FromString(value)
            parent = event.executionStarted.parentInstance.workflowInstance
            for relative in (parent, event.childWorkflowInstanceCreated):
                if relative.instanceId:
                    relative.instanceId = f"{number}-{relative.instanceId}"
            value = event.SerializeToString()
        yield dapr_stores.key(f"{number}-{instance_id}", leaf), value


_DUMP = json.loads(dapr_stores.dump("daprd-redis.json"))["hashes"]


async def _bulk_insert(store, rows):
    columns, records = ["key", "value"], rows.items()
    if store.version == "v1":
        columns.append("isbinary")
        records = [(key, f'"{base64.b64encode(value).decode()}"', True) for key, value in records]
    connection = await asyncpg.connect(store.settings["connectionString"])
    await connection.copy_records_to_table("state", records=records, columns=columns)
    await connection.close()


def _import(store, directory, count):
    (directory / "store.yaml").write_text(yaml.safe_dump(store.manifest()))
    command = [*PERDURE, "import", "dapr", "--app-id", "shop", "--resources-path", directory]
    began, cpu_before, peak = time.perf_counter(), children_cpu_seconds(), 0
    with subprocess.Popen(command, env=clean_environment(), stdout=subprocess.PIPE) as process:
        while process.poll() is None:
            with suppress(IndexError):  # A process that has ended has no memory to report.
                peak = peak_mib(process.pid)
            time.sleep(0.05)
        took, summary = time.perf_counter() - began, process.stdout.read().decode()
    if process.returncode or f"Imported {count:,} workflows." not in summary:
        raise RuntimeError(f"The import exited with status {process.returncode}: {summary!r}")
    cpu = children_cpu_seconds() - cpu_before
    return {"instances/s": count / took, "seconds": took, "CPU seconds": cpu, "peak MiB": peak}
