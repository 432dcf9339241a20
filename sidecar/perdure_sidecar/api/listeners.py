"""Binds the sidecar's ports, and starts and stops the servers on them."""

import asyncio
import errno
import logging
import os
import posixpath
import socket
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError, RawRequestMessage

from perdure_sidecar.api.grpc.servers import GrpcServer

log = logging.getLogger(__name__)

MAX_HEADER_BYTES = 64 << 10
"""Beside a daprd, for one line of an HTTP head."""

_RELAYING: dict[str, Any] = {
    "auto_decompress": False,
    "handler_cancellation": True,  # An app that hangs up ends its call in daprd too.
    "max_line_size": MAX_HEADER_BYTES,
    "max_field_size": MAX_HEADER_BYTES,
}
_READ_AHEAD_BYTES = 64 << 10
"""A connection whose body is waiting for its turn buffers twice this, and one more read."""
_FREE_PORT_ATTEMPTS = 20
"""A port that is free on one address may be taken on the next."""
_CLOSING_GRACE = 0.5
"""Seconds for replies that are on their way when the servers close."""


class CannotListen(Exception):
    """A server cannot listen on its address, so the sidecar does not start.

    The message names the port, the flag that chose it, and the remedy.
    """


@dataclass(frozen=True, slots=True)
class Endpoint:
    """The addresses on which one server listens, as given on the command line.

    It also carries the names of the flags, so that `Listeners` can cite them in an error.
    """

    port: int
    """Zero picks a free one."""
    hosts: tuple[str, ...]
    """Empty means loopback: 127.0.0.1 and, on a machine that has it, ::1."""
    port_flag: str
    hosts_flag: str


class Listeners:
    """Starts the sidecar's gRPC and HTTP servers on their ports, and stops them together.

    A server uses the same port number on all of its addresses. A port that cannot be used raises
    `CannotListen`.
    """

    def __init__(self) -> None:
        self._grpc: list[GrpcServer] = []
        self._http: list[web.AppRunner] = []

    async def serve_grpc(self, server: GrpcServer, endpoint: Endpoint) -> int:
        """Returns the port."""
        sockets = _bind(endpoint)
        host, port = sockets[0].getsockname()[:2]
        try:
            await server.start(sockets)
        except OSError as error:
            raise _refusal(endpoint, host, port, error.errno or errno.EINVAL) from None
        self._grpc.append(server)
        return int(port)

    async def serve_http(
        self,
        app: web.Application,
        endpoint: Endpoint,
        *,
        relaying: bool = False,
        read_only: bool = False,
    ) -> int:
        """Returns the port. A server that is `relaying` reads requests as daprd does.

        On one that is `read_only`, a caller that hangs up cancels its request.
        """
        sockets = _bind(endpoint)
        runner = web.AppRunner(
            app,
            access_log=None,
            read_bufsize=_READ_AHEAD_BYTES,
            logger=_ServerLog(log),
            shutdown_timeout=_CLOSING_GRACE,
            **(_RELAYING if relaying else {"handler_cancellation": read_only}),
        )
        await runner.setup()
        if server := runner.server:
            make = server.request_factory
            server.request_factory = lambda head, *rest: make(
                _with_plain_expect(_tidied(head) if relaying else head), *rest
            )
        self._http.append(runner)
        for listening in sockets:
            await web.SockSite(runner, listening, backlog=socket.SOMAXCONN).start()
        return int(sockets[0].getsockname()[1])

    async def close(self) -> None:
        await asyncio.gather(
            *(server.stop(_CLOSING_GRACE) for server in self._grpc),
            *(runner.cleanup() for runner in self._http),
        )


def host_and_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _tidied(head: RawRequestMessage) -> RawRequestMessage:
    """daprd chooses a route by the path with no dots and no doubled or final slash.

    The request's `raw_path` stays as it was sent.
    """
    url = head.url
    path = posixpath.normpath("/" + url.raw_path.lstrip("/"))
    if path == url.raw_path:
        return head
    return head._replace(url=url.with_path(path, encoded=True, keep_query=True))


def _with_plain_expect(head: RawRequestMessage) -> RawRequestMessage:
    """aiohttp quotes an Expect header that it refuses, and fails if that is not UTF-8."""
    if head.headers.get("Expect", "").isascii():
        return head
    headers = head.headers.copy()
    headers["Expect"] = "unknown"
    return head._replace(headers=type(head.headers)(headers))


class _ServerLog(logging.LoggerAdapter[logging.Logger]):
    """aiohttp logs a malformed request by quoting it, token and payload included."""

    def exception(self, msg: object, *args: object, exc_info: Any = True, **kwargs: Any) -> None:
        if isinstance(exc_info, HttpProcessingError | web.RequestPayloadError):
            log.debug("refused a malformed HTTP request")
        else:
            super().exception(msg, *args, exc_info=exc_info, **kwargs)


def _bind(endpoint: Endpoint) -> list[socket.socket]:
    """Listening sockets that share one port number."""
    hosts = _addresses(endpoint)
    attempts = 1 if endpoint.port else _FREE_PORT_ATTEMPTS
    while True:
        attempts -= 1
        port = endpoint.port
        sockets = []
        with ExitStack() as opened:
            try:
                for host in hosts:
                    sockets.append(opened.enter_context(_listen(host, port)))
                    port = sockets[0].getsockname()[1]
            except OSError as error:
                if attempts and error.errno == errno.EADDRINUSE:
                    continue
                raise _refusal(endpoint, host, port, error.errno or errno.EINVAL) from None
            opened.pop_all()
            return sockets


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family, dualstack_ipv6=host == "::")


def _addresses(endpoint: Endpoint) -> list[str]:
    if not endpoint.hosts:
        try:
            _listen("::1", 0).close()
        except OSError:
            return ["127.0.0.1"]
        return ["127.0.0.1", "::1"]
    addresses: dict[str, None] = {}
    for host in endpoint.hosts:
        try:
            found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError):
            raise CannotListen(
                f"{host!r} in {endpoint.hosts_flag} is not an address. Give IP addresses of this "
                "machine, without ports."
            ) from None
        addresses |= {str(address[0]): None for *_, address in found}
    for wildcard in ("::", "0.0.0.0"):
        if wildcard in addresses:
            return [wildcard]  # It covers the others, and binding both would clash.
    return list(addresses)


def _refusal(endpoint: Endpoint, host: str, port: int, cause: int) -> CannotListen:
    if cause == errno.EADDRINUSE:
        return CannotListen(
            f"Port {port} is already in use on {host}. Stop the program that holds it, or choose "
            f"another port with {endpoint.port_flag} (0 picks a free one)."
        )
    return CannotListen(
        f"Cannot listen on {host_and_port(host, port)}: {os.strerror(cause)}. "
        f"Check {endpoint.hosts_flag} and {endpoint.port_flag}."
    )
