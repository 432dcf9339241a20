"""One gRPC call on one HTTP/2 stream, from its headers to its status."""

import asyncio
import logging
from collections.abc import Awaitable, Coroutine, Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import ngh2

from perdure.byte_semaphore import ByteSemaphore
from perdure_sidecar.api.access import TOKEN_HEADER
from perdure_sidecar.api.grpc.calls import MAX_METADATA_BYTES, CallClosed, Metadata
from perdure_sidecar.api.grpc.limits import MessageLimits
from perdure_sidecar.api.grpc.methods import Traffic, refusing, status_of
from perdure_sidecar.api.grpc.native import wire
from perdure_sidecar.api.grpc.native.link import Link
from perdure_sidecar.api.grpc.native.requests import SMALL_BYTES, Requests
from perdure_sidecar.api.grpc.router import Router
from perdure_sidecar.api.grpc_codes import Code

log = logging.getLogger(__name__)

_TOKEN = TOKEN_HEADER.encode()
_PREFIX_BYTES = wire.PREFIX.size
_BATCH_BYTES = 64 << 10
"""A handler that has queued this much waits for it to be written."""
_LONGEST_DEADLINE_SECONDS = 365 * 24 * 3600.0
_ANSWER_LOST = (
    "a worker's answer did not arrive: it was too large, or its sender gave up. If its workflow "
    "keeps waiting, restart that worker, or give the activity a timeout"
)
_TOO_MUCH_METADATA = refusing(
    Code.RESOURCE_EXHAUSTED, f"The call's metadata is over {MAX_METADATA_BYTES} bytes. Send less."
)
_NOT_GRPC = refusing(
    Code.INVALID_ARGUMENT, "This is the gRPC port. Send HTTP requests to --dapr-http-port."
)


@dataclass(frozen=True, slots=True)
class Service:
    """What all calls of one `NativeServer` share."""

    router: Router
    limits: MessageLimits
    budgets: Mapping[Traffic, ByteSemaphore]
    tasks: set[asyncio.Task[None]] = field(default_factory=set)


class NativeCall:
    """A `Call` that `Connection` feeds with the frames of its stream.

    A worker's small answer is served as its last frame is read, with no task. Any other call gets
    a task, which is cancelled when the stream closes or the deadline passes.
    """

    __slots__ = (
        *("_began_at", "_data", "_ended", "_fields", "_finished", "_headers", "_id", "_link"),
        *("_method", "_path", "_requests", "_responded", "_service", "_task", "_timer", "trailers"),
    )

    def __init__(self, service: Service, link: Link, stream_id: int, headers: wire.Headers) -> None:
        self._service = service
        self._link = link
        self._id = stream_id
        self._headers = headers
        self._fields = fields = dict(headers)
        self._began_at = link.loop.time()
        self._data = b""
        self._ended = self._responded = self._finished = False
        self._requests: Requests | None = None
        self._task: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self.trailers: Metadata = ()
        self._path = fields.get(b":path", b"").decode(errors="replace")
        if sum(map(len, chain.from_iterable(headers))) > MAX_METADATA_BYTES:
            self._method = _TOO_MUCH_METADATA
        elif not fields.get(b"content-type", b"").startswith(b"application/grpc"):
            self._method = _NOT_GRPC
        else:
            token = fields.get(_TOKEN, b"").decode(errors="surrogateescape")
            self._method = service.router.find(self._path, token)
        if self._method.streams_requests:
            self._start_reading()
            self._start(self._serve(b""))

    # ---- For `Connection`

    def received(self, data: bytes, ended: bool) -> None:
        self._ended = ended
        if self._finished:
            self._link.acknowledge(self._id, len(data))
        elif self._requests:
            self._requests.add(data, ended)
        else:
            self._data = data = self._data + data
            if len(data) >= _PREFIX_BYTES:
                compressed, size = wire.PREFIX.unpack_from(data)
                missing = _PREFIX_BYTES + size - len(data)
                if compressed or size > SMALL_BYTES or missing < 0 or (ended and missing):
                    self._start(self._serve(self._start_reading()))
                elif ended:
                    self._serve_small(data)
            elif ended:
                self._start(self._serve(self._start_reading()))

    def closed(self) -> None:
        """The stream has ended, with a status or without."""
        if not self._finished:
            self._abandon()
            self._tidy()

    # ---- For handlers

    def peer(self) -> str:
        return self._link.peer

    def header(self, name: str) -> str:
        return self._fields.get(name.encode(), b"").decode(errors="replace")

    def metadata(self) -> Metadata:
        return wire.metadata_of(self._headers)

    def time_remaining(self) -> float | None:
        timeout = self._fields.get(b"grpc-timeout")
        if timeout is None or (seconds := wire.seconds_of(timeout)) is None:
            return None
        return max(0.0, self._began_at + seconds - self._link.loop.time())

    async def read(self) -> bytes | None:
        assert self._requests
        try:
            return await self._requests.read()
        finally:
            self._requests.release()

    async def send_headers(self, metadata: Metadata = ()) -> None:
        if self._requests and not self._method.streams_requests:
            self._requests.release()  # A call that sends its headers early may last for days.
        try:
            self._respond(wire.RESPONSE + wire.headers_of(metadata) if metadata else wire.RESPONSE)
        except ngh2.NGH2Error:
            raise CallClosed from None
        self._link.flush_soon()

    async def write(self, message: bytes) -> None:
        link, session = self._link, self._link.session
        try:
            self._queue(message)
            room = min(_BATCH_BYTES, session.stream_remote_window_size(self._id))
        except ngh2.NGH2Error:
            raise CallClosed from None
        link.flush_soon()
        if session.queued_body_size(self._id) > room:
            await link.sent(self._id)

    # ---- Serving

    def _serve_small(self, data: bytes) -> None:
        self._data = b""
        self._link.acknowledge(self._id, len(data))
        request = data[_PREFIX_BYTES:]
        if self._method.traffic is not Traffic.ANSWER:
            self._start(self._serve(request))
            return
        try:
            rest = self._method.serve(request, self)
        except Exception as error:
            self._fail(error)
            return
        if rest is None:
            self._finish(b"", wire.OK)
        else:
            self._spawn(self._complete(rest))  # The answer is passed on even if its sender leaves.

    async def _serve(self, request: bytes | Requests) -> None:
        try:
            if not isinstance(request, bytes):
                requests, request = request, await request.read_only_one()
                if self._method.traffic is Traffic.RELAYED:
                    requests.release()  # From here the relay counts it.
            serving = self._method.serve(request, self)
            del request
            self._finish(b"" if serving is None else await serving, wire.OK)
        except Exception as error:
            self._fail(error)
        except asyncio.CancelledError:
            self._finish(None, wire.status(Code.UNAVAILABLE, "The call was interrupted. Retry it."))
            raise
        finally:
            if self._requests:
                self._requests.release()

    async def _complete(self, serving: Awaitable[bytes | None]) -> None:
        try:
            self._finish(await serving, wire.OK)
        except Exception as error:
            self._fail(error)

    def _start_reading(self) -> Requests:
        self._requests = requests = Requests(
            self._link,
            self._id,
            self._method,
            self._fields.get(b"grpc-encoding", b""),
            limits=self._service.limits,
            budget=self._service.budgets[self._method.traffic],
            time_remaining=self.time_remaining(),
        )
        requests.add(self._data, self._ended)
        self._data = b""
        return requests

    def _start(self, serving: Coroutine[Any, Any, None]) -> None:
        self._task = self._spawn(serving)
        remaining = self.time_remaining()
        if remaining is not None and remaining < _LONGEST_DEADLINE_SECONDS:
            self._timer = self._link.loop.call_later(remaining, self._expire)

    def _spawn(self, serving: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task, tasks = self._link.loop.create_task(serving), self._service.tasks
        tasks.add(task)
        task.add_done_callback(tasks.discard)
        return task

    # ---- Replying

    def _respond(self, headers: wire.Headers) -> None:
        self._link.session.send_response(self._id, headers)
        self._responded = True

    def _queue(self, message: bytes) -> None:
        if not self._responded:
            self._respond(wire.RESPONSE)
        session = self._link.session
        session.send_data(self._id, wire.PREFIX.pack(0, len(message)))
        if message:
            session.send_data(self._id, message)

    def _expire(self) -> None:
        self._abandon()
        self._finish(None, wire.status(Code.DEADLINE_EXCEEDED, "Deadline Exceeded"))

    def _fail(self, error: Exception) -> None:
        self._finish(None, wire.status(*status_of(error, self._path)))

    def _finish(self, reply: bytes | None, status: wire.Headers) -> None:
        if self._finished:
            return
        link = self._link
        if self.trailers:
            status += wire.headers_of(self.trailers)
        self._tidy()
        try:
            if reply is not None:
                self._queue(reply)
            if self._responded:
                link.session.send_trailers(self._id, status)
            else:
                link.session.send_response(self._id, wire.RESPONSE + status, end_stream=True)
        except ngh2.NGH2Error:
            return  # The caller has gone.
        if not self._ended:
            link.stop_sender(self._id)
        link.flush_soon()

    def _abandon(self) -> None:
        if self._task:
            self._task.cancel()

    def _tidy(self) -> None:
        self._finished, self._task = True, None
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if self._requests:
            if self._method.traffic is Traffic.ANSWER and not self._requests.is_read:
                log.warning(_ANSWER_LOST, extra={"peer": self._link.peer, "method": self._path})
            self._requests.discard()
        elif self._data:
            self._link.acknowledge(self._id, len(self._data))
