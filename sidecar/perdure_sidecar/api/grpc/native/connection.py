"""One app's connection: bytes in, libnghttp2's events out to the calls, and keep-alive."""

import asyncio
import logging
import socket
from contextlib import suppress
from typing import Any, cast

import ngh2

from perdure_sidecar.api.grpc.limits import PING_AFTER_SECONDS, PING_TIMEOUT_SECONDS
from perdure_sidecar.api.grpc.native.call import NativeCall, Service
from perdure_sidecar.api.grpc.native.link import Link

log = logging.getLogger(__name__)

MAX_STREAMS = 100_000
"""Far above the limit on open waits, so that a worker's answers never queue behind those."""

_TICK_SECONDS = 1.0
_LARGEST_WINDOW = 2**31 - 1
_UNLIMITED = (2**32, 2**32)
_CONFIGURATION = ngh2.Configuration(
    auto_window_update=False,
    # Passing any of these closes the connection, and an app may cancel all of its waits at once.
    stream_reset_rate_limit=_UNLIMITED,
    glitch_rate_limit=_UNLIMITED,
    max_inbound_header_list_size=1 << 20,
    max_inbound_header_count=16_384,
    max_continuations=64,
    max_send_header_block_length=256 << 10,
)


class Connection(asyncio.Protocol):
    """Serves the calls of one connection. `NativeServer` makes one for each that it accepts.

    When the connection ends for any reason, all of its calls are cancelled.
    """

    def __init__(self, service: Service, connections: set["Connection"]) -> None:
        self._service = service
        self._connections = connections
        self._session = ngh2.Connection(ngh2.Role.SERVER, _CONFIGURATION)
        self._calls: dict[int, NativeCall] = {}
        self._silent_ticks = 0
        self._over = False
        self.lost: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._link = Link(self._session, self._transport, self._flush)
        self._connections.add(self)
        self._session.initiate_connection({ngh2.Setting.MAX_CONCURRENT_STREAMS: MAX_STREAMS})
        # Streams whose messages wait for room must not use up the window that all streams share.
        self._session.set_local_window_size(_LARGEST_WINDOW)
        self._link.flush_soon()
        self._timer = self._link.loop.call_later(_TICK_SECONDS, self._tick)

    def data_received(self, data: bytes) -> None:
        if self._over:
            return
        self._silent_ticks = 0
        try:
            self._session.receive_data(data)
        except (ngh2.NGH2Error, ValueError) as error:
            log.debug("closing a connection that broke the rules of HTTP/2: %s", error)
            self.abort()
            return
        self._link.flush_soon()
        self._handle_events()

    def pause_writing(self) -> None:
        self._link.socket_is_full = True

    def resume_writing(self) -> None:
        self._link.socket_is_full = False
        self._silent_ticks = 0  # The peer is reading, and a ping may be queued behind the rest.
        self._link.flush_soon()

    def connection_lost(self, exc: Exception | None) -> None:
        self._end_calls()
        self._timer.cancel()
        self._connections.discard(self)
        self.lost.set_result(None)
        del self._link  # It refers back to this, and the session may hold large replies.

    def go_away(self) -> None:
        """Takes no new call, and closes once the open ones have ended."""
        with suppress(ngh2.NGH2Error):
            self._session.send_goaway()
        self._link.flush_soon()

    def abort(self) -> None:
        self._end_calls()
        self._transport.abort()

    def _flush(self) -> None:
        if self._over or self._transport.is_closing():
            return
        try:
            self._link.write()
        except ngh2.NGH2Error as error:
            log.warning("closing a connection that cannot be written to: %s", error)
            self.abort()
            return
        self._handle_events()

    def _handle_events(self) -> None:
        calls = self._calls
        event: Any
        for event in self._session.events():
            kind = type(event)
            if kind is ngh2.DataReceived:
                if call := calls.get(event.stream_id):
                    call.received(event.data, event.end_stream)
            elif kind is ngh2.RequestReceived:
                stream_id = event.stream_id
                call = NativeCall(self._service, self._link, stream_id, event.headers)
                calls[stream_id] = call
                if event.end_stream:
                    call.received(b"", True)
            elif kind is ngh2.StreamClosed:
                if call := calls.pop(event.stream_id, None):
                    call.closed()
            elif kind is ngh2.TrailersReceived:
                if call := calls.get(event.stream_id):
                    call.received(b"", True)
            elif kind is ngh2.ConnectionClosed:
                self._end_calls()
                # Closing with input unread would reset the connection, and lose the last statuses.
                if not self._transport.is_closing():
                    self._transport.write_eof()

    def _end_calls(self) -> None:
        self._over = True
        while self._calls:
            self._calls.popitem()[1].closed()

    def _tick(self) -> None:
        """Silence is counted in ticks, so that a pause of this process is not the peer's fault."""
        self._silent_ticks += 1
        if self._silent_ticks > PING_AFTER_SECONDS + PING_TIMEOUT_SECONDS:
            self.abort()
            return
        if self._silent_ticks == PING_AFTER_SECONDS + 1:
            with suppress(ngh2.NGH2Error):
                self._session.ping()
            self._link.flush_soon()
        self._timer = self._link.loop.call_later(_TICK_SECONDS, self._tick)
