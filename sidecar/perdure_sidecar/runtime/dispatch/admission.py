"""Refuses new workflows while those already accepted cannot get their first turn.

Work that waits for a limit, for a rate, at a low priority or for a worker to connect is a queue
that somebody chose, and may be long. Starts that outrun connected workers are overload, and
accepting more helps nobody.
"""

from collections import OrderedDict

from perdure.clock import Clock
from perdure_sidecar.core.errors import Unavailable
from perdure_sidecar.core.policy import DEFAULT_PRIORITY, Rate
from perdure_sidecar.runtime.dispatch.dispatcher import Dispatcher
from perdure_sidecar.runtime.dispatch.workers import Work

MAX_WAITING_TURNS = 100_000
MAX_UNSTARTED = 1000
LONGEST_WAIT = 10.0
"""Seconds. It takes both of these, so a burst that the workers soon clear is not refused."""


class Admission:
    """Refuses starts with `Unavailable` while this sidecar is overloaded.

    `TurnDriver` tells it which workflows wait for a first turn, and `WorkflowClient` checks it
    before each start. It never refuses a workflow that has been accepted.
    """

    def __init__(self, clock: Clock, dispatcher: Dispatcher) -> None:
        self._clock = clock
        self._dispatcher = dispatcher
        self._turns = dispatcher.turns
        self._unstarted: OrderedDict[Work, None] = OrderedDict()

    def awaits_first_turn(self, work: Work) -> None:
        if not (self._turns.is_limited(work.name) or work.rate or work.priority > DEFAULT_PRIORITY):
            self._unstarted[work] = None

    def forget(self, work: Work) -> None:
        self._unstarted.pop(work, None)

    def check(self, name: str) -> None:
        waiting = self._turns.waiting
        if policy := self._turns.policy:
            waiting -= self._waiting_for_rates(policy.for_workflow(name).rate_limit)
        if waiting >= MAX_WAITING_TURNS or self._is_overloaded():
            raise Unavailable(
                f"{waiting} workflows are already waiting for a worker, so this one was not "
                "started. Try again later, or add workers."
            )

    def _waiting_for_rates(self, own: Rate | None) -> int:
        """Each rate's queue has its own bound, so that a full one refuses no other workflow."""
        buckets = self._turns.buckets
        if own and buckets[own.glob].waiting >= MAX_WAITING_TURNS:
            raise Unavailable(
                f"{buckets[own.glob].waiting} workflows are already waiting for the rateLimit of "
                f"{own.glob!r}, so this one was not started. Try again later, or raise that rate."
            )
        return sum(bucket.waiting for bucket in buckets.values())

    def _is_overloaded(self) -> bool:
        if len(self._unstarted) < MAX_UNSTARTED or not self._dispatcher.has_worker:
            return False
        now = self._clock.monotonic()
        # One that a worker already has may only be a workflow whose code hangs.
        queued_at = (w.queued_at for w in self._unstarted if w.worker is None and not w.rate)
        return now - next(queued_at, now) > LONGEST_WAIT
