"""The engine as the servers see it. They listen before it exists, to report that it does not."""

from collections.abc import Callable

from perdure_sidecar.core.errors import Unavailable
from perdure_sidecar.runtime.engine import Engine

NOT_READY = "The sidecar is not ready: it is starting or stopping. Try again shortly."


class Backend:
    """Gives the servers the engine, which is attached after they have started to listen.

    Until then `ready` is false and `engine` raises `Unavailable`, so callers are told to retry.
    """

    def __init__(self) -> None:
        self._engine: Engine | None = None
        self.schedulers: Callable[[], list[str]] = list
        """The addresses of those that are connected."""

    def attach(self, engine: Engine) -> None:
        self._engine = engine

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            raise Unavailable(NOT_READY)
        return self._engine

    @property
    def ready(self) -> bool:
        return self._engine is not None and self._engine.ready

    @property
    def connected_workers(self) -> int:
        return 0 if self._engine is None else self._engine.connected_workers
