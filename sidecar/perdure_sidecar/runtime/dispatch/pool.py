"""The connected workers, and the work that waits for them."""

from dataclasses import dataclass, field

from perdure_sidecar.runtime.dispatch.queue import WorkQueue
from perdure_sidecar.runtime.dispatch.workers import Worker


@dataclass(slots=True)
class WorkerPool:
    """The state that dispatching shares: who can take work, and what is queued.

    `Dispatcher` adds and removes workers and work, and `Permits` sets the queues' limits. Once it
    is paused it has no worker to offer, though those connected may still answer.
    """

    turns: WorkQueue = field(default_factory=WorkQueue)
    activities: WorkQueue = field(default_factory=WorkQueue)
    workers: list[Worker] = field(default_factory=list)
    paused: bool = False

    @property
    def has_worker(self) -> bool:
        return bool(self.workers) and not self.paused

    def capacity(self, queue: WorkQueue) -> int:
        """How much of that queue's work the workers could hold, if there were no limits."""
        most = (
            w.traits.most_turns if queue is self.turns else w.traits.most_activities
            for w in self.workers
        )
        return sum(most) if self.has_worker else 0
