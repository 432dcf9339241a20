"""Reminders as a sidecar sees them, whether the scheduler is in its process or across a network.

A job names an instance and an execution and carries no payload. Delivery is at least once.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from perdure.instants import Instant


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


class JobListener(Protocol):
    """The part of a sidecar that `Jobs.run` calls, on the event loop, when jobs fire."""

    def triggered(self, trigger: Trigger) -> None:
        """Must not block or raise."""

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

    async def run(self, listener: JobListener) -> None:
        """Delivers triggers until cancelled."""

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
