"""Calls and streams of bytes between processes. An address is `host:port`."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Protocol, TypeAlias

from perdure.transport.identity import Identity

MAX_MESSAGE_BYTES = 160 * 1024 * 1024
"""The default limit on one message. Sending a larger one raises `Refused`."""


class TransportError(Exception):
    """The base of the two errors that a call or a stream raises: `Unreachable` and `Refused`."""


class Unreachable(TransportError):
    """No answer came. The handler may have run, may run yet, and may run more than once.

    That covers a peer that is down or is not the one expected, a passed deadline, and a handler
    that raised anything but `Refused`.
    """


class Refused(TransportError):
    """Raised by a handler, and again in its caller with the same message, cut at 2,000 bytes.

    The transport raises it too, for an unknown method or a message over the limit.
    """


class UnknownMethod(Refused):
    """The peer answered that it has no such method. It is an older release, or another program."""


class CannotListen(Exception):
    """A server could not open its port.

    The command that started it prints the message, which gives the cause and the remedy, and exits.
    """


class Stream(Protocol):
    """A two-way stream of messages between a caller and a `StreamHandler`, ordered each way.

    One task may send while another receives, but two may not do the same at once. Cancelling a
    `send` or a `receive` may break the stream, so put a timeout around its whole use.
    """

    async def send(self, message: bytes) -> None:
        """Returning does not mean delivery. May wait for a slow peer, or raise `Unreachable`."""

    async def receive(self) -> bytes:
        """Raises `Unreachable` once the stream has ended, or `Refused` if its handler did.

        What a handler sent before it ended is delivered first.
        """


UnaryHandler: TypeAlias = Callable[[bytes, Identity | None], Awaitable[bytes]]
"""Takes the request and the caller, who is None without TLS. Cancelled if the caller gives up."""

StreamHandler: TypeAlias = Callable[[Stream, Identity | None], Awaitable[None]]
"""The stream ends when it returns. If the caller leaves, it is cancelled or gets `Unreachable`."""


class Handlers:
    """The handlers that a server serves, by method name, such as `placement.Leave`.

    Services add theirs before `Transport.serve` is called. A method can have only one.
    """

    def __init__(self) -> None:
        self.unary: dict[str, UnaryHandler] = {}
        self.streams: dict[str, StreamHandler] = {}

    def add_unary(self, method: str, handler: UnaryHandler) -> None:
        self._check_unused(method)
        self.unary[method] = handler

    def add_stream(self, method: str, handler: StreamHandler) -> None:
        self._check_unused(method)
        self.streams[method] = handler

    def _check_unused(self, method: str) -> None:
        if method in self.unary or method in self.streams:
            raise ValueError(f"The method {method!r} already has a handler.")


class Server(Protocol):
    """A listening server, which `Transport.serve` returns so that its owner can close it."""

    @property
    def address(self) -> str:
        """Where it listens, with the port that was chosen if 0 was asked for."""

    async def close(self, grace: float = 0) -> None:
        """Takes no new call, and cancels the handlers still running after `grace` seconds."""


class Transport(Protocol):
    """How a process calls and serves other sidecars and schedulers. Each process has one.

    With TLS, a call reaches only a server that proves that it is `expect`.
    """

    async def call(
        self, address: str, method: str, request: bytes, *, expect: Identity, timeout: float
    ) -> bytes:
        """Raises `Unreachable` or `Refused`. It does not retry, or wait for a peer that is down."""

    def stream(
        self, address: str, method: str, *, expect: Identity
    ) -> AbstractAsyncContextManager[Stream]:
        """Leaving the block ends the stream at once, and may lose what was last sent.

        A failure to connect raises `Unreachable` on entry or on first use. A peer that goes
        silent is noticed within about 8 seconds.
        """

    async def serve(self, address: str, handlers: Handlers) -> Server:
        """Raises `CannotListen`. Handlers run in copies of this call's `contextvars` context."""

    async def close(self) -> None:
        """Closes the servers and connections that are still open."""
