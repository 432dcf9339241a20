"""`Jobs` on the scheduler service: triggers come from every replica, and writes go to one.

One batch of writes is under way at a time, and those made meanwhile form the next. Each batch
names a fence. After any failure a new fence is opened and the old one closed, in one transaction,
so an abandoned write that is still on its way to etcd cannot undo a later one.
"""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from random import Random

from perdure.job_messages import MAX_WRITES_PER_REQUEST, check_writes, fill
from perdure.jobs import Job, JobKey, JobListener, SchedulerUnavailable
from perdure.randomness import Backoff
from perdure.together import until_one_ends
from perdure.transport import Identity, Transport
from perdure.wire import jobs_pb2 as wire
from perdure_sidecar.cluster.job_link import JobLink

ATTEMPT_TIMEOUT_SECONDS = 2.5
"""How long one replica has to store one batch, before the next is tried."""
WRITE_TIMEOUT_SECONDS = 6.0
"""How long the replicas have, between them, to store one batch."""
MAX_QUEUED_WRITES = 100_000


class RemoteJobs:
    """`Jobs` for a sidecar in a cluster, kept by the scheduler replicas.

    Writes take effect in the order of the calls, even across a fail-over. A write that no replica
    stores in time raises `SchedulerUnavailable`.
    """

    def __init__(
        self, app: Identity, addresses: Sequence[str], transport: Transport, rng: Random
    ) -> None:
        self._rng = rng
        self._link_ready = asyncio.Event()
        self._links = [
            JobLink(address, app, transport, rng, self._link_ready.set)
            for address in dict.fromkeys(addresses)
        ]
        # Shuffled, so that an app's sidecars spread their writes over the replicas.
        self._preferred = rng.sample(self._links, len(self._links))
        self._fence = ""
        self._fenced_link: JobLink | None = None
        self._queued: dict[JobKey, Job | None] = {}
        self._waiters: list[asyncio.Future[str]] = []
        self._have_writes = asyncio.Event()
        self._running = False

    @property
    def connected_addresses(self) -> list[str]:
        """Those of the replicas that are connected and ready."""
        return [link.address for link in self._links if not link.trouble]

    @property
    def outage(self) -> str:
        troubles = (f"{link.address}: {link.trouble}" for link in self._links)
        return "" if self.connected_addresses else " ".join(troubles)

    async def run(self, listener: JobListener) -> None:
        self._running = True
        try:
            await until_one_ends(self._run_writer(), *(each.run(listener) for each in self._links))
        finally:
            self._running = False
            _resolve(self._take_queued()[1], "The sidecar is stopping.")

    def serve(self, shards: frozenset[int]) -> None:
        for link in self._links:
            link.serve(shards)

    async def write(self, puts: Sequence[Job], deletes: Sequence[JobKey]) -> None:
        check_writes(puts, deletes)
        if len(self._queued) >= MAX_QUEUED_WRITES:
            raise SchedulerUnavailable("Too many jobs are waiting to be written to the scheduler.")
        self._queued.update((job.key, job) for job in puts)
        self._queued.update(dict.fromkeys(deletes))
        self._waiters.append(outcome := asyncio.get_running_loop().create_future())
        self._have_writes.set()
        try:
            # A running writer keeps its own deadlines, which allow for the size of the queue.
            async with asyncio.timeout(None if self._running else WRITE_TIMEOUT_SECONDS):
                error = await outcome
        except TimeoutError:
            error = self._explain({})
        if error:
            raise SchedulerUnavailable(error)

    async def held(
        self, instance_id: str | None, after: JobKey | None, limit: int
    ) -> Sequence[Job]:
        request = wire.ListRequest(instance_id=instance_id, limit=limit)
        if after:
            request.after.instance_id, request.after.name = after
        reasons = []
        for link in sorted(self._preferred, key=lambda link: bool(link.trouble)):
            try:
                return await link.held(request)
            except SchedulerUnavailable as error:
                reasons.append(f"{link.address}: {error}")
        raise SchedulerUnavailable(f"No scheduler listed the jobs. {' '.join(reasons)}")

    def _take_queued(self) -> tuple[list[tuple[JobKey, Job | None]], list[asyncio.Future[str]]]:
        taken = list(self._queued.items()), self._waiters
        self._queued, self._waiters = {}, []
        self._have_writes.clear()
        return taken

    async def _run_writer(self) -> None:
        while True:
            await self._have_writes.wait()
            await self._write_queued()

    async def _write_queued(self) -> None:
        writes, waiters = self._take_queued()
        error = "The sidecar is stopping."
        try:
            for start in range(0, len(writes), MAX_WRITES_PER_REQUEST):
                await self._store(_request(writes[start : start + MAX_WRITES_PER_REQUEST]))
            error = ""
        except SchedulerUnavailable as failure:
            error = str(failure)
        finally:
            _resolve(waiters, error)

    async def _store(self, request: wire.Request) -> None:
        failures: dict[JobLink, str] = {}
        backoff = Backoff(self._rng, 0.01, 1.0)
        with suppress(TimeoutError):
            async with asyncio.timeout(WRITE_TIMEOUT_SECONDS):
                while True:
                    link = await self._ready_link()
                    try:
                        return await self._attempt(link, request)
                    except (SchedulerUnavailable, TimeoutError) as error:
                        failures[link] = str(error)
                    self._preferred.remove(link)
                    self._preferred.append(link)
                    await asyncio.sleep(backoff.next())
        raise SchedulerUnavailable(self._explain(failures))

    def _explain(self, failures: dict[JobLink, str]) -> str:
        reasons = (
            f"{link.address}: {link.trouble or failures.get(link) or 'No answer in time.'}"
            for link in self._links
        )
        return f"No scheduler stored the jobs. {' '.join(reasons)}"

    async def _ready_link(self) -> JobLink:
        while True:
            for link in self._preferred:
                if not link.trouble:
                    return link
            self._link_ready.clear()
            await self._link_ready.wait()

    async def _attempt(self, link: JobLink, request: wire.Request) -> None:
        # Until this attempt is known to have succeeded, the fence is not to be used again.
        fenced_link, self._fenced_link = self._fenced_link, None
        async with asyncio.timeout(ATTEMPT_TIMEOUT_SECONDS):
            if fenced_link is not link:
                opening = wire.Request(open_fence=wire.OpenFence(replaces=self._fence))
                self._fence = (await link.request(opening)).fence
            request.write.fence = self._fence
            await link.request(request)
        self._fenced_link = link


def _request(writes: Sequence[tuple[JobKey, Job | None]]) -> wire.Request:
    request = wire.Request()
    for key, job in writes:
        if job is None:
            request.write.deletes.add(instance_id=key.instance_id, name=key.name)
        else:
            fill(request.write.puts.add(), job)
    return request


def _resolve(waiters: Sequence[asyncio.Future[str]], error: str) -> None:
    for waiter in waiters:
        if not waiter.done():
            waiter.set_result(error)
