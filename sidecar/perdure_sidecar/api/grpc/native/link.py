"""The sending side of one HTTP/2 connection, which all of its calls share."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

import ngh2

from perdure_sidecar.api.grpc.calls import CallClosed

_WRITE_BYTES = 256 << 10


class Link:
    """Writes what the calls of one connection have queued in its HTTP/2 session.

    Whatever is queued in one pass of the event loop goes out in one write. Nothing is taken from
    the session while the socket is full, so a call's unsent bytes can always be counted.
    """

    def __init__(
        self, session: ngh2.Connection, transport: asyncio.Transport, flush: Callable[[], None]
    ) -> None:
        """`flush` has to call `write`, and then handle the session's events."""
        self.session = session
        self.loop = asyncio.get_running_loop()
        host, port = (transport.get_extra_info("peername") or ("", 0))[:2]
        self.peer = f"ipv6:[{host}]:{port}" if ":" in host else f"ipv4:{host}:{port}"
        self.socket_is_full = False
        self._transport = transport
        self._flush = flush
        self._flush_is_due = False
        self._writers: dict[int, asyncio.Future[None]] = {}
        self._unwanted: set[int] = set()

    def flush_soon(self) -> None:
        if not self._flush_is_due:
            self._flush_is_due = True
            self.loop.call_soon(self._flush)

    def write(self) -> None:
        self._flush_is_due = False
        while not self.socket_is_full:
            if data := self.session.data_to_send(_WRITE_BYTES):
                self._transport.write(data)
            if len(data) < _WRITE_BYTES:
                if self._writers or self._unwanted:
                    self._written()
                return

    async def sent(self, stream_id: int) -> None:
        """Waits until all of a stream's messages have left the session."""
        self._writers[stream_id] = sent = self.loop.create_future()
        try:
            await sent
        finally:
            del self._writers[stream_id]

    def acknowledge(self, stream_id: int, size: int) -> None:
        """Lets the caller send that many more bytes."""
        try:
            self.session.acknowledge_received_data(size, stream_id)
        except ngh2.NGH2Error:
            return  # The connection is closing.
        self.flush_soon()

    def widen(self, stream_id: int, window: int) -> None:
        try:
            self.session.set_local_window_size(window, stream_id=stream_id)
        except ngh2.NGH2Error:
            raise CallClosed from None
        self.flush_soon()

    def stop_sender(self, stream_id: int) -> None:
        """Tells a caller to send no more, once the status has gone. A reset would overtake that."""
        self._unwanted.add(stream_id)

    def _written(self) -> None:
        unsent = self.session.queued_body_size
        for stream_id, sent in self._writers.items():
            if not sent.done() and not unsent(stream_id):
                sent.set_result(None)
        for stream_id in [stream_id for stream_id in self._unwanted if not unsent(stream_id)]:
            self._unwanted.remove(stream_id)
            with suppress(ngh2.NGH2Error):
                self.session.stream_remote_window_size(stream_id)  # It may have closed since.
                self.session.reset_stream(stream_id, ngh2.ErrorCode.NO_ERROR)
                self.flush_soon()
