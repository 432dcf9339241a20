"""Dapr's shutdown API, with which an app that has finished ends its sidecars."""

import logging
from collections.abc import Awaitable, Callable, Mapping
from typing import TypeAlias

from perdure_sidecar.api.relay.daprd import FORCE_HEADER, Daprd, Protocol
from perdure_sidecar.stopping import Stop, exit_after

log = logging.getLogger(__name__)

ShutDown: TypeAlias = Callable[[Protocol, Mapping[str, object]], Awaitable[None]]
"""Takes a request's protocol and headers, begins the stop, and returns."""

_REPLY_SECONDS = 0.1
"""How long a forced stop waits for its reply to go out."""


class ShutdownApi:
    """Answers a request to shut down, for both the HTTP and the gRPC server.

    The sidecar stops as it does on a signal. A daprd beside it is told only afterwards, because the
    activities that are finishing may still call daprd.
    """

    def __init__(self, stop: Stop, daprd: Daprd | None) -> None:
        self._stop = stop
        self._daprd = daprd
        self._requested_over: Protocol | None = None

    async def request(self, protocol: Protocol, headers: Mapping[str, object]) -> None:
        if not self._stop.api_called.done():
            self._stop.api_called.set_result(None)
        if str(headers.get(FORCE_HEADER)).lower() != "true":
            log.info("the app asked the sidecar to shut down")
            self._requested_over = protocol
            self._stop.request()
            return
        try:
            if self._daprd:
                await self._daprd.shut_down(protocol, force=True)
        finally:
            exit_after(_REPLY_SECONDS, "the app forced a shutdown")

    async def drained(self) -> None:
        """Call it once the engine has stopped. After a signal, it leaves daprd running."""
        if self._requested_over and self._daprd:
            await self._daprd.shut_down(self._requested_over, force=False)
