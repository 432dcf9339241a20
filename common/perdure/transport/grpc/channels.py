"""One channel for each peer, kept while it is in use."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import grpc

from perdure.tasks import Tasks
from perdure.transport.addresses import ip_of
from perdure.transport.grpc.options import GrpcSettings
from perdure.transport.identity import Identity
from perdure.transport.protocol import Unreachable
from perdure.transport.tls import Credentials, WatchedFiles


@dataclass(eq=False)
class _Entry:
    peer: tuple[str, Identity]
    channel: grpc.aio.Channel
    credentials: Credentials | None
    opened: float
    users: int = 0
    idle_since: float = 0


class Channels:
    """The gRPC channels of a `GrpcTransport`, one for each peer, opened when first needed.

    A channel is replaced when the certificates change, and closed once it has been idle for a
    while, but never while a call uses it.
    """

    def __init__(self, settings: GrpcSettings, tls: WatchedFiles | None) -> None:
        self._settings = settings
        self._tls = tls
        self._current: dict[tuple[str, Identity], _Entry] = {}
        self._open: list[_Entry] = []
        """Includes those that were replaced and still carry calls."""
        self._tasks = Tasks()
        self.closed = False

    @contextmanager
    def use(self, address: str, expect: Identity) -> Iterator[grpc.aio.Channel]:
        if self.closed:
            raise Unreachable("This process has closed its links.")
        credentials = self._tls.current() if self._tls else None
        entry = self._current.get((address, expect))
        if entry is None or entry.credentials is not credentials or self._stuck(entry):
            entry = self._connect(address, expect, credentials)
        entry.users += 1
        try:
            yield entry.channel
        finally:
            entry.users -= 1
            entry.idle_since = _now()

    async def close(self) -> None:
        self.closed = True
        await self._tasks.close()
        while self._open:
            await self._open.pop().channel.close(None)

    def _stuck(self, entry: _Entry) -> bool:
        # After a name fails to resolve, as a restarting pod's does, gRPC backs off for up to two
        # minutes, and no option shortens that. A new channel asks again.
        return (
            entry.channel.get_state() is grpc.ChannelConnectivity.TRANSIENT_FAILURE
            and _now() - entry.opened > self._settings.longest_reconnect_delay
            and ip_of(entry.peer[0].rpartition(":")[0]) is None
        )

    def _connect(self, address: str, expect: Identity, credentials: Credentials | None) -> _Entry:
        target, options = f"dns:///{address}", self._settings.client_options()
        if credentials:
            tls = grpc.ssl_channel_credentials(
                credentials.roots, credentials.key, credentials.chain
            )
            options.append(("grpc.ssl_target_name_override", expect.dns_name))
            channel = grpc.aio.secure_channel(target, tls, options)
        else:
            channel = grpc.aio.insecure_channel(target, options)
        entry = _Entry((address, expect), channel, credentials, _now())
        self._current[entry.peer] = entry
        self._open.append(entry)
        if not self._tasks:
            self._tasks.spawn_critical(self._close_unused(), "close unused channels")
        return entry

    async def _close_unused(self) -> None:
        lifetime = self._settings.idle_channel_lifetime
        while True:
            await asyncio.sleep(min(lifetime, 1))
            for entry in list(self._open):
                replaced = self._current.get(entry.peer) is not entry
                if not entry.users and (replaced or _now() - entry.idle_since > lifetime):
                    if not replaced:
                        del self._current[entry.peer]
                    self._open.remove(entry)
                    await entry.channel.close(None)


def _now() -> float:
    return asyncio.get_running_loop().time()
