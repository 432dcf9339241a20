"""Times filtered pages and counts over many stored instances: `python -m benchmarks.listing`.

The instances span 90 days and have 20 names. Nearly all are COMPLETED, and one is STALLED. The
newer half's ids begin with `order-`, and the older half's with `batch-`. Prefixes go with names.
"""

import argparse
import asyncio
import sqlite3
import statistics
import tempfile
import time
from contextlib import closing
from functools import partial
from pathlib import Path

from perdure_sidecar.core.records import TERMINAL, Status
from perdure_sidecar.stores.opening import open_store
from perdure_sidecar.stores.protocol import Query
from tests.support.servers import Postgres

PAGE = 50
START = 1_790_000_000_000_000
SPAN = 90 * 86_400_000_000
COLUMNS = (
    "app, shard, instance_id, execution_id, version, name, status, parent_id, stall_reason, "
    "created_at, updated_at, needs_worker, header"
)


def fill(count, source, stored):
    """One statement. `source` gives the numbers `n`, and `stored` makes text the column's type."""
    half = f"CASE WHEN n < {count // 2} THEN 'batch-' ELSE 'order-' END"
    scattered = "((n * 2654435761) % 4294967296)"
    instance_id = (
        f"CASE WHEN n % {count // 10} = 7 THEN 'rare-' "
        f"WHEN n % {count // 5000} = 9 THEN 'some-' "
        f"WHEN n < {count // 50} THEN 'early-' ELSE {half} END "
        f"|| {scattered} || '-4d6f-9c1e-5b7a20c3e8f1'"
    )
    name = f"CASE WHEN n = 11 THEN 'retired' ELSE {half} || (n % 10) END"
    status = (
        f"CASE WHEN n = 12 THEN {Status.STALLED:d} WHEN n % 101 = 0 THEN {Status.FAILED:d} "
        f"WHEN n % 1009 = 0 THEN {Status.TERMINATED:d} "
        f"WHEN n > {count - 1000} THEN {Status.RUNNING:d} ELSE {Status.COMPLETED:d} END"
    )
    parent = "CASE WHEN n < 10000 THEN 'wide' WHEN n % 5 = 0 THEN 'parent-' || (n / 50) END"
    created = f"{START} + n * {SPAN // count}"
    return (
        f"INSERT INTO perdure_instances ({COLUMNS}) SELECT 1, n % 256, {stored % instance_id}, "
        f"{stored % repr('e' * 36)}, 7, {stored % name}, {status}, {stored % parent}, "
        f"CASE WHEN n = 12 THEN 1 END, {created}, {created}, false, '{'h' * 120}' FROM {source}"
    )


def queries():
    def of(*statuses, **filters):
        return Query(frozenset(statuses), **filters)

    day = {"created_from": START + SPAN // 3, "created_to": START + SPAN // 3 + SPAN // 90}
    return {
        "no filter": Query(),
        "status: nearly all": of(Status.COMPLETED),
        "status: one instance": of(Status.STALLED),
        "status: none": of(Status.CANCELED),
        "statuses: finished": of(*TERMINAL),
        "statuses: rare ones": of(Status.STALLED, Status.TERMINATED, Status.SUSPENDED),
        "name: common": Query(name="batch-3"),
        "name: one instance": Query(name="retired"),
        "prefix: 10 ids": Query(id_prefix="rare-"),
        "prefix: 5,000 ids": Query(id_prefix="some-"),
        "prefix: the newer half": Query(id_prefix="order-"),
        "prefix: the older half": Query(id_prefix="batch-"),
        "prefix: the oldest 2%": Query(id_prefix="early-"),
        "parent: 10 children": Query(parent_id="parent-300"),
        "parent: 10,000 children": Query(parent_id="wide"),
        "stall reason": Query(stall_reason=1),
        "one day": Query(**day),
        "common name, rare status": of(Status.STALLED, name="batch-2"),
        "rare name, common status": of(Status.COMPLETED, name="retired"),
        "common name and status": of(Status.COMPLETED, name="order-3"),
        "status, one day": of(Status.FAILED, **day),
        "wide prefix, rare status": of(Status.FAILED, id_prefix="batch-"),
        "wide prefix, another's name": Query(name="batch-3", id_prefix="order-"),
        "wide parent, rare status": of(Status.STALLED, parent_id="wide"),
    }


async def measure(label, call, repeats):
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        found = await call()
        times.append((time.perf_counter() - began) * 1000)
    print(f"{label:42} {len(found):5} {statistics.median(times):10.1f} {max(times):9.1f}")


async def run(kind, target, directory, load, repeats):
    store = await open_store(
        kind, {"connectionstring": target}, data_dir=directory, namespace="default", app_id="app"
    )
    try:
        load()
        print(f"\n{kind:42}  rows  median ms  worst ms")
        for label, query in queries().items():
            await measure(label, partial(store.newest, query, None, PAGE), repeats)
        for label, depth in (
            ("no filter", 90),
            ("status: nearly all", 90),
            ("name: common", 90),
            ("prefix: the newer half", 45),
            ("prefix: the older half", 90),
        ):
            after = (START + SPAN * (100 - depth) // 100, "")
            deep = partial(store.newest, queries()[label], after, PAGE)
            await measure(f"{label}, {depth}% deep", deep, repeats)
        await measure("counts(STALLED)", partial(store.counts, Status.STALLED), repeats)
        await measure("counts()", store.counts, repeats)
    finally:
        await store.close()


def on_sqlite(directory, count, repeats):
    path = directory / "state.db"
    numbers = (
        "(WITH RECURSIVE numbers (n) AS "
        f"(SELECT 0 UNION ALL SELECT n + 1 FROM numbers LIMIT {count}) SELECT n FROM numbers)"
    )

    def load():
        with closing(sqlite3.connect(path)) as database:
            database.executescript(
                f"PRAGMA cache_size = -200000; {fill(count, numbers, '%s')}; "
                "PRAGMA wal_checkpoint(TRUNCATE)"
            )

    asyncio.run(run("state.sqlite", str(path), directory, load, repeats))


def on_postgres(directory, count, repeats):
    with Postgres(directory, shared_buffers="128MB") as server:

        def load():
            numbers = f"generate_series(0::bigint, {count - 1}) n"
            server.sql(fill(count, numbers, "convert_to(%s, 'UTF8')"))
            # Autovacuum would have done this as the table grew.
            server.sql("VACUUM ANALYZE perdure_instances")

        asyncio.run(run("state.postgresql", server.connection_string, directory, load, repeats))


def main():
    stores = {"sqlite": on_sqlite, "postgres": on_postgres}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--instances", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--store", choices=stores, help="default: both")
    options = parser.parse_args()
    if options.instances < 50_000 or options.repeats < 1:
        parser.error("use at least 50000 instances and 1 repeat")
    for name in [options.store] if options.store else stores:
        with tempfile.TemporaryDirectory(prefix="perdure-listing-") as directory:
            stores[name](Path(directory), options.instances, options.repeats)


if __name__ == "__main__":
    main()
