"""Applies changes to `spec.workflow` from the Configuration files, without a restart."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Mapping
from pathlib import Path

from perdure.manifests import Configuration, ManifestError, load_configuration
from perdure_sidecar.options import Options

log = logging.getLogger(__name__)

POLL_INTERVAL = 0.5


class ConfigurationWatch:
    """Watches a standalone sidecar's Configuration files, and passes on each valid edit.

    The sidecar runs `run` in the background. An edit counts once the files have stopped changing.
    One that is invalid or cannot be applied is logged, and the watch goes on.
    """

    def __init__(self, options: Options, environ: Mapping[str, str]) -> None:
        """Make it before the files are first read, so that no change goes unseen."""
        self._options = options
        self._environ = environ
        self._first = self._stamps()

    async def run(self, apply: Callable[[Configuration], None]) -> None:
        if self._options.config_files:
            async for _ in edits(self._stamps, self._first):
                self._reload(apply)

    def _stamps(self) -> list[object]:
        return [stamp_of(path) for path in self._options.config_files]

    def _reload(self, apply: Callable[[Configuration], None]) -> None:
        try:
            configuration = load_configuration(
                self._options.config_files, self._environ, beside_daprd=bool(self._options.daprd)
            )
            if configuration == Configuration():
                log.error("the Configuration file is now empty, and the last Configuration stays")
            else:
                apply(configuration)
        except ManifestError as error:
            log.error(
                "the changed Configuration is refused, and the last Configuration stays: %s", error
            )
        except Exception:
            log.exception("the changed Configuration was not applied. Save it again, or restart")


async def edits(stamps: Callable[[], object], first: object) -> AsyncIterator[None]:
    """Yields once the files have changed and come to rest, since half a file may be valid."""
    applied = last = first
    while True:
        await asyncio.sleep(POLL_INTERVAL)
        previous, last = last, stamps()
        if last == previous and last != applied:
            applied = last
            yield


def stamp_of(path: Path) -> tuple[int, int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    # Unlike the time of the last write, this one also moves when a file is made readable again.
    return status.st_ino, status.st_ctime_ns, status.st_size
