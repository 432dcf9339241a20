"""Reminders as a sidecar sees them, whether the scheduler is in its process or across a network.

A job names an instance and an execution and carries no payload. Delivery is at least once.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

from perdure.instants import Instant

log = logging.getLogger(__name__)


class JobKey(NamedTuple):
    """Identifies a job within one app of one namespace. Writing a key again replaces it."""

    instance_id: str
    name: str


@dataclass(frozen=True, slots=True)
class Job:
    """A reminder for one execution of a workflow instance, which fires once or repeatedly.

    The sidecar writes it through `Jobs` and gets it back, unchanged, in each `Trigger`.
    """

    key: JobKey
    execution_id: str
    due_at: Instant
    """The first fire, or the only one. A time in the past fires at once, oldest first."""
    period: float | None = None
    """Seconds between the ticks of a repeating job. Missed ticks collapse into one."""
    retry_interval: float | None = None
    """Seconds from a failed tick to its retry, without end. None drops the tick."""


class Trigger(Protocol):
    """One firing of a job, which the sidecar's `JobListener` must answer.

    It has no deadline, and that job does not fire again until it is answered. A job written under
    the same key meanwhile is a new job: it fires at its own time, and the answer to the old one
    does not affect it.
    """

    @property
    def job(self) -> Job: ...

    def answer(self, succeeded: bool) -> None:
        """Never blocks or raises. Only the first answer counts."""


T = TypeVar("T", bound=Trigger)


def deliver(trigger: T, receiver: Callable[[T], None]) -> None:
    """An error in `receiver` fails only this trigger, so that its job's retry policy applies."""
    try:
        receiver(trigger)
    except Exception:
        instance_id, name = trigger.job.key
        fields = {"instance_id": instance_id, "reminder": name}
        log.exception("could not handle a reminder", extra=fields)
        trigger.answer(False)


class JobListener(Protocol):
    """The part of a sidecar that `Jobs.run` calls, on the event loop, when jobs fire."""

    def triggered(self, trigger: Trigger) -> None:
        """Must not block. If it raises, the error is logged and the trigger has failed."""

    def reconnected(self) -> None:
        """Jobs may have been lost: the scheduler was out of reach, or its storage was wiped."""


class SchedulerUnavailable(Exception):
    """No scheduler answered a call of `Jobs` in time.

    A write may or may not have been stored, and the caller can safely repeat it.
    """


class Jobs(Protocol):
    """Where a sidecar's runtime keeps its reminders, each of which fires at least once.

    `EmbeddedJobs` implements it within the process, and `RemoteJobs` on the scheduler service.
    """

    @property
    def connected_addresses(self) -> Sequence[str]:
        """The schedulers that can be reached now. An embedded one has no address."""

    @property
    def outage(self) -> str:
        """Why no scheduler can store or deliver jobs now. It is empty while one can."""

    async def run(self, listener: JobListener) -> None:
        """Delivers triggers until cancelled. If it raises, the process has to stop."""

    def serve(self, shards: frozenset[int]) -> None:
        """Asks for the triggers of instances in these shards. Those of other shards wait."""

    async def write(self, puts: Sequence[Job], deletes: Sequence[JobKey]) -> None:
        """Stores and removes jobs; no key appears twice in a call, and a put overwrites.

        Returns once all are stored, or raises `SchedulerUnavailable` within a bounded time.
        """

    async def held(
        self, instance_id: str | None, after: JobKey | None, limit: int
    ) -> Sequence[Job]:
        """The app's stored jobs, or one instance's, whichever sidecar wrote or serves them.

        The order is fixed, and keeps an instance's jobs together. `after` is the last job of the
        page before, and a page shorter than `limit` is the last. May raise `SchedulerUnavailable`.
        """
