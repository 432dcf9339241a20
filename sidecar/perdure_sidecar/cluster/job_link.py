"""The jobs stream to one scheduler replica, reopened whenever it breaks or falls silent."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from random import Random

from google.protobuf.message import DecodeError

from perdure.job_messages import LIST_METHOD, METHOD, job_from
from perdure.jobs import Job, JobListener, SchedulerUnavailable, deliver
from perdure.randomness import Backoff
from perdure.together import raise_if_cancelled, wait_at_most
from perdure.transport import SCHEDULER, Identity, Stream, Transport, TransportError
from perdure.wire import jobs_pb2 as wire

log = logging.getLogger(__name__)

HEARTBEAT_INTERVAL_SECONDS = 1.0
STREAM_TIMEOUT_SECONDS = 5.0
"""A scheduler that has sent nothing for this long is treated as disconnected."""
SUCCESS_DELAY_SECONDS = 0.005
"""A trigger's success waits this long for a message to share, since no work waits for it."""
LIST_TIMEOUT_SECONDS = 5.0
"""How long one replica has to read one page of jobs, before the next is tried."""


class _SendBuffer:
    """Collects the contents of the next message on one stream."""

    def __init__(self) -> None:
        self.message = wire.FromSidecar()
        self.filled = asyncio.Event()

    def send_successes(self) -> None:
        if self.message.succeeded:
            self.filled.set()


class _Trigger:
    __slots__ = ("_buffer", "_id", "job")

    def __init__(self, buffer: _SendBuffer, trigger_id: int, job: Job) -> None:
        self._buffer: _SendBuffer | None = buffer
        self._id = trigger_id
        self.job = job

    def answer(self, succeeded: bool) -> None:
        # If the stream has closed, nobody reads its buffer, and the job is delivered again.
        buffer, self._buffer = self._buffer, None
        if buffer and succeeded:
            if not buffer.message.succeeded:
                asyncio.get_running_loop().call_later(SUCCESS_DELAY_SECONDS, buffer.send_successes)
            buffer.message.succeeded.append(self._id)
        elif buffer:
            buffer.message.failed.append(self._id)
            buffer.filled.set()


class JobLink:
    """A sidecar's job stream to one scheduler replica. `RemoteJobs` has one for each replica.

    It reconnects when the stream breaks or falls silent. Requests under way then fail, and the
    scheduler delivers unanswered triggers again.
    """

    def __init__(
        self,
        address: str,
        app: Identity,
        transport: Transport,
        rng: Random,
        became_ready: Callable[[], None],
    ) -> None:
        self.address = address
        self.trouble = "Not connected yet."
        """Empty while the replica is connected and ready."""
        self._app = app
        self._transport = transport
        self._became_ready = became_ready
        self._backoff = Backoff(rng, longest=1.0)
        self._shards: frozenset[int] = frozenset()
        self._buffer: _SendBuffer | None = None
        self._replies: dict[int, asyncio.Future[wire.Reply]] = {}
        self._last_request = 0

    def serve(self, shards: frozenset[int]) -> None:
        self._shards = shards
        if self._buffer:
            self._buffer.message.serve.CopyFrom(wire.Serve(shards=sorted(shards)))
            self._buffer.filled.set()

    async def request(self, request: wire.Request) -> wire.Reply:
        """Raises `SchedulerUnavailable`. The caller sets the deadline."""
        if (buffer := self._buffer) is None:
            raise SchedulerUnavailable(self.trouble)
        request_id = request.id = self._last_request = self._last_request + 1
        self._replies[request_id] = asyncio.get_running_loop().create_future()
        # There is one writer, so any request that is still here is one that it gave up on.
        buffer.message.request.CopyFrom(request)
        buffer.filled.set()
        try:
            reply = await self._replies[request_id]
        finally:
            del self._replies[request_id]
        if reply.error:
            raise SchedulerUnavailable(reply.error)
        return reply

    async def held(self, request: wire.ListRequest) -> list[Job]:
        """Raises `SchedulerUnavailable`."""
        request.app.namespace, request.app.app_id = self._app.namespace, self._app.app_id
        try:
            reply = await self._transport.call(
                self.address,
                LIST_METHOD,
                request.SerializeToString(),
                expect=SCHEDULER,
                timeout=LIST_TIMEOUT_SECONDS,
            )
            return [job_from(job) for job in wire.ListReply.FromString(reply).jobs]
        except (TransportError, DecodeError) as error:
            raise SchedulerUnavailable(str(error)) from None

    async def run(self, listener: JobListener) -> None:
        while True:
            try:
                await self._connect(listener)
            except* (TransportError, DecodeError, TimeoutError) as group:
                self._set_trouble(str(group.exceptions[0]) or "The connection fell silent.")
            finally:
                self._buffer = None
                self.trouble = self.trouble or "Disconnected."
                for waiting in self._replies.values():
                    if not waiting.done():
                        waiting.set_result(wire.Reply(error=self.trouble))
            raise_if_cancelled()
            await asyncio.sleep(self._backoff.next())

    async def _connect(self, listener: JobListener) -> None:
        loop = asyncio.get_running_loop()
        async with (
            asyncio.timeout(STREAM_TIMEOUT_SECONDS) as deadline,
            self._transport.stream(self.address, METHOD, expect=SCHEDULER) as stream,
        ):
            buffer = self._buffer = _SendBuffer()
            hello = wire.Hello(namespace=self._app.namespace, app_id=self._app.app_id)
            buffer.message.hello.CopyFrom(hello)
            self.serve(self._shards)
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._send(stream, buffer), name="job stream sender")
                epoch = 0
                while True:
                    message = wire.FromScheduler.FromString(await stream.receive())
                    deadline.reschedule(loop.time() + STREAM_TIMEOUT_SECONDS)
                    self._set_trouble(message.trouble)
                    if message.ready_epoch not in (0, epoch):
                        epoch = message.ready_epoch
                        self._backoff.reset()
                        self._became_ready()
                        listener.reconnected()
                    self._handle(message, buffer, listener)

    def _handle(
        self, message: wire.FromScheduler, buffer: _SendBuffer, listener: JobListener
    ) -> None:
        for reply in message.replies:
            if (waiting := self._replies.get(reply.id)) and not waiting.done():
                waiting.set_result(reply)
        for trigger in message.triggers:
            deliver(_Trigger(buffer, trigger.id, job_from(trigger.job)), listener.triggered)

    async def _send(self, stream: Stream, buffer: _SendBuffer) -> None:
        # When this fails, so does the receiver, which is the one that learns the reason.
        with suppress(TransportError):
            while True:
                buffer.filled.clear()
                message, buffer.message = buffer.message, wire.FromSidecar()
                await stream.send(message.SerializeToString())
                await wait_at_most(HEARTBEAT_INTERVAL_SECONDS, buffer.filled.wait())

    def _set_trouble(self, trouble: str) -> None:
        if trouble == self.trouble:
            return
        self.trouble = trouble
        if trouble:
            log.warning(
                "a scheduler is unavailable", extra={"address": self.address, "reason": trouble}
            )
        else:
            log.info("connected to a scheduler", extra={"address": self.address})
