"""Which instances have a janitor: the repeating reminder that backs up the fast path."""

from dataclasses import dataclass, field

from perdure_sidecar.core.instance import Instance
from perdure_sidecar.core.ledger import TaskKey
from perdure_sidecar.core.records import Fence
from perdure_sidecar.runtime.context import Context
from perdure_sidecar.runtime.reminders.writer import JANITOR, ReminderWriter

PROBE_EVERY = 8


@dataclass(slots=True)
class Janitor:
    """What one instance's janitor remembers between fires. `Triggers` reads and updates it.

    It only saves reads of the store and spots overdue activities, so losing it loses no work.
    """

    seen: Fence | None = None
    idle_fires: int = 0
    redispatched: list[TaskKey] = field(default_factory=list)

    def should_probe(self, cached: Instance | None) -> bool:
        """Whether to compare the cache with the store: on idle fires 1, 2, 4, 8, 16, 24..."""
        fence = cached.summary.fence if cached else None
        self.idle_fires = self.idle_fires + 1 if fence == self.seen else 1
        self.seen = fence
        return self.idle_fires in (1, 2, 4) or self.idle_fires % PROBE_EVERY == 0


class Janitors:
    """Tracks the instances that have a janitor, so that each is set once and removed once.

    `Reconciler` keeps one for each live instance in memory. `Effects` removes it when the instance
    ends, or is unloaded with nothing to do but wait.
    """

    def __init__(self, context: Context, reminders: ReminderWriter) -> None:
        self._context = context
        self._reminders = reminders
        self._armed: dict[str, Janitor] = {}

    def keep(self, instance: Instance) -> None:
        if instance.id not in self._armed:
            self._armed[instance.id] = Janitor()
            self._reminders.arm_janitor(instance.id, instance.execution_id)

    def fired(self, instance_id: str) -> Janitor:
        """It may be one that another sidecar armed."""
        return self._armed.setdefault(instance_id, Janitor())

    def remove(self, instance_id: str) -> None:
        if self._armed.pop(instance_id, None):
            self._reminders.disarm(instance_id, JANITOR)

    def forget_unowned(self) -> None:
        self._armed = {i: janitor for i, janitor in self._armed.items() if self._context.owns(i)}

    def rearm_all(self) -> None:
        for instance_id in self._armed:
            self._reminders.arm_janitor(instance_id, "")
