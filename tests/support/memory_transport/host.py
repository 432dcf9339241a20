"""One simulated process's transport."""

import asyncio
import contextvars
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Self

from perdure.transport.handling import STREAM_ENDED, check_size, for_caller, no_such_method
from perdure.transport.identity import Identity
from perdure.transport.protocol import (
    CannotListen,
    Handlers,
    Stream,
    TransportError,
    UnknownMethod,
    Unreachable,
)
from tests.support.memory_transport.wires import Connection, End, Fate, Pipe, Wires

_LATEST = 5.0
"""Seconds by which a late call may miss its deadline, or a copy follow its original."""
_FIRST_FREE_PORT = 49152


@dataclass(frozen=True)
class _Stream:
    near: End
    pipe: Pipe
    far: End
    limit: int

    async def send(self, message: bytes) -> None:
        check_size(message, self.limit)
        if self.near.error:
            raise Unreachable(STREAM_ENDED)
        self.pipe.put(lambda: self.far.deliver(message))
        await asyncio.sleep(0)

    async def receive(self) -> bytes:
        return await self.near.receive()


class _Server:
    def __init__(self, address: str, handlers: Handlers) -> None:
        self.address = address
        self.handlers = handlers
        self.listening = True
        self._context = contextvars.copy_context()
        self._running: dict[asyncio.Task[None], Connection | None] = {}

    def start(
        self, method: str, handle: Callable[[], Awaitable[object]], connection: Connection | None
    ) -> None:
        async def run() -> None:
            end: TransportError = Unreachable(STREAM_ENDED)
            try:
                await handle()
            except Exception as error:
                end = error if isinstance(error, UnknownMethod) else for_caller(method, error)
            finally:
                if connection:
                    connection.server.task = None
                    connection.close(connection.server, end)

        task = self._context.copy().run(lambda: self._spawn(run()))
        self._running[task] = connection
        if connection:
            connection.server.task = task

    def _spawn(self, work: Awaitable[None]) -> asyncio.Task[None]:
        task = asyncio.ensure_future(work)
        task.add_done_callback(self._running.pop)
        return task

    def stop(self) -> None:
        self.listening = False
        for task, connection in self._running.items():
            if connection:
                connection.close(connection.server, Unreachable("The server stopped."))
            else:
                task.cancel()

    async def close(self, grace: float = 0) -> None:
        self.listening = False
        if grace and self._running:
            await asyncio.wait(list(self._running), timeout=grace)
        self.stop()
        if self._running:
            await asyncio.wait(list(self._running), timeout=_LATEST)


class Host:
    """Made by `Network.host`. Its servers' addresses are `<name>:<port>`."""

    def __init__(
        self,
        name: str,
        identity: Identity | None,
        wires: Wires,
        hosts: Mapping[str, Self],
        fate: Callable[[str, str], Fate],
        limit: int,
    ) -> None:
        self.name = name
        self.identity = identity
        self.up = True
        self._wires = wires
        self._hosts = hosts
        self._fate = fate
        self._limit = limit
        self._servers: dict[str, _Server] = {}

    async def call(
        self, address: str, method: str, request: bytes, *, expect: Identity, timeout: float
    ) -> bytes:
        check_size(request, self._limit)
        target = await self._route(address)
        fate = self._fate(target, method)
        if fate in (Fate.LATE, Fate.DOUBLED):
            delay = self._wires.rng.uniform(0, _LATEST) + (timeout if fate is Fate.LATE else 0)
            self._wires.later(delay, lambda: self._arrive_astray(address, method, request, expect))
        connection = Connection(self._wires, self.name, target)

        async def answer(handlers: Handlers) -> None:
            if method not in handlers.unary:
                raise no_such_method(method)
            reply = check_size(await handlers.unary[method](request, self.identity), self._limit)
            connection.down.put(lambda: connection.caller.deliver(reply))

        if fate not in (Fate.LATE, Fate.LOST_REQUEST):
            connection.up.put(lambda: self._arrive(connection, address, method, expect, answer))
        if fate is Fate.LOST_REPLY:
            connection.down.severed = True
        try:
            async with asyncio.timeout(timeout):
                return await connection.caller.receive()
        except TimeoutError:
            raise Unreachable(f"No answer from {address} within {timeout} s.") from None
        finally:
            connection.close(connection.caller, Unreachable("The caller left."))

    @asynccontextmanager
    async def stream(self, address: str, method: str, *, expect: Identity) -> AsyncIterator[Stream]:
        connection = Connection(self._wires, self.name, await self._route(address))

        async def converse(handlers: Handlers) -> None:
            if method not in handlers.streams:
                raise no_such_method(method)
            stream = _Stream(connection.server, connection.down, connection.caller, self._limit)
            await handlers.streams[method](stream, self.identity)

        connection.up.put(lambda: self._arrive(connection, address, method, expect, converse))
        try:
            yield _Stream(connection.caller, connection.up, connection.server, self._limit)
        finally:
            connection.close(connection.caller, Unreachable(STREAM_ENDED))

    async def serve(self, address: str, handlers: Handlers) -> _Server:
        """Only the port of `address` counts."""
        port = int(address.rpartition(":")[2]) or _FIRST_FREE_PORT + len(self._servers)
        address = f"{self.name}:{port}"
        if address in self._servers and self._servers[address].listening:
            raise CannotListen(f"Cannot listen on {address}: the port is in use.")
        server = self._servers[address] = _Server(address, handlers)
        return server

    async def close(self) -> None:
        if self.up:
            self.crash()
            for server in self._servers.values():
                await server.close()

    def crash(self, *, silently: bool = False) -> None:
        """As `kill -9` does, or, `silently`, a power cut. The name can then be used again."""
        if not self.up:
            return
        self.up = False
        for connection in list(self._wires.connections):
            for end in (connection.caller, connection.server):
                if end.host == self.name:
                    if silently:
                        connection.up.severed = connection.down.severed = True
                    connection.close(end, Unreachable(f"The host {self.name} went down."))
        for server in self._servers.values():
            server.stop()
        if silently:
            self._wires.vanished.add(self.name)
            self._wires.changed()

    async def _route(self, address: str) -> str:
        target = address.rpartition(":")[0]
        if not self.up or (self.name, target) in self._wires.refused:
            await asyncio.sleep(self._wires.delay())
            raise Unreachable(f"No answer from {address}: the connection was refused.")
        return target

    def _find(self, address: str, expect: Identity) -> _Server:
        host = self._hosts.get(address.rpartition(":")[0])
        server = host._servers.get(address) if host else None
        if not (host and server and server.listening):
            raise Unreachable(f"No answer from {address}: the connection was refused.")
        if host.identity != (expect if self.identity else None):
            raise Unreachable(f"No answer from {address}: it did not prove that it is {expect}.")
        return server

    def _arrive(
        self,
        connection: Connection,
        address: str,
        method: str,
        expect: Identity,
        handle: Callable[[Handlers], Awaitable[None]],
    ) -> None:
        try:
            server = self._find(address, expect)
        except Unreachable as error:
            connection.close(connection.server, error)
            return
        if connection.server.error is None:
            server.start(method, lambda: handle(server.handlers), connection)

    def _arrive_astray(self, address: str, method: str, request: bytes, expect: Identity) -> None:
        """Nobody waits for the answer, and so nobody cancels the handler."""
        direction = (self.name, address.rpartition(":")[0])
        if self._wires.drops(*direction) or direction in self._wires.refused:
            return
        try:
            server = self._find(address, expect)
        except Unreachable:
            return
        if handler := server.handlers.unary.get(method):
            server.start(method, lambda: handler(request, self.identity), None)
