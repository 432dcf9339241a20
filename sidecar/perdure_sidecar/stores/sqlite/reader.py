"""The queries, on a connection of their own so that they never wait for a sync."""

import sqlite3
from collections.abc import Collection

from perdure.instants import Instant
from perdure.placement import ALL_SHARDS
from perdure_sidecar.core.records import Section, Snapshot, Summary
from perdure_sidecar.stores import rows
from perdure_sidecar.stores.protocol import Claim
from perdure_sidecar.stores.sqlite import files

SUMMARY = ", ".join(Summary._fields)


class Reader:
    """A read-only SQLite connection, and the queries that load instances and serve the sweep.

    `SqliteStore` uses each one from a single thread, which connects on its first query.
    """

    def __init__(self, location: files.Location, app: int) -> None:
        self._location = location
        self._app = app
        self._connection: sqlite3.Connection | None = None

    def load(self, instance_id: str, sections: Collection[Section]) -> Snapshot | None:
        select = (
            f"SELECT {SUMMARY}, instance FROM perdure_instances WHERE app = ? AND instance_id = ?"
        )
        cursor = self._execute(select, instance_id)
        found = cursor.fetchall()
        if not found or not sections:
            return Snapshot(rows.summary(found[0][:-1]), {}) if found else None
        # Most loads end above, in one statement. The rest read again, within one snapshot.
        cursor.execute("BEGIN")
        with cursor.connection:
            if not (found := self._execute(select, instance_id).fetchall()):
                return None
            *summary, instance = found[0]
            entries = cursor.execute(
                "SELECT section, number, data FROM perdure_entries "
                f"WHERE instance = ? AND section IN ({rows.listed(sections)})",
                (instance,),
            ).fetchall()
        return rows.snapshot(summary, sections, entries)

    def due(
        self, shards: frozenset[int], until: Instant, after: Summary | None, limit: int
    ) -> list[Summary]:
        return self._page(
            f"(due_at, instance_id) > (?, ?) AND due_at <= ? {_within(shards)} "
            "ORDER BY due_at, instance_id",
            *((after.due_at, after.instance_id) if after else (rows.EARLIEST, "")),
            until,
            limit,
        )

    def needing_worker(
        self, shards: frozenset[int], after: Summary | None, limit: int
    ) -> list[Summary]:
        return self._page(
            f"needs_worker AND (created_at, instance_id) > (?, ?) {_within(shards)} "
            "ORDER BY created_at, instance_id",
            *((after.created_at, after.instance_id) if after else (rows.EARLIEST, "")),
            limit,
        )

    def scan(self, after: str | None, limit: int) -> tuple[list[str], str | None]:
        found = self._execute(
            "SELECT instance_id FROM perdure_instances WHERE app = ? AND instance_id > ? "
            "ORDER BY instance_id LIMIT ?",
            *(after or "", limit),
        )
        return rows.scanned([row[0] for row in found.fetchall()], limit)

    def claims(self, instance_id: str) -> list[Claim]:
        found = self._execute(
            "SELECT execution_id, task_id, host, heartbeat, completed FROM perdure_claims "
            "WHERE app = ? AND instance_id = ?",
            instance_id,
        )
        return rows.claims(instance_id, found)

    def close(self) -> None:
        if self._connection:
            self._connection.close()

    def _page(self, condition: str, *values: object) -> list[Summary]:
        select = f"SELECT {SUMMARY} FROM perdure_instances WHERE app = ? AND {condition} LIMIT ?"
        return [rows.summary(row) for row in self._execute(select, *values).fetchall()]

    def _execute(self, statement: str, *values: object) -> sqlite3.Cursor:
        return self._connected().execute(statement, (self._app, *values))

    def _connected(self) -> sqlite3.Connection:
        if self._connection is None:
            self._connection = files.connect(self._location, "ro")
            self._connection.text_factory = rows.text  # The default fails a page on bad UTF-8.
        return self._connection


def _within(shards: frozenset[int]) -> str:
    return "" if shards == ALL_SHARDS else f"AND shard IN ({rows.listed(shards)})"
