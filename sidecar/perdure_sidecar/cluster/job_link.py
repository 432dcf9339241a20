"""The jobs stream to one scheduler replica, reopened whenever it breaks or falls silent."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from random import Random

from google.protobuf.message import DecodeError

from perdure.job_messages import LIST_METHOD, METHOD, job_from
from perdure.jobs import Job, JobListener, SchedulerUnavailable
from perdure.randomness import Backoff
from perdure.together import raise_if_cancelled
from perdure.transport import SCHEDULER, Identity, Stream, Transport, TransportError
from perdure.wire import jobs_pb2 as wire

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class RemoteJobsSettings:
    """Periods are in seconds."""

    beat_interval: float = 1.0
    silence: float = 5.0
    """A scheduler that has sent nothing for this long is taken for gone."""
    longest_reconnect_delay: float = 1.0
    attempt_deadline: float = 2.5
    """For one replica to store one batch, before the next is tried."""
    write_deadline: float = 6.0
    """For any replica to store one batch."""
    list_deadline: float = 5.0
    """For one replica to read one page of jobs, before the next is tried."""
    max_queued_writes: int = 100_000


class _Outbox:
    """What the next message on one stream will say."""

    def __init__(self) -> None:
        self.message = wire.FromSidecar()
        self.filled = asyncio.Event()


class _Trigger:
    __slots__ = ("_id", "_outbox", "job")

    def __init__(self, outbox: _Outbox, trigger_id: int, job: Job) -> None:
        self._outbox: _Outbox | None = outbox
        self._id = trigger_id
        self.job = job

    def answer(self, succeeded: bool) -> None:
        # If the stream has closed, nobody reads its outbox, and the job is delivered again.
        outbox, self._outbox = self._outbox, None
        if outbox:
            (outbox.message.succeeded if succeeded else outbox.message.failed).append(self._id)
            outbox.filled.set()


class JobLink:
    def __init__(
        self,
        address: str,
        app: Identity,
        transport: Transport,
        rng: Random,
        settings: RemoteJobsSettings,
        became_ready: Callable[[], None],
    ) -> None:
        self.address = address
        self.trouble = "Not connected yet."
        """Empty while the replica is connected and ready."""
        self._app = app
        self._transport = transport
        self._settings = settings
        self._became_ready = became_ready
        longest = settings.longest_reconnect_delay
        self._backoff = Backoff(rng, shortest=longest / 20, longest=longest)
        self._shards: frozenset[int] = frozenset()
        self._outbox: _Outbox | None = None
        self._replies: dict[int, asyncio.Future[wire.Reply]] = {}
        self._last_request = 0

    def serve(self, shards: frozenset[int]) -> None:
        self._shards = shards
        if self._outbox:
            self._outbox.message.serve.CopyFrom(wire.Serve(shards=sorted(shards)))
            self._outbox.filled.set()

    async def request(self, request: wire.Request) -> wire.Reply:
        """Raises `SchedulerUnavailable`. The caller sets the deadline."""
        if (outbox := self._outbox) is None:
            raise SchedulerUnavailable(self.trouble)
        request_id = request.id = self._last_request = self._last_request + 1
        self._replies[request_id] = asyncio.get_running_loop().create_future()
        # There is one writer, so any request that is still here is one that it gave up on.
        outbox.message.request.CopyFrom(request)
        outbox.filled.set()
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
                timeout=self._settings.list_deadline,
            )
            return [job_from(job) for job in wire.ListReply.FromString(reply).jobs]
        except (TransportError, DecodeError) as error:
            raise SchedulerUnavailable(str(error)) from None

    async def run(self, listener: JobListener) -> None:
        while True:
            try:
                await self._connect(listener)
            except* (TransportError, DecodeError, TimeoutError) as group:
                self._note(str(group.exceptions[0]) or "The connection fell silent.")
            finally:
                self._outbox = None
                self.trouble = self.trouble or "Disconnected."
                for waiting in self._replies.values():
                    if not waiting.done():
                        waiting.set_result(wire.Reply(error=self.trouble))
            raise_if_cancelled()
            await asyncio.sleep(self._backoff.next())

    async def _connect(self, listener: JobListener) -> None:
        loop = asyncio.get_running_loop()
        async with (
            asyncio.timeout(self._settings.silence) as silence,
            self._transport.stream(self.address, METHOD, expect=SCHEDULER) as stream,
        ):
            outbox = self._outbox = _Outbox()
            hello = wire.Hello(namespace=self._app.namespace, app_id=self._app.app_id)
            outbox.message.hello.CopyFrom(hello)
            self.serve(self._shards)
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._send(stream, outbox), name="job stream sender")
                epoch = 0
                while True:
                    message = wire.FromScheduler.FromString(await stream.receive())
                    silence.reschedule(loop.time() + self._settings.silence)
                    self._note(message.trouble)
                    if message.ready_epoch not in (0, epoch):
                        epoch = message.ready_epoch
                        self._backoff.reset()
                        self._became_ready()
                        listener.reconnected()
                    self._handle(message, outbox, listener)

    def _handle(self, message: wire.FromScheduler, outbox: _Outbox, listener: JobListener) -> None:
        for reply in message.replies:
            if (waiting := self._replies.get(reply.id)) and not waiting.done():
                waiting.set_result(reply)
        for trigger in message.triggers:
            listener.triggered(_Trigger(outbox, trigger.id, job_from(trigger.job)))

    async def _send(self, stream: Stream, outbox: _Outbox) -> None:
        # When this fails, so does the receiver, which is the one that learns the reason.
        with suppress(TransportError):
            while True:
                outbox.filled.clear()
                message, outbox.message = outbox.message, wire.FromSidecar()
                await stream.send(message.SerializeToString())
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._settings.beat_interval):
                        await outbox.filled.wait()

    def _note(self, trouble: str) -> None:
        if trouble == self.trouble:
            return
        self.trouble = trouble
        if trouble:
            log.warning(
                "a scheduler is unavailable", extra={"address": self.address, "reason": trouble}
            )
        else:
            log.info("connected to a scheduler", extra={"address": self.address})
