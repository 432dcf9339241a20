"""Applies a whole batch of writes with one SQL statement.

Every call into `sqlite3` gives up the GIL, and getting it back from a busy event loop takes up to
5 ms. So a batch is a single INSERT of *steps* into a temporary view, whose triggers check the
fences and change the tables without returning to Python. A step names at most one summary, one
removal and one put, and the usual write is one step. The view and its triggers belong to this
connection and are not stored in the file.
"""

import contextlib
import sqlite3
import time
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import chain, zip_longest
from pathlib import Path
from typing import NamedTuple, TypeAlias

from perdure.placement import shard_of
from perdure_sidecar.core.records import Write
from perdure_sidecar.stores.group_commit import Outcomes
from perdure_sidecar.stores.protocol import Claim, ClaimKey, Conflict, StoreFull, StoreUnavailable
from perdure_sidecar.stores.rows import section_mask
from perdure_sidecar.stores.sqlite.errors import explain, primary_code

LARGE_ENTRY_BYTES = 64 << 10
MAX_STEPS_PER_STATEMENT = 512
PLACE_CHECK_INTERVAL = 1.0

Step: TypeAlias = tuple[object, ...]

_CONTINUE, _STORE, _DELETE = 0, 1, 2
_COLUMNS = (
    "kind, expected_execution_id, expected_version, cleared, shard, "
    "instance_id, execution_id, version, name, status, parent_id, stall_reason, "
    "created_at, updated_at, needs_worker, due_at, header, "
    "remove_section, remove_number, put_section, put_number, put_data"
)
_WIDTH = _COLUMNS.count(",") + 1
# Zeros stand in for unused values because they bind faster than None.
_NO_SUMMARY = (0,) * 11
_CONTINUATION = (_CONTINUE, 0, 0, 0, 0, 0, *_NO_SUMMARY)
_NO_REMOVAL = (-1, 0)
_NO_PUT = (-1, 0, 0)
_PADDING = (*_CONTINUATION, *_NO_REMOVAL, *_NO_PUT)

_ROW = "(SELECT instance FROM perdure_current)"
_CHANGE_ENTRIES = f"""
    DELETE FROM perdure_entries WHERE new.remove_section >= 0
        AND instance = {_ROW} AND section = new.remove_section AND number = new.remove_number;
    INSERT OR REPLACE INTO perdure_entries
        SELECT instance, new.put_section, new.put_number, new.put_data FROM perdure_current
        WHERE new.put_section >= 0 AND instance IS NOT NULL;
"""


def _triggers(app: int) -> str:
    """`perdure_current` names the row being written. After a conflict it names none."""
    same_id = f"app = {app} AND instance_id = new.instance_id"
    check_fence = f"""
        UPDATE perdure_current SET instance = (
            SELECT instance FROM perdure_instances WHERE {same_id}
                AND execution_id = new.expected_execution_id AND version = new.expected_version
        );
        SELECT CASE WHEN perdure_conflict(new.instance_id) THEN RAISE(IGNORE) END
            FROM perdure_current WHERE instance IS NULL AND (
                new.expected_version IS NOT NULL
                OR EXISTS (SELECT 1 FROM perdure_instances WHERE {same_id})
            );
    """
    return f"""
    CREATE TEMP TABLE perdure_current (instance INTEGER);
    INSERT INTO perdure_current VALUES (NULL);
    CREATE TEMP VIEW perdure_steps ({_COLUMNS}) AS SELECT {", ".join(["NULL"] * _WIDTH)};

    CREATE TEMP TRIGGER perdure_create INSTEAD OF INSERT ON perdure_steps
    WHEN new.kind = {_STORE} AND new.expected_version IS NULL BEGIN
        {check_fence}
        INSERT INTO perdure_instances VALUES (
            NULL, {app}, new.shard, new.instance_id, new.execution_id, new.version, new.name,
            new.status, new.parent_id, new.stall_reason, new.created_at, new.updated_at,
            new.needs_worker, new.due_at, new.header
        );
        UPDATE perdure_current SET instance = last_insert_rowid();
        {_CHANGE_ENTRIES}
    END;

    CREATE TEMP TRIGGER perdure_update INSTEAD OF INSERT ON perdure_steps
    WHEN new.kind = {_STORE} AND new.expected_version IS NOT NULL BEGIN
        {check_fence}
        UPDATE perdure_instances SET execution_id = new.execution_id, version = new.version,
            updated_at = new.updated_at, header = new.header WHERE instance = {_ROW};
        -- Setting an indexed column rewrites its index entry, even to the same value.
        UPDATE perdure_instances SET name = new.name, parent_id = new.parent_id,
            stall_reason = new.stall_reason, created_at = new.created_at
            WHERE instance = {_ROW} AND (name, parent_id, stall_reason, created_at)
                IS NOT (new.name, new.parent_id, new.stall_reason, new.created_at);
        UPDATE perdure_instances SET status = new.status
            WHERE instance = {_ROW} AND status <> new.status;
        UPDATE perdure_instances SET needs_worker = new.needs_worker
            WHERE instance = {_ROW} AND needs_worker <> new.needs_worker;
        UPDATE perdure_instances SET due_at = new.due_at
            WHERE instance = {_ROW} AND due_at IS NOT new.due_at;
        DELETE FROM perdure_entries
            WHERE new.cleared AND instance = {_ROW} AND (new.cleared >> section) & 1;
        {_CHANGE_ENTRIES}
    END;

    CREATE TEMP TRIGGER perdure_delete INSTEAD OF INSERT ON perdure_steps
    WHEN new.kind = {_DELETE} BEGIN
        {check_fence}
        DELETE FROM perdure_entries WHERE instance = {_ROW};
        DELETE FROM perdure_instances WHERE instance = {_ROW};
        DELETE FROM perdure_claims WHERE {same_id};
    END;

    CREATE TEMP TRIGGER perdure_continue INSTEAD OF INSERT ON perdure_steps
    WHEN new.kind = {_CONTINUE} BEGIN
        {_CHANGE_ENTRIES}
    END;
    """


class Encoded(NamedTuple):
    """One write as the rows that `Writer` inserts into its view. `encode` makes it."""

    instance_id: str
    steps: list[Step]
    is_purge: bool
    is_large: bool = False


def encode(write: Write) -> Encoded:
    instance_id = write.instance_id
    expected = write.expected or (None, None)
    if write.summary is None:
        head: Step = (_DELETE, *expected, 0, 0, instance_id, *_NO_SUMMARY)
        return Encoded(instance_id, [(*head, *_NO_REMOVAL, *_NO_PUT)], True)
    cleared = section_mask(write.clear)
    # An enum or a bool takes ten times as long to bind as a plain int.
    row = write.summary
    fields = (*row[1:4], int(row.status), *row[5:9], int(row.needs_worker), *row[10:])
    head = (_STORE, *expected, cleared, shard_of(instance_id), instance_id, *fields)
    removals, size = write.remove, sum([len(entry[2]) for entry in write.put])
    if len(removals) > 1:
        # Steps interleave removals and puts, and a put has to win.
        put = {entry[:2] for entry in write.put}
        removals = tuple(entry for entry in removals if entry not in put)
    steps: list[Step] = [
        (
            *(step or _CONTINUATION),
            *((int(removal[0]), removal[1]) if removal else _NO_REMOVAL),
            *((int(entry[0]), entry[1], entry[2]) if entry else _NO_PUT),
        )
        for step, removal, entry in zip_longest((head,), removals, write.put)
    ]
    return Encoded(instance_id, steps, write.is_purge, size > LARGE_ENTRY_BYTES * len(steps))


@cache
def _insert(steps: int) -> str:
    row = f"({','.join('?' * _WIDTH)})"
    return f"INSERT INTO perdure_steps VALUES {','.join([row] * steps)}"


class Writer:
    """Applies `SqliteStore`'s batches of writes, each batch in one transaction.

    A write whose fence does not match gets `Conflict` and leaves the others alone. Only the thread
    that opened the connection may use it.
    """

    def __init__(self, connection: sqlite3.Connection, path: Path, app: int) -> None:
        self._connection = connection
        self._path = path
        self._app = app
        self._conflicts: set[str] = set()
        self._inode = path.stat().st_ino
        self._next_check = 0.0
        fitting = connection.getlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER) // _WIDTH
        self._chunk = min(MAX_STEPS_PER_STATEMENT, 1 << (fitting.bit_length() - 1))
        connection.create_function("perdure_conflict", 1, self._note_conflict)
        connection.executescript(_triggers(app))

    def apply(self, batch: Sequence[Encoded]) -> Outcomes:
        self._check_still_in_place()
        try:
            return self._write(batch)
        except (sqlite3.Error, ValueError, OverflowError) as error:
            return self._after_failure(batch, error)

    def _write(self, batch: Sequence[Encoded]) -> Outcomes:
        self._conflicts.clear()
        steps = [step for write in batch for step in write.steps]
        # A statement copies its values twice, and keeps one copy until it is used again.
        chunk = 1 if any(write.is_large for write in batch) else self._chunk
        if len(steps) <= chunk:
            self._run(steps)
        else:
            with self._transaction():
                for start in range(0, len(steps), chunk):
                    self._run(steps[start : start + chunk])
        conflicts = self._conflicts
        return [Conflict(w.instance_id) if w.instance_id in conflicts else None for w in batch]

    def write_claims(self, put: Sequence[Claim], remove: Sequence[ClaimKey]) -> None:
        with self._transaction():
            self._connection.executemany(
                "INSERT OR REPLACE INTO perdure_claims VALUES (?, ?, ?, ?, ?, ?, ?)",
                [(self._app, *claim.key, claim.heartbeat, claim.completed) for claim in put],
            )
            self._connection.executemany(
                "DELETE FROM perdure_claims "
                "WHERE (app, instance_id, execution_id, task_id, host) = (?, ?, ?, ?, ?)",
                [(self._app, *key) for key in remove],
            )

    def _check_still_in_place(self) -> None:
        """SQLite goes on writing to a deleted file, which no restart would find."""
        if time.monotonic() < self._next_check:
            return
        if not self._path.exists() or self._path.stat().st_ino != self._inode:
            raise StoreUnavailable(
                f"The state database {self._path} was deleted, moved or replaced while in use. "
                "Put it back, or restart the sidecar."
            )
        self._next_check = time.monotonic() + PLACE_CHECK_INTERVAL

    def _note_conflict(self, instance_id: str) -> bool:
        self._conflicts.add(instance_id)
        return True

    def _run(self, steps: Sequence[Step]) -> None:
        # Padding to a power of two leaves few distinct statements to compile and keep.
        padded = 1 << (len(steps) - 1).bit_length()
        values = [*chain.from_iterable(steps), *_PADDING * (padded - len(steps))]
        self._connection.execute(_insert(padded), values)

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[None]:
        self._connection.execute("BEGIN IMMEDIATE")
        with self._connection:
            yield

    def _after_failure(self, batch: Sequence[Encoded], error: Exception) -> Outcomes:
        code = primary_code(error)
        if code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR):
            # An emptied log is reused from its start, so the next write may need no new space.
            with contextlib.suppress(sqlite3.Error):
                self._connection.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
        # These are certain to have written nothing, and may be the fault of a single write.
        if len(batch) > 1 and code in (None, sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_TOOBIG):
            return [self.apply([write])[0] for write in batch]
        if not isinstance(error, sqlite3.Error):
            return [error]
        failure = explain(error, self._path)
        if not isinstance(failure, StoreFull):
            return [StoreUnavailable(*failure.args) for _ in batch]
        return [
            None if write.is_purge and self._purge_alone(write) else StoreFull(*failure.args)
            for write in batch
        ]

    def _purge_alone(self, write: Encoded) -> bool:
        """Tries again in as little space as it can, and returns whether that was committed."""
        execute = self._connection.execute
        # Some builds overwrite freed pages, which takes as much log as the instance is large.
        [(secure,)] = execute("PRAGMA secure_delete").fetchall()
        execute("PRAGMA secure_delete = OFF").fetchall()
        try:
            return self._write([write])[0] is None
        except sqlite3.Error:
            return False
        finally:
            execute(f"PRAGMA secure_delete = {('OFF', 'ON', 'FAST')[secure]}").fetchall()
