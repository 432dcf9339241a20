"""Reads the table that Dapr's `state.sqlite` writes."""

import asyncio
import sqlite3
from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial
from typing import Self, TypeVar

from perdure_sidecar.importing.sources.protocol import (
    KEYS_PER_SCAN,
    NoDaprState,
    Row,
    from_base64,
    key_bytes,
    key_text,
)
from perdure_sidecar.stores.metadata import Metadata
from perdure_sidecar.stores.protocol import StoreUnavailable, StoreUnusable
from perdure_sidecar.stores.sqlite import files
from perdure_sidecar.stores.sqlite.errors import primary_code
from perdure_sidecar.stores.sqlite.thread import JobThread

T = TypeVar("T")

_VALUE = "CAST(value AS BLOB), is_binary"
_TEXT = "CAST(? AS TEXT)"
"""Keys are passed as bytes, since one that is not UTF-8 must not end a scan."""


class SqliteSource:
    """The `Source` for `state.sqlite`. It opens the file read-only, on a thread of its own."""

    @classmethod
    async def open(cls, metadata: Metadata) -> Self:
        if (location := files.from_metadata(metadata, to_write=False)) is None:
            raise metadata.refusal("its database is in memory, so there is nothing to import.")
        source = cls(location, metadata.text("tableName") or "state")
        try:
            await source._run(source._find_table)
        except BaseException:
            await source.close()
            raise
        return source

    def __init__(self, location: files.Location, table: str) -> None:
        self.where = f"the table {table} of {location.path}"
        self._location = location
        self._name = table
        self._table = '"' + table.replace('"', '""') + '"'
        self._thread = JobThread("sqlite-source")
        self._connection: sqlite3.Connection | None = None

    async def scan(self, prefix: str, suffix: str) -> AsyncIterator[Sequence[Row]]:
        first = key_bytes(prefix)
        end = first[:-1] + bytes([first[-1] + 1])
        after: bytes | None = first
        while after is not None:
            step = partial(self._page, after, end, key_bytes(suffix))
            page, after = await self._run(step)
            yield page

    async def get(self, keys: Sequence[str]) -> Sequence[bytes | None]:
        select = f"SELECT key, {_VALUE} FROM {self._table} WHERE key IN "
        select += f"({','.join([_TEXT] * len(keys))})"
        wanted = list(map(key_bytes, keys))
        found = await self._run(lambda: self._query(select, *wanted))
        values = {key: _decoded(*value) for key, *value in found}
        return list(map(values.get, wanted))

    async def close(self) -> None:
        closed = self._thread.finish(self._disconnect)
        await asyncio.wait([closed], timeout=self._location.timeout)

    def _find_table(self) -> None:
        if not self._location.path.is_file():
            raise NoDaprState(
                f"There is no database at {self._location.path}. Check the Component's "
                "connectionString. A relative path counts from the current directory."
            )
        if not self._query("SELECT 1 FROM pragma_table_info(?)", self._name):
            raise NoDaprState(
                f"The database {self._location.path} has no table {self._name}. Check the "
                "Component's connectionString and tableName."
            )
        # The target may be this file, and opening it may change the journal mode.
        self._disconnect()

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    def _page(self, after: bytes, end: bytes, suffix: bytes) -> tuple[list[Row], bytes | None]:
        span = f"FROM {self._table} WHERE key > {_TEXT} AND key <= {_TEXT}"
        [(last,)] = self._query(
            f"SELECT max(key) FROM (SELECT key {span} ORDER BY key LIMIT {KEYS_PER_SCAN})",
            *(after, end),
        )
        found = self._query(
            f"SELECT key, CAST(etag AS BLOB), {_VALUE} {span} AND substr(CAST(key AS BLOB), ?) = ?",
            *(after, last, -len(suffix), suffix),
        )
        return [Row(key_text(key), _decoded(*value), etag) for key, etag, *value in found], last

    def _query(self, statement: str, *values: object) -> list[tuple[bytes, ...]]:
        if self._connection is None:
            self._connection = files.connect(self._location, "ro")
            self._connection.text_factory = bytes
        return self._connection.execute(statement, values).fetchall()

    async def _run(self, job: Callable[[], T]) -> T:
        try:
            async with asyncio.timeout(self._location.timeout):
                return await self._thread.run(job)
        except (sqlite3.Error, OSError) as error:
            if isinstance(error, TimeoutError) or primary_code(error) == sqlite3.SQLITE_BUSY:
                raise StoreUnavailable(
                    f"The database {self._location.path} did not answer in time. Check its disk, "
                    "and that daprd has stopped."
                ) from None
            raise StoreUnusable(
                f"Dapr's rows cannot be read from {self.where} ({error}). Check that it is the "
                "table that daprd wrote, and that this user can read the file and write to its "
                "directory."
            ) from None


def _decoded(value: bytes, is_binary: object) -> bytes:
    return from_base64(value) if is_binary else value
