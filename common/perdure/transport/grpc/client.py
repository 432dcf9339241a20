"""Makes calls and opens streams."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from datetime import UTC, datetime
from typing import Any

import grpc

from perdure.transport.grpc.channels import Channels
from perdure.transport.grpc.options import END_REFUSED, MESSAGE, PATH_PREFIX, REFUSED, GrpcSettings
from perdure.transport.grpc.server import GrpcServer
from perdure.transport.handling import STREAM_ENDED, check_size, no_such_method
from perdure.transport.identity import Identity
from perdure.transport.protocol import Handlers, Refused, Stream, TransportError, Unreachable
from perdure.transport.tls import TlsFiles, WatchedFiles, expired


class GrpcTransport:
    """The `Transport` that real sidecars and schedulers use, over gRPC.

    Given certificate files, it uses mutual TLS on every link and picks up renewed files with no
    restart.
    """

    def __init__(
        self,
        tls: TlsFiles | None = None,
        *,
        identity: Identity | None = None,
        insecure: bool = False,
        settings: GrpcSettings | None = None,
    ) -> None:
        """Raises `BadCertificate` for files that are unusable or are not those of `identity`.

        Without `tls`, servers listen only on loopback unless `insecure`.
        """
        self._tls = WatchedFiles(tls, identity) if tls else None
        self._insecure = insecure
        self._settings = settings or GrpcSettings()
        self._channels = Channels(self._settings, self._tls)
        self._servers: list[GrpcServer] = []

    @property
    def certificates(self) -> WatchedFiles | None:
        return self._tls

    async def call(
        self, address: str, method: str, request: bytes, *, expect: Identity, timeout: float
    ) -> bytes:
        check_size(request, self._settings.max_message_bytes)
        with self._channels.use(address, expect) as channel, _Errors(address, method, self._tls)():
            call: Any = channel.unary_unary(PATH_PREFIX + method)
            reply: bytes = await call(request, timeout=timeout)
            return reply

    @asynccontextmanager
    async def stream(self, address: str, method: str, *, expect: Identity) -> AsyncIterator[Stream]:
        with self._channels.use(address, expect) as channel:
            call: Any = channel.stream_stream(PATH_PREFIX + method)()
            try:
                errors = _Errors(address, method, self._tls)
                yield _CallerStream(call, errors, self._settings.max_message_bytes)
            finally:
                call.cancel()

    async def serve(self, address: str, handlers: Handlers) -> GrpcServer:
        server = GrpcServer(address, handlers, self._settings, self._tls, self._insecure)
        self._servers.append(server)
        await server.start()
        return server

    async def close(self) -> None:
        await self._channels.close()
        while self._servers:
            await self._servers.pop().close()


class _Errors:
    """Turns what gRPC raises into the protocol's errors."""

    def __init__(self, address: str, method: str, tls: WatchedFiles | None) -> None:
        self._address = address
        self._method = method
        self._tls = tls

    @contextmanager
    def __call__(self) -> Iterator[None]:
        try:
            yield
        except grpc.aio.AioRpcError as error:
            if error.code() is REFUSED:
                raise Refused(error.details() or "") from None
            if error.code() is grpc.StatusCode.UNIMPLEMENTED:
                raise no_such_method(self._method) from None
            raise self.unreachable(error.details() or error.code().name) from None
        except (asyncio.InvalidStateError, grpc.aio.BaseError):
            raise self.unreachable(STREAM_ENDED) from None
        except asyncio.CancelledError:
            # gRPC also raises this in a task that nobody cancelled, if its call was.
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise self.unreachable("The link was closed.") from None

    def unreachable(self, reason: str) -> Unreachable:
        if self._tls and (expiry := self._tls.current().expiry) < datetime.now(UTC):
            reason = expired(self._tls.files.cert, expiry)
        return Unreachable(f"No answer from {self._address}: {reason}")


class _CallerStream:
    def __init__(self, call: Any, errors: _Errors, limit: int) -> None:
        self._call = call
        self._errors = errors
        self._limit = limit
        self._end: TransportError | None = None

    async def send(self, message: bytes) -> None:
        check_size(message, self._limit)
        with self._errors():
            if self._call.done():
                await self._call.wait_for_connection()  # Raises the reason.
            await self._call.write(message)

    async def receive(self) -> bytes:
        if self._end is None:
            with self._errors():
                frame: Any = await self._call.read()
            if not isinstance(frame, bytes):
                raise self._errors.unreachable(STREAM_ENDED)
            kind, body = frame[:1], frame[1:]
            if kind == MESSAGE:
                return body
            reason = body.decode(errors="replace")
            self._end = Refused(reason) if kind == END_REFUSED else self._errors.unreachable(reason)
            self._call.cancel()
        raise self._end
