"""One sidecar's stream: its writes and answers come in, and replies and triggers go out.

Nothing limits how many triggers are unanswered, so those that a sidecar holds delay no others.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from random import Random

from perdure.clock import Clock
from perdure.job_messages import MAX_WRITES_PER_REQUEST, check_writes, fill, job_from
from perdure.jobs import JobKey
from perdure.placement import ALL_SHARDS
from perdure.randomness import new_id
from perdure.together import wait_at_most
from perdure.transport import Identity, Stream
from perdure.wire import jobs_pb2 as wire
from perdure_scheduler.engine import Tick
from perdure_scheduler.jobs.health import Health
from perdure_scheduler.jobs.metrics import TYPE, JobMetrics
from perdure_scheduler.jobs.owned import OwnedJobs
from perdure_scheduler.jobs.store import FenceClosed, JobStore
from perdure_scheduler.kv.protocol import KeyValueError, Unavailable
from perdure_scheduler.settings import SchedulerSettings

log = logging.getLogger(__name__)

_TRIGGERS_PER_MESSAGE = 500
_REQUESTS_AT_ONCE = 8


@dataclass(frozen=True, slots=True)
class ReplicaContext:
    """What a replica's sessions and sidecar streams share. `JobService` builds it once."""

    clock: Clock
    rng: Random
    settings: SchedulerSettings
    metrics: JobMetrics
    health: Health
    jobs: OwnedJobs
    store: Callable[[], JobStore | None]


class SidecarStream:
    """The scheduler's end of one sidecar's job stream, which `JobService` runs for each connection.

    However the stream ends, its unanswered triggers are delivered again and its fence is closed.
    """

    def __init__(self, replica: ReplicaContext, stream: Stream, app: Identity) -> None:
        self._replica = replica
        self._stream = stream
        self._app = app
        self._fence = ""
        self._requests = 0
        self._replies: list[wire.Reply] = []
        self._unsent: deque[Tick] = deque()
        self._unanswered: dict[int, tuple[Tick, float]] = {}
        self._last_trigger = 0
        self._must_send = asyncio.Event()

    def send_soon(self) -> None:
        self._must_send.set()

    async def run(self, first: wire.FromSidecar) -> None:
        """Never returns: it raises a group of `Unreachable`, `TimeoutError` or `DecodeError`."""
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._send(), name="job stream sender")
                message = first
                while True:
                    self._handle(message, tasks)
                    async with asyncio.timeout(self._replica.settings.stream_timeout):
                        message = wire.FromSidecar.FromString(await self._stream.receive())
        finally:
            self._replica.jobs.declare(self._app, self._deliver, frozenset())
            lost = [*(tick for tick, _ in self._unanswered.values()), *self._unsent]
            self._replica.metrics.parked.add(TYPE, amount=len(lost))
            for tick in lost:
                tick.redeliver()
            self._close_fence()

    def _deliver(self, tick: Tick) -> None:
        self._unsent.append(tick)
        self._must_send.set()

    async def _send(self) -> None:
        health = self._replica.health
        while True:
            self._must_send.clear()
            message = wire.FromScheduler(
                ready_epoch=health.epoch, trouble=health.trouble, replies=self._replies
            )
            self._replies.clear()
            now = self._replica.clock.monotonic()
            for _ in range(min(len(self._unsent), _TRIGGERS_PER_MESSAGE)):
                if (tick := self._unsent.popleft()).entry.live:
                    self._last_trigger += 1
                    self._unanswered[self._last_trigger] = tick, now
                    fill(message.triggers.add(id=self._last_trigger).job, tick.job)
            await self._stream.send(message.SerializeToString())
            if self._unsent:
                await asyncio.sleep(0)
                continue
            await wait_at_most(self._replica.settings.heartbeat_interval, self._must_send.wait())

    def _handle(self, message: wire.FromSidecar, tasks: asyncio.TaskGroup) -> None:
        if message.HasField("serve"):
            shards = ALL_SHARDS.intersection(message.serve.shards)
            self._replica.jobs.declare(self._app, self._deliver, shards)
        self._answer(message.succeeded, succeeded=True)
        self._answer(message.failed, succeeded=False)
        if not message.HasField("request"):
            return
        if self._requests < _REQUESTS_AT_ONCE:
            self._requests += 1
            tasks.create_task(self._serve(message.request), name="job request")
        else:
            self._reply(wire.Reply(id=message.request.id, error="Too many writes are under way."))

    def _answer(self, trigger_ids: Iterable[int], *, succeeded: bool) -> None:
        metrics, now = self._replica.metrics, self._replica.clock.monotonic()
        for trigger_id in trigger_ids:
            if sent := self._unanswered.pop(trigger_id, None):
                tick, sent_at = sent
                tick.answer(succeeded)
                (metrics.triggered if succeeded else metrics.failed).add(TYPE)
                metrics.latency.observe((now - sent_at) * 1000, TYPE)

    async def _serve(self, request: wire.Request) -> None:
        reply = wire.Reply(id=request.id)
        try:
            if (store := self._replica.store()) is None:
                raise Unavailable(self._replica.health.trouble)
            if request.HasField("open_fence"):
                self._close_fence()
                self._fence = reply.fence = new_id(self._replica.rng)
                await store.open_fence(self._app, reply.fence, request.open_fence.replaces)
            elif request.HasField("write"):
                await self._write(store, request.write)
            else:
                log.warning("refused a request of an unknown kind", extra={"app": str(self._app)})
                reply.error = "This scheduler does not know the request. Upgrade the scheduler."
        except (KeyValueError, FenceClosed, ValueError) as error:
            reply.error = str(error) or type(error).__name__
            self._replica.metrics.not_created.add(TYPE, amount=len(request.write.puts))
        finally:
            self._requests -= 1
        self._reply(reply)

    async def _write(self, store: JobStore, write: wire.Write) -> None:
        if len(write.puts) + len(write.deletes) > MAX_WRITES_PER_REQUEST:
            raise ValueError(f"A request holds more than {MAX_WRITES_PER_REQUEST} writes.")
        puts = [job_from(job) for job in write.puts]
        deletes = [JobKey(key.instance_id, key.name) for key in write.deletes]
        check_writes(puts, deletes)
        await store.write(self._app, write.fence, puts, deletes)
        self._replica.metrics.created.add(TYPE, amount=len(puts))
        self._replica.metrics.deleted.add(TYPE, amount=len(deletes))

    def _reply(self, reply: wire.Reply) -> None:
        self._replies.append(reply)
        self._must_send.set()

    def _close_fence(self) -> None:
        if self._fence and (store := self._replica.store()):
            store.close_fence_soon(self._app, self._fence)
