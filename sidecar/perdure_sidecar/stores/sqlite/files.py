"""Where the database is, who may have it open, and how it is connected to."""

import errno
import hashlib
import json
import os
import sqlite3
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import parse_qsl, unquote

from perdure.files import sync_directory
from perdure_sidecar.stores.metadata import DEFAULT_TIMEOUT, Metadata
from perdure_sidecar.stores.protocol import StoreUnusable
from perdure_sidecar.stores.sqlite import schema
from perdure_sidecar.stores.sqlite.errors import damaged, primary_code

EMBEDDED_FILE = "state.db"
LOCK_WAIT = 0.5
"""Seconds. A process that has just been killed takes a moment to lose its locks."""
SMALLEST_DATABASE_BYTES = 512
_NO_LOCKS = (
    "If there is no such process, the file system cannot lock files, as some network volumes "
    "cannot: use a local disk."
)
"""SQLite reports both causes with the same error."""


@dataclass(frozen=True, slots=True)
class Location:
    """Where an SQLite database is and how to connect to it, as `SqliteStore.open` takes it."""

    path: Path
    embedded: bool = False
    """The directory is ours alone."""
    wal: bool = True
    timeout: float = DEFAULT_TIMEOUT


def embedded(data_dir: Path) -> Location:
    return Location(data_dir.absolute() / EMBEDDED_FILE, embedded=True)


def from_metadata(metadata: Metadata, *, to_write: bool = True) -> Location | None:
    """None stands for a database in memory."""
    target, _, query = metadata.text("connectionString", "url").partition("?")
    options = dict(parse_qsl(query))
    if target[:5].lower() == "file:":
        target = unquote(target[5:])
        if target.startswith("//"):
            host, slash, rest = target[2:].partition("/")
            if host not in ("", "localhost"):
                raise metadata.refusal(
                    "connectionString names a host. Write file:name.db or file:///path/name.db."
                )
            target = slash + rest
    if target.lower() == ":memory:" or options.get("mode") == "memory":
        return None
    if not target or "\0" in target:
        raise metadata.refusal("connectionString names no file. Set it to the database's path.")
    read_only = options.get("mode") == "ro" or options.get("immutable", "0") not in ("0", "false")
    if read_only and to_write:
        raise metadata.refusal(
            "connectionString asks for a read-only database. Remove mode=ro and immutable."
        )
    return Location(
        Path(target).absolute(),
        wal=not metadata.flag("disableWAL"),
        timeout=metadata.seconds("timeout", "timeoutInSeconds", default=DEFAULT_TIMEOUT),
    )


def connect(location: Location, mode: str = "rwc") -> sqlite3.Connection:
    return sqlite3.connect(
        f"{location.path.as_uri()}?mode={mode}",
        uri=True,
        timeout=location.timeout,
        isolation_level=None,
    )


def open_for_writing(
    location: Location, namespace: str, app_id: str, held: ExitStack
) -> sqlite3.Connection:
    """Leaves the connection and the locks in `held`."""
    _take_locks(location, namespace, app_id, held)
    _inspect(location)
    if location.embedded and not location.path.exists():
        _create_whole(location.path)
    connection = held.enter_context(closing(connect(location)))
    # EXTRA is FULL, plus the sync of the directory that a rollback journal needs.
    connection.executescript(f"""
        PRAGMA synchronous = {"FULL" if location.wal else "EXTRA"};
        PRAGMA fullfsync = ON;
        PRAGMA temp_store = MEMORY;
        PRAGMA cache_size = -8192;
        PRAGMA wal_autocheckpoint = 4000;
        PRAGMA journal_size_limit = {32 << 20};
        PRAGMA journal_mode = {"WAL" if location.wal else "DELETE"};
    """)
    return connection


def _take_locks(location: Location, namespace: str, app_id: str, held: ExitStack) -> None:
    directory = location.path.parent
    remedy = "--data-dir" if location.embedded else "the Component's connectionString"
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    except (FileExistsError, NotADirectoryError):
        raise StoreUnusable(
            f"Workflow state cannot be kept in {directory}, which is not a directory. "
            f"Choose another place with {remedy}."
        ) from None
    if location.path.is_dir():
        raise StoreUnusable(
            f"The state database {location.path} is a directory, not a file. "
            f"Choose another place with {remedy}."
        )
    if location.embedded and not _lock(directory / "lock", held):
        raise StoreUnusable(
            f"The data directory {directory} is in use by another Perdure process. "
            "Stop that one, or give this one a directory of its own with --data-dir. "
            f"{_NO_LOCKS}"
        )
    app = hashlib.sha256(json.dumps([namespace, app_id]).encode()).hexdigest()[:16]
    if not _lock(_beside(location.path, f"-{app}.lock"), held):
        raise StoreUnusable(
            f"The state database {location.path} is in use by another sidecar of app {app_id!r}. "
            "Stop that one, or use state.postgresql or state.redis to run several replicas. "
            f"{_NO_LOCKS}"
        )


def _lock(path: Path, held: ExitStack) -> bool:
    """An open transaction on an empty database: a portable lock that ends with its process."""
    lock = held.enter_context(closing(sqlite3.connect(path, LOCK_WAIT, isolation_level=None)))
    try:
        lock.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
    except sqlite3.DatabaseError as error:
        if primary_code(error) == sqlite3.SQLITE_BUSY:
            return False
        if primary_code(error) == sqlite3.SQLITE_NOTADB:
            raise StoreUnusable(
                f"The lock file {path} should be empty and is not. Move it aside."
            ) from None
        raise
    return True


def _inspect(location: Location) -> None:
    """Refuses what is plainly damaged or too new, in constant time and without writing to it."""
    path = location.path
    # SQLite would open it read-only without a word, and every commit would fail.
    for file in (path, _beside(path, "-wal"), _beside(path, "-shm")):
        if not os.access(file, os.R_OK | os.W_OK) and file.exists():
            raise PermissionError(errno.EACCES, f"{file.name} is read-only or not ours")
    logged = _size(_beside(path, "-wal"))
    size = _size(path)
    # SQLite would take any of these for a new database, and discard the log.
    if size == 0 and logged:
        raise damaged(path, "the file is empty or missing, but its -wal file is not")
    if size < SMALLEST_DATABASE_BYTES:
        if size or (location.embedded and path.exists()):
            raise damaged(path, "the file is too short")
        return
    try:
        with closing(connect(location, "ro")) as connection:
            schema.check(connection, path)
            (page_bytes,) = connection.execute("PRAGMA page_size").fetchone()
    except sqlite3.OperationalError as error:
        # A crash left a journal to roll back, which takes a connection that can write.
        if getattr(error, "sqlite_errorcode", None) != sqlite3.SQLITE_READONLY_ROLLBACK:
            raise
    else:
        if size % page_bytes and not logged:
            raise damaged(path, "the file ends in the middle of a page")


def _create_whole(path: Path) -> None:
    """The file appears complete or not at all, so an empty one always means damage."""
    draft = _beside(path, ".new")
    draft.unlink(missing_ok=True)
    draft.touch(mode=0o600)
    with closing(sqlite3.connect(draft, isolation_level=None)) as connection:
        connection.execute("PRAGMA journal_mode = OFF")
        schema.create(connection)
    draft.rename(path.resolve())
    if os.name == "posix":
        for directory in path.parents[:2]:
            if os.access(directory, os.R_OK):
                sync_directory(directory)


def _beside(path: Path, suffix: str) -> Path:
    return Path(f"{path.resolve()}{suffix}")


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0
