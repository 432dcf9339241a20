"""The tables. The file may be Dapr's too, so the format version has a table of its own."""

import logging
import sqlite3
import uuid
from pathlib import Path

from perdure_sidecar.stores.listing import FINISHED, PERIOD
from perdure_sidecar.stores.rows import check_format

log = logging.getLogger(__name__)

FORMAT = 1
ENDS_INDEX = "perdure_instances_ended"
IN_ENDS_INDEX = f"+{FINISHED}"
"""The sign keeps SQLite from seeking by this range, in place of the statuses that are asked for."""
_CREATE_ENDS_INDEX = f"""
CREATE INDEX IF NOT EXISTS {ENDS_INDEX}
    ON perdure_instances (app, status, updated_at, instance_id, name, created_at)
    WHERE {IN_ENDS_INDEX}
"""

# Entries keep their rowid: in a table without one, each search would read the large values that
# it passes on the way.
_CREATE = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS perdure_format (version INTEGER NOT NULL);
INSERT INTO perdure_format SELECT {FORMAT} WHERE NOT EXISTS (SELECT 1 FROM perdure_format);
CREATE TABLE IF NOT EXISTS perdure_apps (
    app INTEGER PRIMARY KEY,
    namespace TEXT NOT NULL,
    app_id TEXT NOT NULL,
    identity TEXT NOT NULL,
    UNIQUE (namespace, app_id)
);
CREATE TABLE IF NOT EXISTS perdure_instances (
    instance INTEGER PRIMARY KEY,
    app INTEGER NOT NULL,
    shard INTEGER NOT NULL,
    instance_id TEXT NOT NULL,
    execution_id TEXT NOT NULL,
    version INTEGER NOT NULL,
    name TEXT NOT NULL,
    status INTEGER NOT NULL,
    parent_id TEXT,
    stall_reason INTEGER,
    created_at INTEGER NOT NULL,
    updated_at INTEGER NOT NULL,
    needs_worker INTEGER NOT NULL,
    due_at INTEGER,
    header BLOB NOT NULL,
    UNIQUE (app, instance_id)
);
CREATE INDEX IF NOT EXISTS perdure_instances_due
    ON perdure_instances (app, due_at, instance_id) WHERE due_at IS NOT NULL;
CREATE INDEX IF NOT EXISTS perdure_instances_needing_worker
    ON perdure_instances (app, created_at, instance_id) WHERE needs_worker;
CREATE INDEX IF NOT EXISTS perdure_instances_runs
    ON perdure_instances (app, status, name, created_at, instance_id);
CREATE INDEX IF NOT EXISTS perdure_instances_periods
    ON perdure_instances (app, {PERIOD}, instance_id);
CREATE INDEX IF NOT EXISTS perdure_instances_children
    ON perdure_instances (app, parent_id, created_at, instance_id) WHERE parent_id IS NOT NULL;
CREATE INDEX IF NOT EXISTS perdure_instances_stalled
    ON perdure_instances (app, stall_reason, created_at, instance_id, status, name)
    WHERE stall_reason IS NOT NULL;
{_CREATE_ENDS_INDEX};
CREATE TABLE IF NOT EXISTS perdure_entries (
    instance INTEGER NOT NULL,
    section INTEGER NOT NULL,
    number INTEGER NOT NULL,
    data BLOB NOT NULL,
    UNIQUE (instance, section, number)
);
CREATE TABLE IF NOT EXISTS perdure_claims (
    app INTEGER NOT NULL,
    instance_id TEXT NOT NULL,
    execution_id TEXT NOT NULL,
    task_id INTEGER NOT NULL,
    host TEXT NOT NULL,
    heartbeat INTEGER NOT NULL,
    completed INTEGER NOT NULL,
    PRIMARY KEY (app, instance_id, execution_id, task_id, host)
) WITHOUT ROWID;
COMMIT;
"""


def create(connection: sqlite3.Connection) -> None:
    connection.executescript(_CREATE)


def has_ends_index(connection: sqlite3.Connection) -> bool:
    select = "SELECT 1 FROM sqlite_master WHERE name = ?"
    return bool(connection.execute(select, (ENDS_INDEX,)).fetchall())


def add_ends_index(connection: sqlite3.Connection, path: Path) -> None:
    """Adds what the first release's tables lack. That release keeps the index up to date too."""
    try:
        if not has_ends_index(connection):
            log.info("indexing the finished workflows in %s, which is done once", path)
            connection.execute(_CREATE_ENDS_INDEX)
    except sqlite3.Error as error:
        log.warning(
            "cannot index the finished workflows in %s (%s), so finding them by when they ended "
            "is slow. Check that the disk has room. The next start tries again",
            *(path, error),
        )


def check(connection: sqlite3.Connection, path: Path) -> bool:
    """Whether our tables exist. Raises if they are of another format or visibly damaged."""
    if not connection.execute(
        "SELECT 1 FROM sqlite_master WHERE name = 'perdure_format'"
    ).fetchall():
        return False
    [(version,)] = connection.execute("SELECT max(version) FROM perdure_format")
    check_format(version, FORMAT, f"The state database {path}")
    # Each of these walks one edge of a tree, whose pages are the first and the last written.
    for table in ("perdure_instances", "perdure_entries"):
        for edge in ("min", "max"):
            connection.execute(f"SELECT {edge}(rowid) FROM {table}").fetchall()
    return True


def register(
    connection: sqlite3.Connection, path: Path, namespace: str, app_id: str
) -> tuple[int, str]:
    """The app's number and identity. Writes nothing if it has them, since the disk may be full."""
    if not check(connection, path):
        create(connection)
    select = "SELECT app, identity FROM perdure_apps WHERE namespace = ? AND app_id = ?"
    if not connection.execute(select, (namespace, app_id)).fetchall():
        connection.execute(
            "INSERT INTO perdure_apps (namespace, app_id, identity) VALUES (?, ?, ?)",
            (namespace, app_id, str(uuid.uuid4())),
        )
    [(app, identity)] = connection.execute(select, (namespace, app_id))
    return app, identity
