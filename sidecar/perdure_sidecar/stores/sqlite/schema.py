"""The tables. The file may be Dapr's too, so the format version has a table of its own."""

import sqlite3
import uuid
from pathlib import Path

from perdure_sidecar.stores.listing import PERIOD
from perdure_sidecar.stores.rows import check_format

FORMAT = 1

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
