"""Says what an SQLite or file error means to the person who runs the sidecar."""

import errno
import sqlite3
from pathlib import Path

from perdure_sidecar.stores.protocol import StoreFull, StoreUnavailable, StoreUnusable


def primary_code(error: Exception) -> int | None:
    code: int | None = getattr(error, "sqlite_errorcode", None)
    return None if code is None else code & 0xFF


def damaged(path: Path, cause: str) -> StoreUnusable:
    return StoreUnusable(
        f"The state database {path} is corrupt or is not an SQLite database ({cause}). It has "
        "not been replaced or deleted. Restore it from a backup, or move it and its -wal and "
        "-shm files aside to start with no workflows."
    )


def explain(error: sqlite3.Error | OSError, path: Path) -> StoreUnavailable | StoreUnusable:
    code = primary_code(error)
    if isinstance(error, OSError):
        cause = error.strerror or type(error).__name__
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    else:
        # Python's own errors, such as one for undecodable text, quote stored data.
        cause = str(error) if code else "a row cannot be read"
        full = code == sqlite3.SQLITE_FULL
    if full:
        return StoreFull(
            f"The disk that holds the state database {path} is full. Nothing committed is lost. "
            "Free some space, and work goes on without a restart."
        )
    if code == sqlite3.SQLITE_IOERR:
        return StoreFull(
            f"The state database {path} cannot be read or written ({cause}): its disk is full or "
            "failing, or a quota or file size limit has been reached. Free some space or repair "
            "the disk, and work goes on without a restart."
        )
    if code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_PROTOCOL):
        return StoreUnavailable(
            f"Another program keeps the state database {path} locked. End its transaction."
        )
    if code == sqlite3.SQLITE_TOOBIG:
        return StoreUnavailable(
            f"A value is larger than the state database {path} can hold. Use a smaller payload."
        )
    if isinstance(error, OSError) or code in (
        sqlite3.SQLITE_READONLY,
        sqlite3.SQLITE_CANTOPEN,
        sqlite3.SQLITE_PERM,
    ):
        return StoreUnusable(
            f"The state database {path} cannot be opened for writing ({cause}). Make the file "
            "and its directory writable for this user, or choose another place with --data-dir "
            "or the Component's connectionString."
        )
    return damaged(path, cause)
