"""One replica's job service.

It works in sessions. A session holds one lease and one unbroken view of etcd. When either is lost
(an outage, a freeze, a compaction, a wipe) the replica forgets its jobs and starts a new session,
so there is one way to recover from everything. Sidecars' streams outlive sessions.
"""

import asyncio
import logging
from contextlib import suppress
from functools import partial
from random import Random

from google.protobuf.message import DecodeError

from perdure.clock import Clock
from perdure.job_messages import LIST_METHOD, MAX_LISTED, METHOD, fill
from perdure.jobs import JobKey
from perdure.metrics import Registry
from perdure.together import until_one_ends
from perdure.transport import Handlers, Identity, Refused, Stream, Unreachable
from perdure.wire import jobs_pb2 as wire
from perdure_scheduler.jobs.compaction import SpaceReclaimer, measure_periodically
from perdure_scheduler.jobs.health import Health
from perdure_scheduler.jobs.listing import list_jobs
from perdure_scheduler.jobs.metrics import JobMetrics
from perdure_scheduler.jobs.owned import OwnedJobs
from perdure_scheduler.jobs.session import Session
from perdure_scheduler.jobs.store import JobStore
from perdure_scheduler.jobs.streams import ReplicaContext, SidecarStream
from perdure_scheduler.kv.protocol import KeyValue, KeyValueError
from perdure_scheduler.settings import SchedulerSettings

log = logging.getLogger(__name__)


class JobService:
    """Stores sidecars' jobs in etcd, and fires those in the partitions that this replica owns.

    A job whose write was acknowledged fires at least once, unless it is deleted, or etcd is wiped
    or fills up. `Scheduler` mounts its handlers and runs it.
    """

    def __init__(
        self,
        replica_id: str,
        replica_count: int,
        kv: KeyValue,
        clock: Clock,
        rng: Random,
        registry: Registry,
        settings: SchedulerSettings,
    ) -> None:
        self._kv = kv
        metrics = JobMetrics(registry)
        jobs = OwnedJobs(clock, metrics, self._finished)
        registry.before_scrape(lambda: metrics.held.set(len(jobs.engine)))
        self.parked = jobs.parked
        self.health = Health(clock, self._notify_sidecars)
        self._replica = ReplicaContext(
            clock, rng, settings, metrics, self.health, jobs, self._store
        )
        space = SpaceReclaimer(kv, clock, metrics, settings)
        self._new_session = partial(Session, replica_id, replica_count, kv, self._replica, space)
        self._session = self._new_session()
        self._streams: list[SidecarStream] = []

    def mount(self, handlers: Handlers) -> None:
        handlers.add_stream(METHOD, self._connect)
        handlers.add_unary(LIST_METHOD, self._list)

    async def run(self) -> None:
        """Runs until it is cancelled. It recovers from etcd's errors, and raises any other."""
        replica = self._replica
        try:
            await until_one_ends(
                replica.jobs.engine.run(),
                self._run_sessions(),
                measure_periodically(self._kv, replica.metrics, replica.settings.compact_interval),
            )
        finally:
            self.health.fail("The scheduler is stopping.", logging.INFO)

    async def leave(self) -> None:
        """After `run` has ended: hands the partitions over now, not when the lease lapses."""
        with suppress(KeyValueError, TimeoutError):
            async with asyncio.timeout(self._replica.settings.stop_deadline):
                await self._session.leave()

    async def _run_sessions(self) -> None:
        while True:
            try:
                await self._session.run()
            except KeyValueError as error:
                self.health.fail(str(error))
            await self.leave()
            self._session = self._new_session()
            await asyncio.sleep(self._replica.settings.retry_delay)

    def _store(self) -> JobStore | None:
        return self._session.store

    def _finished(self, app: Identity, key: JobKey, revision: int) -> None:
        if store := self._store():
            store.delete_soon(app, key, revision)

    def _notify_sidecars(self) -> None:
        for stream in self._streams:
            stream.send_soon()

    async def _connect(self, stream: Stream, caller: Identity | None) -> None:
        metrics = self._replica.metrics
        try:
            async with asyncio.timeout(self._replica.settings.stream_timeout):
                first = wire.FromSidecar.FromString(await stream.receive())
            sidecar = SidecarStream(self._replica, stream, self._identify(first.hello, caller))
            self._streams.append(sidecar)
            try:
                await sidecar.run(first)
            finally:
                self._streams.remove(sidecar)
        except* Unreachable:
            log.debug("a sidecar closed its job stream")
        except* TimeoutError:
            metrics.sidecar_errors.add("silent")
        except* DecodeError:
            log.warning("ended a job stream that sent a malformed message")
            metrics.sidecar_errors.add("malformed")

    async def _list(self, raw: bytes, caller: Identity | None) -> bytes:
        try:
            request = wire.ListRequest.FromString(raw)
        except DecodeError:
            raise Refused("The request is not one for a list of jobs.") from None
        app = self._identify(request.app, caller)
        if request.limit > MAX_LISTED:
            raise Refused(f"A page holds at most {MAX_LISTED} jobs. Ask for fewer.")
        only = request.instance_id if request.HasField("instance_id") else None
        after = JobKey(request.after.instance_id, request.after.name)
        try:
            jobs = await list_jobs(
                self._kv, app, only, after if request.HasField("after") else None, request.limit
            )
        except KeyValueError as error:
            raise Unreachable(str(error)) from None
        reply = wire.ListReply()
        for job in jobs:
            fill(reply.jobs.add(), job)
        return reply.SerializeToString()

    def _identify(self, hello: wire.Hello, caller: Identity | None) -> Identity:
        claimed = Identity(hello.namespace, hello.app_id)
        if caller is not None and caller != claimed:
            problem = (
                f"The sidecar's certificate is for {caller}, but it runs as {claimed}. "
                "Give it the certificate of its own namespace and app id."
            )
        elif not all(0 < len(name) <= 253 for name in (claimed.namespace, claimed.app_id)):
            problem = "A sidecar needs a namespace and an app id, each of at most 253 characters."
        else:
            return caller or claimed
        self._replica.metrics.sidecar_errors.add("identity")
        raise Refused(problem)
