"""The PostgreSQL store. Every call but `newest` is one statement and one round trip."""

import logging
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, Self

from perdure.instants import Instant
from perdure.placement import shard_of
from perdure.tasks import Tasks
from perdure_sidecar.core.records import Section, Snapshot, Status, Summary, Write
from perdure_sidecar.stores import listing, rows
from perdure_sidecar.stores.group_commit import GroupCommit, Outcomes
from perdure_sidecar.stores.pool import Pool
from perdure_sidecar.stores.postgres import schema
from perdure_sidecar.stores.postgres.driver import PostgresDriver, Rejected
from perdure_sidecar.stores.postgres.lister import Lister
from perdure_sidecar.stores.postgres.migrations import AS_THE_OWNER, SKIP_USED_NUMBERS, Migrator
from perdure_sidecar.stores.postgres.settings import Settings
from perdure_sidecar.stores.protocol import (
    Claim,
    ClaimKey,
    Conflict,
    Counts,
    Grouping,
    Position,
    Query,
    StoreUnavailable,
    Tally,
)

log = logging.getLogger(__name__)

CONCURRENT_BATCHES = 2
_SEQUENCE_BEHIND = (
    "No workflow can be started, because it would overwrite an old one: the sequence that numbers "
    "them is behind, as it is after a move by logical replication, and this user may not apply the "
    f"migration that makes that safe. {AS_THE_OWNER}"
)
_NO_SUMMARY = (None,) * (len(Summary._fields) - 1)


class _Encoded(NamedTuple):
    write: Write
    columns: tuple[object, ...]


class PostgresStore:
    """The `Store` for `state.postgresql`, which any number of replicas may share.

    `open_store` opens it, and it creates or migrates its tables. A batch of writes is one
    procedure call that commits on the server, so a client that freezes holds no lock.
    """

    @classmethod
    async def open(cls, settings: Settings, namespace: str, app_id: str) -> Self:
        driver = PostgresDriver(settings)
        pool = Pool(driver, settings.pool_size, settings.timeout, settings.max_idle)
        migrator = Migrator(settings, driver)

        async def prepare(connection: Any) -> tuple[int, str]:
            await _warn_unless_durable(connection, driver.where)
            app = await schema.register(connection, settings, driver.where, namespace, app_id)
            await migrator.begin(connection)
            return app

        app, identity = await pool.run(prepare)
        pool.opening = False
        store = cls(settings, pool, migrator, app, identity)
        if migrator.pending:
            store._tasks.spawn(migrator.finish(), "migrations")
        return store

    def __init__(
        self, settings: Settings, pool: Pool[Any], migrator: Migrator, app: int, identity: str
    ) -> None:
        self._migrator = migrator
        self._tasks = Tasks()
        self.identity = identity
        self._pool = pool
        self._app = app
        self._names = schema.names(settings)
        self._lister = Lister(pool, self._names["instances"], app, migrator.has_ends)
        # The server stops waiting for a lock when we do, so that abandoned calls do not pile up.
        self._lock_timeout_ms = max(1, round(min(settings.timeout, 3600) * 1000))
        self._commit = f"CALL {self._names['commit']}({_parameters(25)}, NULL)"
        self._commits = GroupCommit(
            _encode, self._apply, timeout=settings.timeout, concurrency=CONCURRENT_BATCHES
        )

    async def commit(self, write: Write) -> None:
        await self._commits.commit(write)

    async def load(self, instance_id: str, sections: Collection[Section]) -> Snapshot | None:
        found = await self._fetch(
            f"SELECT {schema.SUMMARY}, ARRAY(SELECT ROW(section, number, data) "
            f"FROM {self._names['entries']} WHERE instance = i.instance AND section = ANY ($3)) "
            f"FROM {self._names['instances']} i WHERE app = $1 AND instance_id = $2",
            instance_id.encode(),
            list(sections),
        )
        if not found:
            return None
        *summary, entries = found[0]
        return rows.snapshot(schema.decoded(summary), sections, entries)

    async def find(self, query: Query, after: str | None, limit: int) -> Sequence[Summary]:
        return await self._lister.find(query, after, limit)

    async def newest(self, query: Query, after: Position | None, limit: int) -> Sequence[Summary]:
        return await listing.newest(self._lister, query, after, limit)

    async def tally(self, query: Query, by: Grouping) -> Tally:
        return await self._lister.tally(query, by)

    async def counts(self, only: Status | None = None) -> Counts:
        return await self._lister.counts(only)

    async def due(
        self, shards: frozenset[int], until: Instant, after: Summary | None, limit: int
    ) -> Sequence[Summary]:
        return await self._page(
            "(due_at, instance_id) > ($3, $4) AND due_at <= $5 AND shard = ANY ($6) "
            "ORDER BY due_at, instance_id",
            limit,
            *((after.due_at, after.instance_id.encode()) if after else (rows.EARLIEST, b"")),
            until,
            sorted(shards),
        )

    async def needing_worker(
        self, shards: frozenset[int], after: Summary | None, limit: int
    ) -> Sequence[Summary]:
        return await self._page(
            "needs_worker AND (created_at, instance_id) > ($3, $4) AND shard = ANY ($5) "
            "ORDER BY created_at, instance_id",
            limit,
            *((after.created_at, after.instance_id.encode()) if after else (rows.EARLIEST, b"")),
            sorted(shards),
        )

    async def scan(self, after: str | None, limit: int) -> tuple[Sequence[str], str | None]:
        found = await self._fetch(
            f"SELECT instance_id FROM {self._names['instances']} "
            "WHERE app = $1 AND instance_id > $2 ORDER BY instance_id LIMIT $3",
            *((after or "").encode(), limit),
        )
        return rows.scanned([rows.text(row[0]) for row in found], limit)

    async def claims(self, instance_id: str) -> Sequence[Claim]:
        found = await self._fetch(
            "SELECT execution_id, task_id, host, heartbeat, completed "
            f"FROM {self._names['claims']} WHERE app = $1 AND instance_id = $2",
            instance_id.encode(),
        )
        decoded = (
            (rows.text(run), task, rows.text(host), *rest) for run, task, host, *rest in found
        )
        return rows.claims(instance_id, decoded)

    async def write_claims(self, put: Sequence[Claim], remove: Sequence[ClaimKey]) -> None:
        changes = [
            (
                key.instance_id.encode(),
                key.execution_id.encode(),
                key.task_id,
                key.host.encode(),
                *s,
            )
            for key, *s in (*put, *((key, None, None) for key in remove))
        ]
        call = f"CALL {self._names['write_claims']}({_parameters(8)})"
        await self._fetch(call, self._lock_timeout_ms, *_columns(changes, 6))

    async def close(self) -> None:
        try:
            await self._commits.close()
        finally:
            await self._pool.close()
            await self._tasks.close()

    async def _apply(self, batch: Sequence[_Encoded]) -> Outcomes:
        if SKIP_USED_NUMBERS not in self._migrator.pending:
            return await self._write(batch)
        changes = [encoded for encoded in batch if encoded.write.expected]
        if len(changes) == len(batch) or not await self._pool.run(self._migrator.would_overwrite):
            return await self._write(batch)
        outcomes = iter(await self._write(changes) if changes else ())
        return [
            next(outcomes) if write.expected else StoreUnavailable(_SEQUENCE_BEHIND)
            for write, _ in batch
        ]

    async def _write(self, batch: Sequence[_Encoded]) -> Outcomes:
        removals: list[tuple[int, int, int]] = []
        puts: dict[tuple[int, int, int], bytes] = {}
        for place, (write, _) in enumerate(batch, 1):
            for section, number in write.remove:
                removals.append((place, section, number))
            for section, number, data in write.put:
                puts[place, section, number] = data
        try:
            [(applied,)] = await self._fetch(
                self._commit,
                self._lock_timeout_ms,
                *zip(*(encoded.columns for encoded in batch), strict=True),
                *_columns(removals, 3),
                *_columns(puts, 3),
                list(puts.values()),
            )
        except Rejected as error:
            if len(batch) == 1:
                return [StoreUnavailable(*error.args)]
            return [(await self._write([encoded]))[0] for encoded in batch]
        return [
            None if done else Conflict(write.instance_id)
            for done, (write, _) in zip(applied, batch, strict=True)
        ]

    async def _page(self, condition: str, limit: int, *values: object) -> list[Summary]:
        table = self._names["instances"]
        select = f"SELECT {schema.SUMMARY} FROM {table} WHERE app = $1 AND {condition} LIMIT $2"
        return [
            rows.summary(schema.decoded(row)) for row in await self._fetch(select, limit, *values)
        ]

    async def _fetch(self, statement: str, *values: object) -> Any:
        return await self._pool.run(lambda link: link.fetch(statement, self._app, *values))


async def _warn_unless_durable(connection: Any, where: str) -> None:
    for setting in ("fsync", "synchronous_commit"):
        if await connection.fetchval("SELECT current_setting($1)", setting) == "off":
            log.warning(
                "%s has %s off, so a crash can lose workflow steps that were acknowledged. "
                "Set it to on",
                *(where, setting),
            )


def _encode(write: Write) -> _Encoded:
    expected, row = write.expected, write.summary
    head = (
        write.instance_id.encode(),
        *((expected.execution_id.encode(), expected.version) if expected else (None, None)),
        rows.section_mask(write.clear),
        shard_of(write.instance_id),
    )
    if row is None:
        return _Encoded(write, (*head, *_NO_SUMMARY))
    parent = None if row.parent_id is None else row.parent_id.encode()
    named = (row.execution_id.encode(), row.version, row.name.encode(), row.status, parent)
    return _Encoded(write, (*head, *named, *row[6:]))


def _columns(table: Collection[tuple[object, ...]], width: int) -> list[tuple[object, ...]]:
    return list(zip(*table, strict=True)) or [()] * width


def _parameters(count: int) -> str:
    return ", ".join(f"${number}" for number in range(1, count + 1))
