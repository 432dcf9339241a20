"""Folding: an activity's outcome waits in memory, and is committed along with the next turn.

This saves the fast path one commit for each activity.
"""

import asyncio
from collections.abc import Iterable
from typing import NamedTuple

from perdure_sidecar.core.instance import Instance
from perdure_sidecar.core.ledger import TaskKey
from perdure_sidecar.core.order import MAX_FOLDED_PER_TURN, may_fold
from perdure_sidecar.runtime.context import Context

MAX_HELD = 8 * MAX_FOLDED_PER_TURN
"""The most outcomes held for one instance. A wider fan-in is quicker through the inbox."""
MAX_HELD_BYTES = 16 << 20
"""The most that is held for all instances together."""
_SLACK = 0.01
"""Seconds. A timer may fire a little early."""


class _Held(NamedTuple):
    event: bytes
    since: float
    senders: list[asyncio.Future[bool]]


class Folds:
    """Holds activity outcomes until a turn commits them. `TurnDriver` fills and empties it.

    Nobody is told that a held outcome is safe before that commit. It is bounded in number, bytes
    and time, and the sender of an outcome that is released unfolded writes it to the inbox instead.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self._held: dict[str, dict[TaskKey, _Held]] = {}
        self._size = 0
        self._timer: asyncio.TimerHandle | None = None
        """One timer serves all outcomes, since nearly all are released long before they expire."""

    def holds(self, instance_id: str, task: TaskKey | None = None) -> bool:
        held = self._held.get(instance_id, ())
        return bool(held) if task is None else task in held

    def has_room(self, instance_id: str) -> bool:
        most = MAX_HELD_BYTES * self._context.settings.memory_share
        return self._size < most and len(self._held.get(instance_id, ())) < MAX_HELD

    def hold(self, instance_id: str, task: TaskKey, event: bytes) -> asyncio.Future[bool]:
        """Resolves to whether a turn committed it. A repeat gets the same answer as the first."""
        loop, context = asyncio.get_running_loop(), self._context
        held = self._held.setdefault(instance_id, {})
        if task not in held:
            if self._timer is None:
                self._timer = loop.call_later(
                    context.settings.periods.fold_wait_timeout, self._expire
                )
            held[task] = _Held(event, context.clock.monotonic(), [])
            self._size += len(event)
        held[task].senders.append(sender := loop.create_future())
        return sender

    def for_turn(self, instance: Instance) -> dict[TaskKey, bytes]:
        """The outcomes that a turn may take. Those that came after a deadline are released."""
        if (held := self._held.get(instance.id)) is None:
            return {}
        if instance.owed.alarm:
            late = [key for key, e in held.items() if not may_fold(instance, e.event)]
            self._release(instance.id, late, False, None)
        return {key: e.event for key, e in held.items() if is_awaited(instance, key)}

    def acknowledge(self, instance_id: str, tasks: Iterable[TaskKey]) -> None:
        self._release(instance_id, tasks, True, "folded")

    def refuse(self, instance_id: str, tasks: Iterable[TaskKey] | None = None) -> None:
        everything = self._held.get(instance_id, ())
        self._release(instance_id, everything if tasks is None else tasks, False, "fold_nacked")

    def refuse_all(self, *, only_unowned: bool = False) -> None:
        for instance_id in list(self._held):
            if not (only_unowned and self._context.owns(instance_id)):
                self.refuse(instance_id)

    def dismiss(self, instance_id: str) -> None:
        """Releases outcomes that no turn needs, without counting them as failures to fold."""
        self._release(instance_id, self._held.get(instance_id, ()), False, None)

    def _expire(self) -> None:
        context, self._timer = self._context, None
        too_old = context.clock.monotonic() - context.settings.periods.fold_wait_timeout
        for instance_id, held in list(self._held.items()):
            self.refuse(
                instance_id, [key for key, e in held.items() if e.since <= too_old + _SLACK]
            )
        waits = [e.since - too_old for held in self._held.values() for e in held.values()]
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(min(waits), self._expire) if waits else None

    def _release(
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
