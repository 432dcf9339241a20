"""Watches the seam between sidecars and their scheduler, embedded or not."""

import asyncio
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

from perdure.jobs import SchedulerUnavailable
from perdure_scheduler.embedded import EmbeddedJobs
from perdure_scheduler.jobs import layout
from perdure_sidecar.cluster.remote_jobs import RemoteJobs

JANITOR = "new-event-janitor"


def kind_of(name):
    return "run-activity" if name.startswith("run-activity") else name


class ReminderLog:
    def __init__(self, world):
        self._world = world
        self.written = []
        self.deleted = []
        self.fired = []
        self.refuses_writes = False
        self.withholds = lambda kind: False
        """The triggers of these kinds are handed back to the scheduler as failed."""

    def kinds_written(self):
        return [kind_of(job.key.name) for job in self.written]

    def fires(self, kind):
        return sum(kind_of(job.key.name) == kind for job in self.fired)

    async def stored(self):
        """The kinds of those that the scheduler holds now."""
        return sorted(kind_of(job.key.name) for job in await self.jobs())

    async def jobs(self):
        if self._world.schedulers:
            page = await self._world.etcd.range(layout.JOBS, limit=10**6)
            return [layout.decode_job(layout.parse_job_key(k)[1], v) for k, v, _ in page.entries]
        pages = [await s.jobs.held(None, None, 10**6) for s in self._world.sidecars]
        return [job for page in pages for job in page]

    @contextmanager
    def watching(self):
        with ExitStack() as patches:
            for jobs in (EmbeddedJobs, RemoteJobs):
                patches.enter_context(patch.object(jobs, "write", self._writing(jobs.write)))
                patches.enter_context(patch.object(jobs, "run", self._running(jobs.run)))
            yield

    def _writing(self, write):
        async def watched(jobs, puts, deletes):
            if self.refuses_writes:
                await asyncio.sleep(0.01)
                raise SchedulerUnavailable("simulated: the write was refused")
            await write(jobs, puts, deletes)
            self.written += puts
            self.deleted += deletes

        return watched

    def _running(self, run):
        async def watched(jobs, listener):
            def triggered(trigger):
                if self.withholds(kind_of(trigger.job.key.name)):
                    trigger.answer(False)
                else:
                    self.fired.append(trigger.job)
                    listener.triggered(trigger)

            await run(jobs, SimpleNamespace(triggered=triggered, reconnected=listener.reconnected))

        return watched
