"""A directory as a target: a blob is one file, named by its key.

The cloud driver has a local store too, but it does not sync what it writes.
"""

import asyncio
import logging
import os
import secrets
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Self, TypeVar

from perdure.clock import SystemClock
from perdure.files import sync_directory
from perdure.instants import SECOND
from perdure_sidecar.payloads.protocol import Blob, BlobUnavailable
from perdure_sidecar.payloads.targets.keys import check_key, check_prefix, is_key, missing
from perdure_sidecar.stores.metadata import Metadata

log = logging.getLogger(__name__)

T = TypeVar("T")

TIMEOUT_SECONDS = 10.0
SLOWEST_BYTES_PER_SECOND = 1 << 20
THREADS = 4
PAGE = 500
ATTEMPTS = 20
UNFINISHED = "~perdure-"
"""How the name of a file begins until all of it is on disk. No key has a `~`."""
ABANDONED_AFTER = 3600 * SECOND

_ABSENT = (FileNotFoundError, NotADirectoryError, IsADirectoryError)


class LocalTarget:
    """The `Target` for a directory, which several processes may share.

    A blob gets its name only once all of it is synced to disk, so a reader never sees part of one.
    """

    def __init__(self, root: Path) -> None:
        self._root = root
        self._root_synced = False
        # Threads of its own, so that a hung mount holds up nothing else.
        self._threads = ThreadPoolExecutor(THREADS, "perdure-blobs")

    @classmethod
    def from_metadata(cls, settings: Metadata) -> Self:
        root = settings.text("rootPath")
        if not root or "\0" in root:
            raise settings.refusal("rootPath is missing or not a path. Set it to a directory.")
        return cls(Path(root).absolute())

    async def put(self, key: str, data: bytes) -> None:
        check_key(key)
        await self._run(lambda: self._write(self._root / key, data), len(data))

    async def get(self, key: str) -> bytes:
        check_key(key)
        path = self._root / key

        def read(how: Callable[[], T]) -> T:
            try:
                return how()
            except _ABSENT:
                if self._root.is_dir():
                    raise missing(key, f"the directory {self._root}") from None
                raise BlobUnavailable(
                    f"The directory {self._root} does not exist. "
                    "Check rootPath, and that its volume is mounted."
                ) from None

        size = await self._run(lambda: read(path.stat).st_size)
        return await self._run(lambda: read(path.read_bytes), size)

    async def delete(self, key: str) -> None:
        check_key(key)
        await self._run(lambda: self._remove(self._root / key))

    async def list(self, prefix: str) -> AsyncIterator[Blob]:
        """Also removes what crashed writes left below `prefix`."""
        check_prefix(prefix)
        walk = self._walk(prefix)
        while page := await self._run(lambda: tuple(islice(walk, PAGE))):
            for blob in filter(None, page):
                yield blob

    async def close(self) -> None:
        self._threads.shutdown(wait=False)

    async def _run(self, work: Callable[[], T], size: int = 0) -> T:
        try:
            done = asyncio.get_running_loop().run_in_executor(self._threads, work)
        except RuntimeError:
            raise BlobUnavailable(f"The target at {self._root} has been closed.") from None
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS + size / SLOWEST_BYTES_PER_SECOND):
                return await done
        except OSError as error:
            raise BlobUnavailable(
                f"The directory {self._root} cannot be used: {error.strerror or 'no answer'}. "
                "Check that its volume is mounted, writable and not full."
            ) from None

    def _write(self, path: Path, data: bytes) -> None:
        unfinished = path.with_name(UNFINISHED + secrets.token_hex(12))
        try:
            self._create(unfinished)
            with unfinished.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            unfinished.replace(path)
        except OSError:
            with suppress(OSError):
                self._remove(unfinished)
            raise
        # All of them, since whoever made a directory may not have synced it yet.
        for directory in (*self._directories_above(path), self._root):
            with suppress(FileNotFoundError):  # The blob has been deleted already.
                sync_directory(directory)
        if not self._root_synced:
            for directory in self._root.parents:
                if os.access(directory, os.R_OK | os.W_OK):  # We made nothing in the others.
                    sync_directory(directory)
            self._root_synced = True

    def _create(self, path: Path) -> None:
        """A delete may prune a directory at any moment until there is a file in it."""
        for attempts_left in reversed(range(ATTEMPTS)):
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.touch(mode=0o660, exist_ok=False)
            except (FileNotFoundError, FileExistsError):
                if not attempts_left:
                    raise
            else:
                return

    def _remove(self, path: Path) -> None:
        """Not synced: a file that a power cut brings back is an orphan, which is swept."""
        with suppress(*_ABSENT):
            path.unlink()
        self._prune(path)

    def _prune(self, below: Path) -> None:
        for directory in self._directories_above(below):
            try:
                directory.rmdir()
            except FileNotFoundError:
                continue
            except OSError:
                return

    def _directories_above(self, path: Path) -> tuple[Path, ...]:
        """Innermost first, without the root."""
        return tuple(path.parents[: len(path.parts) - len(self._root.parts) - 1])

    def _walk(self, prefix: str) -> Iterator[Blob | None]:
        """Yields None for whatever is no blob, so that a page is a bounded amount of work."""
        directory = self._root / prefix
        abandoned = SystemClock().now() - ABANDONED_AFTER
        with suppress(*_ABSENT), os.scandir(directory) as entries:
            entry = None
            for entry in entries:
                key, blob = prefix + entry.name, None
                try:
                    written_at = entry.stat(follow_symlinks=False).st_mtime_ns // 1000
                    if entry.name.startswith(UNFINISHED) and written_at < abandoned:
                        self._remove(Path(entry.path))
                    elif is_key(key) and entry.is_dir(follow_symlinks=False):
                        yield from self._walk(key + "/")
                    elif is_key(key) and entry.is_file(follow_symlinks=False):
                        blob = Blob(key, written_at)
                except FileNotFoundError:
                    pass
                except OSError as error:  # One unreadable directory must not hide the others.
                    message = "cannot look for unused payloads in %s (%s). Check its permissions"
                    log.warning(message, entry.path, error.strerror)
                yield blob
            if entry is None:
                self._prune(directory / UNFINISHED)
