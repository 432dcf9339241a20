"""The gRPC server that sidecars and schedulers listen on for each other's calls."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import grpc

from perdure.transport.addresses import where_to_listen
from perdure.transport.grpc.options import (
    END,
    END_REFUSED,
    MESSAGE,
    PATH_PREFIX,
    REFUSED,
    GrpcSettings,
)
from perdure.transport.handling import STREAM_ENDED, check_size, for_caller
from perdure.transport.identity import Identity
from perdure.transport.protocol import CannotListen, Handlers, Refused, Unreachable
from perdure.transport.tls import ServedCertificate, WatchedFiles, identity_among

_CLOSE_TIMEOUT_SECONDS = 5.0
"""Seconds for a caller to read the end of its stream, and for cancelled handlers to return."""


class GrpcServer:
    """Serves a set of handlers on one port, and tells each handler who its caller is.

    With TLS, a caller needs a certificate that names an identity, and replaced certificate files
    are used from the next handshake. The gRPC transport makes one for each address it listens on.
    """

    def __init__(
        self,
        address: str,
        handlers: Handlers,
        settings: GrpcSettings,
        tls: WatchedFiles | None,
        insecure: bool,
    ) -> None:
        host, port = where_to_listen(address, may_expose=insecure or tls is not None)
        self._handlers = handlers
        self._limit = settings.max_message_bytes
        self._tls = tls
        self._running: set[asyncio.Task[Any]] = set()
        methods: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {}
        for method in handlers.unary:
            methods[method] = grpc.unary_unary_rpc_method_handler(partial(self._unary, method))
        for method in handlers.streams:
            methods[method] = grpc.stream_stream_rpc_method_handler(partial(self._stream, method))
        self._server = grpc.aio.server(
            handlers=[grpc.method_handlers_generic_handler(PATH_PREFIX.strip("/"), methods)],
            options=settings.server_options(),
        )
        try:
            if tls:
                credentials = reloading_credentials(tls.current, authenticate_clients=True)
                port = self._server.add_secure_port(f"{host}:{port}", credentials)
            else:
                port = self._server.add_insecure_port(f"{host}:{port}")
        except RuntimeError:
            raise CannotListen(
                f"Cannot listen on {host}:{port}: the port is in use, or the address is not this "
                "host's. Stop the process that holds it, or choose another."
            ) from None
        self.address = f"{host}:{port}"

    async def start(self) -> None:
        await self._server.start()

    async def close(self, grace: float = 0) -> None:
        await self._server.stop(grace or None)
        if self._running:
            await asyncio.wait(self._running, timeout=_CLOSE_TIMEOUT_SECONDS)

    async def _unary(self, method: str, request: bytes, context: Any) -> bytes:
        self._track()
        try:
            reply = await self._handlers.unary[method](request, self._caller(context))
            return check_size(reply, self._limit)
        except Exception as error:
            reported = for_caller(method, error)
        context.set_code(REFUSED if isinstance(reported, Refused) else grpc.StatusCode.UNAVAILABLE)
        context.set_details(str(reported))
        return b""

    async def _stream(self, method: str, _requests: object, context: Any) -> None:
        self._track()
        stream = _HandlerStream(context, self._limit)
        end = END + STREAM_ENDED.encode()
        try:
            await self._handlers.streams[method](stream, self._caller(context))
        except Exception as error:
            reported = for_caller(method, error)
            end = (END_REFUSED if isinstance(reported, Refused) else END) + str(reported).encode()
        with suppress(Unreachable, TimeoutError):
            async with asyncio.timeout(_CLOSE_TIMEOUT_SECONDS):
                await stream.write(end)
                while True:
                    await stream.receive()

    def _track(self) -> None:
        if task := asyncio.current_task():
            self._running.add(task)
            task.add_done_callback(self._running.discard)

    def _caller(self, context: Any) -> Identity | None:
        if self._tls is None:
            return None
        uris = context.auth_context().get("peer_uri", ())
        if identity := identity_among(uri.decode(errors="replace") for uri in uris):
            return identity
        raise Refused(
            "The caller's certificate names no identity. Issue it with exactly one URI like "
            "spiffe://<trust domain>/ns/<namespace>/<app id>."
        )


class _HandlerStream:
    """gRPC allows one read and one write at a time, and goes on with one that was cancelled.

    So each is kept until it is done, and the next one waits for it.
    """

    def __init__(self, context: Any, limit: int) -> None:
        self._context = context
        self._limit = limit
        self._reading: asyncio.Task[bytes | None] | None = None
        self._writing: asyncio.Task[bool] | None = None

    async def send(self, message: bytes) -> None:
        await self.write(MESSAGE + check_size(message, self._limit))

    async def write(self, frame: bytes) -> None:
        if self._writing is None or await asyncio.shield(self._writing):
            self._writing = asyncio.create_task(self._write(frame))
        if not await asyncio.shield(self._writing):
            raise Unreachable(STREAM_ENDED)

    async def receive(self) -> bytes:
        self._reading = self._reading or asyncio.create_task(self._read())
        message = await asyncio.shield(self._reading)
        if message is None:
            raise Unreachable(STREAM_ENDED)
        self._reading = None
        return message

    async def _write(self, frame: bytes) -> bool:
        try:
            await self._context.write(frame)
        except grpc.aio.BaseError:
            return False
        return True

    async def _read(self) -> bytes | None:
        with suppress(grpc.aio.BaseError):
            if isinstance(message := await self._context.read(), bytes):
                return message
        return None


def reloading_credentials(
    current: Callable[[], ServedCertificate], *, authenticate_clients: bool
) -> grpc.ServerCredentials:
    """Serves what `current` returns at each handshake. gRPC calls it from threads of its own."""
    served = current()

    def configuration() -> grpc.ServerCertificateConfiguration:
        return grpc.ssl_server_certificate_configuration([(served.key, served.chain)], served.roots)

    def changed() -> Any:
        nonlocal served
        if (latest := current()) is served:
            return None
        served = latest
        return configuration()

    return grpc.dynamic_ssl_server_credentials(configuration(), changed, authenticate_clients)
