"""Completion folding: activity outcomes that wait in memory for the next turn's commit.

Nobody is told that a held outcome is safe before that commit. One that is let go unfolded takes
the ordinary way, into the inbox.
"""

import asyncio
from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

from perdure_sidecar.core.instance import Instance
from perdure_sidecar.core.ledger import TaskKey
from perdure_sidecar.runtime.context import Context

MAX_PER_TURN = 128
MAX_HELD = 8 * MAX_PER_TURN
"""For one instance. A turn takes its whole inbox, so a wider fan-in is quicker that way."""
MAX_HELD_BYTES = 32 << 20
"""For all instances."""
_SLACK = 0.01
"""Seconds. A timer may fire a little early."""


class _Held(NamedTuple):
    event: bytes
    since: float
    senders: list[asyncio.Future[bool]]


class Folds:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._held: dict[str, dict[TaskKey, _Held]] = {}
        self._size = 0
        self._cap: asyncio.TimerHandle | None = None
        """One for all, as nearly every outcome is let go long before its time is up."""

    def holds(self, instance_id: str, task: TaskKey | None = None) -> bool:
        held = self._held.get(instance_id, ())
        return bool(held) if task is None else task in held

    def has_room(self, instance_id: str) -> bool:
        return self._size < MAX_HELD_BYTES and len(self._held.get(instance_id, ())) < MAX_HELD

    def hold(self, instance_id: str, task: TaskKey, event: bytes) -> asyncio.Future[bool]:
        """Resolves to whether it was committed. A repeat joins the first and shares its fate."""
        loop, context = asyncio.get_running_loop(), self._context
        held = self._held.setdefault(instance_id, {})
        if task not in held:
            if self._cap is None:
                self._cap = loop.call_later(
                    context.settings.periods.fold_wait_timeout, self._expire
                )
            held[task] = _Held(event, context.clock.monotonic(), [])
            self._size += len(event)
        held[task].senders.append(sender := loop.create_future())
        return sender

    def for_turn(self, instance: Instance) -> dict[TaskKey, bytes]:
        held = self._held.get(instance.id, {})
        awaited = ((key, e.event) for key, e in held.items() if is_awaited(instance, key))
        return dict(islice(awaited, MAX_PER_TURN))

    def acknowledge(self, instance_id: str, tasks: Iterable[TaskKey]) -> None:
        self._let_go(instance_id, tasks, True, "folded")

    def refuse(self, instance_id: str, tasks: Iterable[TaskKey] | None = None) -> None:
        everything = self._held.get(instance_id, ())
        self._let_go(instance_id, everything if tasks is None else tasks, False, "fold_nacked")

    def refuse_all(self, *, only_unowned: bool = False) -> None:
        for instance_id in list(self._held):
            if not (only_unowned and self._context.owns(instance_id)):
                self.refuse(instance_id)

    def dismiss(self, instance_id: str) -> None:
        """Lets go of outcomes that no turn will want, which is no failure of folding."""
        self._let_go(instance_id, self._held.get(instance_id, ()), False, None)

    def _expire(self) -> None:
        context = self._context
        too_old = context.clock.monotonic() - context.settings.periods.fold_wait_timeout
        for instance_id, held in list(self._held.items()):
            self.refuse(
                instance_id, [key for key, e in held.items() if e.since <= too_old + _SLACK]
            )
        waits = [e.since - too_old for held in self._held.values() for e in held.values()]
        loop = asyncio.get_running_loop()
        self._cap = loop.call_later(min(waits), self._expire) if waits else None

    def _let_go(
        self, instance_id: str, tasks: Iterable[TaskKey], committed: bool, status: str | None
    ) -> None:
        held, metrics = self._held.get(instance_id), self._context.metrics
        if held is None:
            return
        for entry in [held.pop(task) for task in list(tasks) if task in held]:
            self._size -= len(entry.event)
            if status:
                metrics.folds.add(status)
                metrics.fold_latency.observe(self._context.ms_since(entry.since))
            for sender in entry.senders:
                if not sender.done():
                    sender.set_result(committed)
        if not held:
            del self._held[instance_id]


def is_awaited(instance: Instance, key: TaskKey) -> bool:
    task = instance.ledger.activities.get(key)
    return task is not None and task.outbox_number is None
