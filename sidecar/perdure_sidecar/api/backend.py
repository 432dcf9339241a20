"""The engine as the servers see it. They listen before it exists, to report that it does not."""

from asyncio import Future
from collections.abc import Sequence

from perdure_sidecar.core.errors import Unavailable
from perdure_sidecar.runtime.engine import Engine

NOT_READY = "The sidecar is not ready: it is starting or stopping. Try again shortly."


class Backend:
    """Gives the gRPC and HTTP handlers the engine, which exists only once the store is open.

    Until then it never makes a caller wait: it reports not ready, and refuses with `Unavailable`.
    """

    def __init__(self, engine: Future[Engine]) -> None:
        self._engine = engine

    @property
    def engine(self) -> Engine:
        if not self._engine.done():
            raise Unavailable(NOT_READY)
        return self._engine.result()

    @property
    def ready(self) -> bool:
        return self._engine.done() and self.engine.ready

    @property
    def has_begun(self) -> bool:
        """Unlike `ready`, it stays true while the sidecar stops."""
        return self._engine.done() and self.engine.begun().done()

    @property
    def connected_workers(self) -> int:
        return self.engine.inspector().worker_count() if self._engine.done() else 0

    def schedulers(self) -> Sequence[str]:
        """The addresses of the schedulers that are connected."""
        return self.engine.inspector().schedulers() if self._engine.done() else ()
