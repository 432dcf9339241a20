"""Writes reminders in the background, so that no reply waits for the scheduler.

A reminder that is never written delays work and cannot lose it: the sweep derives it again.
"""

import asyncio
import logging
from collections.abc import Sequence
from itertools import islice

from perdure.instants import Instant, after
from perdure.jobs import Job, JobKey, Jobs, SchedulerUnavailable
from perdure_sidecar.core.ledger import TaskKey
from perdure_sidecar.core.owed import START
from perdure_sidecar.core.receipts import CLOCK_TOLERANCE
from perdure_sidecar.runtime.context import Context

log = logging.getLogger(__name__)

NEW_EVENT = "new-event"
JANITOR = "new-event-janitor"
RUN_ACTIVITY = "run-activity"

MAX_BATCH = 1000
MAX_UNWRITTEN = 100_000
"""Past this, while the scheduler is away, the oldest are left to the sweep."""


def activity_reminder(task: TaskKey) -> str:
    return f"{RUN_ACTIVITY}-{task.task_id}-{task.execution_id}"


def task_of(job: Job) -> TaskKey:
    tail = job.key.name.removeprefix(f"{RUN_ACTIVITY}-")
    return TaskKey(job.execution_id, int(tail.removesuffix(f"-{job.execution_id}")))


class ReminderWriter:
    """Queues reminders to be set or removed, and writes them to the scheduler in batches.

    Setting and removing never wait. The last request for a reminder wins, and is retried while the
    scheduler is away. `Effects`, `Reconciler`, `Sweep`, `Janitors` and `ActivityDriver` call it.
    """

    def __init__(self, context: Context, jobs: Jobs) -> None:
        self._context = context
        self._jobs = jobs
        self._unwritten: dict[JobKey, Job | None] = {}
        self._deferred: dict[JobKey, tuple[Job, float]] = {}
        self._detached: dict[JobKey, None] = {}
        self._has_unwritten = asyncio.Event()
        self._has_deferred = asyncio.Event()
        self._wrote = asyncio.Event()

    def arm(self, instance_id: str, name: str, execution_id: str, at: Instant) -> None:
        """A one-shot reminder, retried until it succeeds."""
        job = self._one_shot(instance_id, name, execution_id, at)
        self._deferred.pop(job.key, None)
        self._queue(job.key, job)

    def arm_now(self, instance_id: str, name: str, execution_id: str, since: Instant) -> None:
        """Those with an earlier `since` fire first, and no scheduler's clock holds one back."""
        at = after(min(since, self._context.clock.now()), -CLOCK_TOLERANCE)
        self.arm(instance_id, name, execution_id, at)

    def arm_backstop(self, instance_id: str, execution_id: str) -> None:
        at = after(self._context.clock.now(), self._context.settings.periods.start_backstop)
        self._defer(self._one_shot(instance_id, START, execution_id, at))

    def arm_janitor(self, instance_id: str, execution_id: str) -> None:
        period = self._context.settings.periods.janitor_period
        first = after(self._context.clock.now(), period)
        self._defer(Job(JobKey(instance_id, JANITOR), execution_id, first, period=period))

    def disarm(self, instance_id: str, name: str) -> None:
        key = JobKey(instance_id, name)
        if self._deferred.pop(key, None) is None:
            self._queue(key, None)

    async def room(self) -> None:
        """Waits for the full batches that are queued now, so bulk writes delay no urgent ones."""
        for _ in range(len(self._unwritten) // MAX_BATCH):
            if len(self._unwritten) < MAX_BATCH:
                return
            self._wrote.clear()
            await self._wrote.wait()

    async def flushed(self) -> None:
        """Waits until the scheduler has stored everything that is queued."""
        while self._has_unwritten.is_set():
            self._wrote.clear()
            await self._wrote.wait()

    async def held(self, last: JobKey | None) -> Sequence[Job]:
        """The next `MAX_BATCH` of the app's reminders. It may raise `SchedulerUnavailable`."""
        return await self._jobs.held(None, last, MAX_BATCH)

    def start(self) -> None:
        self._context.tasks.spawn_critical(self._write_forever(), "reminders")
        self._context.tasks.spawn_critical(self._release_deferred(), "deferred reminders")

    def abandon(self) -> None:
        """At shutdown: counts what will now be left to the sweep."""
        for key in self._detached:
            self._count(key, "reminder_arm_detached_skipped_shutdown", "escalate_skipped_shutdown")

    def _one_shot(self, instance_id: str, name: str, execution_id: str, at: Instant) -> Job:
        retry = self._context.rng.uniform(0.05, 2)
        return Job(JobKey(instance_id, name), execution_id, at, retry_interval=retry)

    def _defer(self, job: Job) -> None:
        """Most workflows are past needing these before they are written."""
        delay = self._context.settings.periods.backstop_delay
        self._deferred.pop(job.key, None)
        self._deferred[job.key] = job, self._context.clock.monotonic() + delay
        self._has_deferred.set()

    def _queue(self, key: JobKey, job: Job | None) -> None:
        self._unwritten[key] = job
        self._has_unwritten.set()

    async def _release_deferred(self) -> None:
        while await self._has_deferred.wait():
            await asyncio.sleep(self._context.settings.periods.backstop_delay / 2)
            now = self._context.clock.monotonic()
            for key in [key for key, (_, due) in self._deferred.items() if due <= now]:
                self._queue(key, self._deferred.pop(key)[0])
            if not self._deferred:
                self._has_deferred.clear()

    async def _write_forever(self) -> None:
        backoff, failing = self._context.backoff(), False
        while await self._has_unwritten.wait():
            keys = list(islice(self._unwritten, MAX_BATCH))
            batch = {key: self._unwritten.pop(key) for key in keys}
            try:
                await self._write(batch)
            except SchedulerUnavailable as error:
                if not failing:
                    log.warning("cannot write reminders, and will keep trying: %s", error)
                failing = True
                self._put_back(batch)
                await asyncio.sleep(backoff.next())
                continue
            backoff.reset()
            failing = False
            self._wrote.set()
            for key in keys if self._detached else ():
                self._detached.pop(key, None)
            if not self._unwritten:
                self._has_unwritten.clear()

    async def _write(self, batch: dict[JobKey, Job | None]) -> None:
        """After an unexpected error it tries one reminder at a time, to find the one at fault."""
        try:
            await self._jobs.write(
                [job for job in batch.values() if job],
                [key for key, job in batch.items() if not job],
            )
        except SchedulerUnavailable:
            raise
        except Exception as error:
            if len(batch) == 1:
                [key] = batch
                self._count(key, "reminder_arm_detached_failed", "escalate_failed")
                self._context.log.report(
                    "cannot write a reminder, so it is left to the sweep", error, key.instance_id
                )
                return
            self._context.log.report("cannot write a reminder in a batch", error)
            for key, job in batch.items():
                await self._write({key: job})

    def _put_back(self, batch: dict[JobKey, Job | None]) -> None:
        for key, job in batch.items():
            if job and key not in self._detached:
                self._detached[key] = None
                self._count(key, "reminder_arm_detached", "escalate_failed")
        self._unwritten = batch | self._unwritten
        for key in list(islice(self._unwritten, max(0, len(self._unwritten) - MAX_UNWRITTEN))):
            self._detached.pop(key, None)
            if self._unwritten.pop(key):
                self._count(key, "reminder_arm_detached_failed", "escalate_failed")

    def _count(self, key: JobKey, of_wake: str, of_escalation: str) -> None:
        metrics = self._context.metrics
        if key.name in (NEW_EVENT, START):
            metrics.wakes.add(of_wake)
        elif key.name.startswith(RUN_ACTIVITY) and self._context.settings.fast_path:
            metrics.drives.add(of_escalation)
