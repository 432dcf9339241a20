"""Reads the table that either version of Dapr's `state.postgresql` writes."""

from collections.abc import AsyncIterator, Sequence
from typing import Any, Self

import asyncpg

from perdure_sidecar.importing.sources.protocol import KEYS_PER_SCAN, NoDaprState, Row, from_base64
from perdure_sidecar.stores.metadata import Metadata
from perdure_sidecar.stores.pool import Pool
from perdure_sidecar.stores.postgres import settings
from perdure_sidecar.stores.postgres.driver import PostgresDriver
from perdure_sidecar.stores.protocol import StoreUnavailable, StoreUnusable

_VALUES = {"bytea": "value, false", "jsonb": "convert_to(value::text, 'UTF8'), isbinary"}
"""By the column's type, which tells the versions apart: the value, and whether it is base64."""


class _Driver(PostgresDriver):
    suitable = "NOT pg_is_in_recovery()"

    def explain(self, error: Exception) -> StoreUnavailable | StoreUnusable | None:
        if isinstance(error, asyncpg.SyntaxOrAccessError):
            return StoreUnusable(
                f"Dapr's rows cannot be read from {self.where} ({error.message}). Check that the "
                "Component names the table that daprd wrote, and that its user may read it."
            )
        return super().explain(error)


class PostgresSource:
    """The `Source` for `state.postgresql`. Each statement runs in a read-only transaction."""

    @classmethod
    async def open(cls, metadata: Metadata, version: str) -> Self:
        source = cls(settings.read(metadata, version), settings.dapr_table(metadata, version))
        try:
            await source._find_table()
        except BaseException:
            await source.close()
            raise
        return source

    def __init__(self, connection: settings.Settings, table: str) -> None:
        driver = _Driver(connection)
        self.where = f"the table {table} of {driver.where}"
        self._pool: Pool[Any] = Pool(driver, connection.pool_size, connection.timeout)
        self._table = table
        self._value = ""

    async def scan(self, prefix: str, suffix: str) -> AsyncIterator[Sequence[Row]]:
        # In most collations the keys with one prefix are not adjacent, so all keys are visited.
        after, table = "", self._table
        while True:
            [(last,)] = await self._fetch(
                f"SELECT max(key) FROM (SELECT key FROM {table} WHERE key > $1 "
                f"ORDER BY key LIMIT {KEYS_PER_SCAN}) AS page",
                after,
            )
            if last is None:
                return
            found = await self._fetch(
                f"SELECT key, xmin::text, {self._value} FROM {table} WHERE key > $1 AND key <= $2 "
                "AND left(key, length($3)) = $3 AND right(key, length($4)) = $4",
                *(after, last, prefix, suffix),
            )
            yield [Row(key, _decoded(*value), xmin.encode()) for key, xmin, *value in found]
            after = last

    async def get(self, keys: Sequence[str]) -> Sequence[bytes | None]:
        select = f"SELECT key, {self._value} FROM {self._table} WHERE key = ANY ($1::text[])"
        # An id that a parent names may hold a NUL, which no key can.
        found = await self._fetch(select, [key for key in keys if "\0" not in key])
        values = {key: _decoded(*value) for key, *value in found}
        return list(map(values.get, keys))

    async def close(self) -> None:
        await self._pool.close()

    async def _find_table(self) -> None:
        found = await self._fetch(
            "SELECT atttypid::regtype::text FROM pg_attribute "
            "WHERE attrelid = to_regclass($1) AND attname = 'value'",
            self._table,
        )
        if not found or found[0][0] not in _VALUES:
            raise NoDaprState(
                f"Dapr has not written {self.where}. Check the Component's database and version, "
                "and its tableName or tablePrefix."
            )
        self._value = _VALUES[found[0][0]]

    async def _fetch(self, statement: str, *values: object) -> Any:
        async def fetch(connection: Any) -> Any:
            # On an error the pool drops the connection, without waiting for a rollback.
            await connection.execute("BEGIN READ ONLY")
            found = await connection.fetch(statement, *values)
            await connection.execute("COMMIT")
            return found

        return await self._pool.run(fetch)


def _decoded(value: bytes, is_base64: bool) -> bytes:
    return from_base64(value.strip(b'"')) if is_base64 else value
