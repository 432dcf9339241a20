"""How commands find this user's sidecars: each keeps a small file locked for as long as it serves.

The lock is released however the process ends, so a leftover file is recognised as stale.
"""

import json
import os
import stat
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

if sys.platform != "win32":
    import fcntl

_SUFFIX = ".v1.json"
"""A later format must use another suffix, so that releases ignore each other's files."""


class LocalSidecar(NamedTuple):
    """A sidecar that this user is running on this machine.

    `perdure sidecar` publishes one with `announced`, and other commands list the live ones with
    `running`. Its fields are the format of the file.
    """

    app_id: str
    namespace: str
    address: str
    """The HOST:PORT of its HTTP API."""


def address_of(listening_on: Sequence[str], port: int) -> str:
    if not listening_on or not {"127.0.0.1", "0.0.0.0", "::"}.isdisjoint(listening_on):
        return f"127.0.0.1:{port}"
    host = listening_on[0]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


@contextmanager
def announced(sidecar: LocalSidecar) -> Iterator[None]:
    """Publishes the sidecar. Raises `OSError` if there is no private directory to write to."""
    directory = _directory()
    running()  # Clears away what killed sidecars left.
    descriptor, draft = tempfile.mkstemp(dir=directory)
    path = Path(draft + _SUFFIX)
    with open(descriptor, "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        json.dump(sidecar._asdict(), file)
        file.flush()
        os.rename(draft, path)  # Only now can it be seen, locked and whole.
        try:
            yield
        finally:
            with suppress(OSError):
                path.unlink()


def running() -> list[LocalSidecar]:
    if sys.platform == "win32":  # No sidecar runs there, but one in WSL may be called.
        return []
    try:
        paths = list(_directory().glob("*" + _SUFFIX))
    except OSError:
        return []
    found = []
    for path in paths:
        with suppress(OSError, ValueError, TypeError), path.open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                found.append(LocalSidecar(**json.load(file)))
            else:
                path.unlink()
    return sorted(found)


def _directory() -> Path:
    base = os.environ.get("XDG_RUNTIME_DIR") or tempfile.gettempdir()
    directory = Path(base, f"perdure-sidecars-{os.getuid()}")
    directory.mkdir(mode=0o700, exist_ok=True)
    # Commands send the API token to the addresses in here, so nobody else may write them.
    found = directory.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o022:
        raise PermissionError(f"{directory} is not private to this user. Remove it.")
    return directory
