"""The event loop's side of the SQLite store.

One thread writes, one loads single instances, one looks for work that is owed and one lists and
counts. So a load never waits for a sync, and no workflow waits for somebody's listing.
"""

import asyncio
import sqlite3
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, Self, TypeVar

from perdure.instants import Instant
from perdure_sidecar.core.records import Section, Snapshot, Status, Summary, Write
from perdure_sidecar.stores import listing
from perdure_sidecar.stores.group_commit import CLOSE_GRACE, CLOSED, GroupCommit, Outcomes
from perdure_sidecar.stores.protocol import (
    Claim,
    ClaimKey,
    Counts,
    Grouping,
    Position,
    Query,
    StoreUnavailable,
    StoreUnusable,
    Tally,
)
from perdure_sidecar.stores.sqlite import files, schema
from perdure_sidecar.stores.sqlite.errors import explain
from perdure_sidecar.stores.sqlite.lister import Lister
from perdure_sidecar.stores.sqlite.reader import Reader
from perdure_sidecar.stores.sqlite.thread import JobThread
from perdure_sidecar.stores.sqlite.writer import Encoded, Writer, encode

T = TypeVar("T")


class SqliteStore:
    """The `Store` for the embedded default and for `state.sqlite`.

    `open_store` opens it, and a lock keeps out any second sidecar of the same app. Every commit is
    synced to disk. All SQLite calls run on other threads, and callers stop waiting for them at the
    Component's timeout.
    """

    @classmethod
    async def open(cls, location: files.Location, namespace: str, app_id: str) -> Self:
        held = ExitStack()

        def connect() -> tuple[Writer, int, str]:
            try:
                connection = files.open_for_writing(location, namespace, app_id, held)
                app, identity = schema.register(connection, location.path, namespace, app_id)
                return Writer(connection, location.path, app), app, identity
            except BaseException:
                held.close()
                raise

        def migrate() -> None:
            # The writer's connection would sort the whole index in memory.
            with closing(files.connect(location)) as connection:
                schema.add_ends_index(connection, location.path)

        thread = JobThread("sqlite-writer")
        try:
            opened = await _bounded(location, thread.run(connect))
            await thread.run(migrate)  # A large store may need longer than the timeout.
        except BaseException:
            thread.finish(held.close)
            raise
        return cls(location, thread, held, *opened)

    def __init__(
        self,
        location: files.Location,
        writing: JobThread,
        held: ExitStack,
        writer: Writer,
        app: int,
        identity: str,
    ) -> None:
        self.identity = identity
        self._location = location
        self._held = held
        self._writing, self._writer = writing, writer
        self._loading, self._loader = JobThread("sqlite-loader"), Reader(location, app)
        self._scanning, self._scanner = JobThread("sqlite-scanner"), Reader(location, app)
        self._listing, self._lister = JobThread("sqlite-lister"), Lister(location, app)
        self._indexes = _Indexes(self._lister, partial(self._call, self._listing))
        self._commits = GroupCommit(encode, self._apply, timeout=location.timeout)
        self._closed = False

    async def commit(self, write: Write) -> None:
        await self._commits.commit(write)

    async def load(self, instance_id: str, sections: Collection[Section]) -> Snapshot | None:
        return await self._call(self._loading, lambda: self._loader.load(instance_id, sections))

    async def find(self, query: Query, after: str | None, limit: int) -> Sequence[Summary]:
        return await self._call(self._listing, lambda: self._lister.find(query, after, limit))

    async def newest(self, query: Query, after: Position | None, limit: int) -> Sequence[Summary]:
        return await listing.newest(self._indexes, query, after, limit)

    async def tally(self, query: Query, by: Grouping) -> Tally:
        return await self._call(self._listing, lambda: self._lister.tally(query, by))

    async def counts(self, only: Status | None = None) -> Counts:
        return await self._call(self._listing, lambda: self._lister.counts(only))

    async def due(
        self, shards: frozenset[int], until: Instant, after: Summary | None, limit: int
    ) -> Sequence[Summary]:
        return await self._call(
            self._scanning, lambda: self._scanner.due(shards, until, after, limit)
        )

    async def needing_worker(
        self, shards: frozenset[int], after: Summary | None, limit: int
    ) -> Sequence[Summary]:
        return await self._call(
            self._scanning, lambda: self._scanner.needing_worker(shards, after, limit)
        )

    async def scan(self, after: str | None, limit: int) -> tuple[Sequence[str], str | None]:
        return await self._call(self._listing, lambda: self._lister.scan(after, limit))

    async def claims(self, instance_id: str) -> Sequence[Claim]:
        return await self._call(self._loading, lambda: self._loader.claims(instance_id))

    async def write_claims(self, put: Sequence[Claim], remove: Sequence[ClaimKey]) -> None:
        await self._call(self._writing, lambda: self._writer.write_claims(put, remove))

    async def close(self) -> None:
        await self._commits.close()
        if self._closed:
            return
        self._closed = True
        readers = [
            self._loading.finish(self._loader.close),
            self._scanning.finish(self._scanner.close),
            self._listing.finish(self._lister.close),
        ]
        try:
            await asyncio.wait(readers, timeout=CLOSE_GRACE / 2)
        finally:
            # The writer goes last, because the last connection folds the log into the file.
            writer = self._writing.finish(self._held.close)
        await asyncio.wait([writer], timeout=CLOSE_GRACE)

    async def _apply(self, batch: Sequence[Encoded]) -> Outcomes:
        return await self._call(self._writing, lambda: self._writer.apply(batch))

    async def _call(self, thread: JobThread, job: Callable[[], T]) -> T:
        if self._closed:
            raise StoreUnavailable(CLOSED)
        try:
            return await _bounded(self._location, thread.run(job))
        except StoreUnusable as error:
            raise StoreUnavailable(*error.args) from None


class _Indexes:
    """The steps of `listing.newest`, each a job for the lister's thread."""

    def __init__(self, lister: Lister, call: Callable[[Callable[[], Any]], Awaitable[Any]]) -> None:
        self._lister = lister
        self._call = call

    def __getattr__(self, step: str) -> Callable[..., Awaitable[Any]]:
        return lambda *arguments: self._call(partial(getattr(self._lister, step), *arguments))


async def _bounded(location: files.Location, result: asyncio.Future[T]) -> T:
    try:
        async with asyncio.timeout(location.timeout):
            return await result
    except TimeoutError:
        raise StoreUnavailable(
            f"The state database {location.path} did not answer within {location.timeout:g} s. "
            "Check its disk, and that no other program keeps it locked."
        ) from None
    except (sqlite3.Error, OSError) as error:
        raise explain(error, location.path) from None
