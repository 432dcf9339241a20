"""The connected workers, and the work that waits for them."""

import asyncio
from collections.abc import Collection
from dataclasses import dataclass, field

from perdure.limits import WORKFLOW
from perdure_sidecar.runtime.dispatch.queue import WorkQueue
from perdure_sidecar.runtime.dispatch.workers import TURN_WINDOW, Work, Worker

IDLE_CHECK_SECONDS = 0.05


@dataclass(slots=True)
class WorkerPool:
    """The state that dispatching shares: who can take work, and what is queued.

    `Dispatcher` adds and removes workers and work, and `Permits` sets the queues' limits. Once it
    is paused it has no worker to offer, though those connected may still answer.
    """

    turns: WorkQueue = field(default_factory=WorkQueue)
    activities: WorkQueue = field(default_factory=WorkQueue)
    workers: list[Worker] = field(default_factory=list)
    remote_workers: list[Worker] = field(default_factory=list)
    paused: bool = False
    departed: list[Worker] | None = None
    """From `until_idle` to `release_departed`, the workers that have left with activities.

    An SDK that is shut down closes its stream first, and goes on running those until it is killed.
    So they keep their slots and claims, and no other replica starts them meanwhile.
    """

    @property
    def has_worker(self) -> bool:
        return bool(self.workers) and not self.paused

    async def until_idle(self) -> None:
        """Returns when no connected worker has any work."""
        departed = self.departed = self.departed or []
        while any(w.assigned and w not in departed for w in self.workers):  # noqa: ASYNC110
            await asyncio.sleep(IDLE_CHECK_SECONDS)

    def release_departed(self) -> None:
        departed, self.departed = self.departed, None
        for worker in departed or ():
            worker.close()

    def everyone(self) -> list[Worker]:
        return self.workers + self.remote_workers

    def may_have_workflow(self, name: str, but: Collection[str] = ()) -> bool:
        """Whether a worker on any replica, besides those ids, is not known to lack it."""
        return any(w.id not in but and name not in w.missing_workflows for w in self.everyone())

    def may_have_activity(self, name: str) -> bool:
        return any(name not in worker.missing_activities for worker in self.everyone())

    def suited(self, work: Work) -> list[Worker]:
        """The workers that are the best choice for it, whether or not they have room now.

        Having the code matters most, then answering, then being connected to this sidecar.
        """
        if len(self.workers) == 1 and not self.remote_workers:
            return self.workers
        if work.preferred and work.preferred in self.everyone():
            return [work.preferred]
        if best := [worker for worker in self.workers if not any(_drawbacks(worker, work))]:
            return best
        everyone = self.everyone()
        least = min((_drawbacks(worker, work) for worker in everyone), default=None)
        return [worker for worker in everyone if _drawbacks(worker, work) == least]

    def queue_of(self, kind: str) -> WorkQueue:
        return self.turns if kind == WORKFLOW else self.activities

    def capacity(self, queue: WorkQueue) -> int:
        """How much of that queue's work the workers could hold, if there were no limits."""
        if queue is not self.turns:
            most = (worker.most_activities for worker in self.workers)
        else:
            most = (
                TURN_WINDOW if queue.has_priorities else w.traits.most_turns for w in self.workers
            )
        return sum(most) if self.has_worker else 0


def _drawbacks(worker: Worker, work: Work) -> tuple[bool, bool, bool, bool]:
    is_deaf = worker.is_deaf and not (worker.on_trial and work.task_id is None)
    lacks = work.name in worker.missing_for(work)
    return lacks, worker.id in work.avoided, is_deaf, worker.is_remote
