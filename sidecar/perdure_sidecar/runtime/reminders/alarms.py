"""Which alarms have a reminder: those that are near, and each shard's earliest distant one.

The scheduler would otherwise hold a job for every workflow that sleeps or is retained.
"""

from collections.abc import Mapping
from functools import cache
from itertools import count

from perdure.instants import Instant, after
from perdure.jobs import Job, JobKey
from perdure.placement import shard_of
from perdure_sidecar.core.instance import Alarm
from perdure_sidecar.runtime.context import Context
from perdure_sidecar.runtime.reminders.writer import ReminderWriter

NEXT_ALARM = "next-alarm"
"""A shard's reminder. The first release takes it for the alarm of an instance that does not exist,
which does no harm."""


@cache
def shard_key(shard: int) -> JobKey:
    """A job is routed by its instance id, so this makes up one that falls in the shard."""
    ids = (f"shard-{shard}-{number}" for number in count())
    return JobKey(next(each for each in ids if shard_of(each) == shard), NEXT_ALARM)


class AlarmReminders:
    """Gives a near alarm its own reminder, and leaves a distant one to the sweep.

    Each shard also has a reminder that is due no later than its earliest distant alarm. The sweep
    moves that on before it is due, so it fires only if no sidecar has been sweeping the shard.
    `Effects`, `Reconciler` and `Sweep` call it.
    """

    def __init__(self, context: Context, reminders: ReminderWriter) -> None:
        self._context = context
        self._reminders = reminders
        self._written: dict[int, Instant] = {}
        """When each shard's reminder is due."""
        self._armed_during_scan: dict[int, Instant] = {}

    def horizon(self) -> Instant:
        """The last instant that is near. It leaves the sweep a whole interval to be late by."""
        context = self._context
        return after(context.clock.now(), 2 * context.settings.periods.sweep_interval)

    def is_near(self, alarm: Alarm | None) -> bool:
        return alarm is not None and alarm.at <= self.horizon()

    def arm(self, instance_id: str, execution_id: str, alarm: Alarm) -> None:
        if self.is_near(alarm):
            self._reminders.arm(instance_id, alarm.name, execution_id, alarm.at)
            return
        shard, at = shard_of(instance_id), alarm.at
        self._armed_during_scan[shard] = min(at, self._armed_during_scan.get(shard, at))
        if shard not in self._written or at < self._written[shard]:
            self._write(shard, at)

    def disarm(self, instance_id: str, alarm: Alarm, successor: Alarm | None) -> None:
        """Removes the alarm's reminder, if it has one that its successor's will not overwrite."""
        overwritten = successor and successor.name == alarm.name and self.is_near(successor)
        if not overwritten and self.is_near(alarm):
            self._reminders.disarm(instance_id, alarm.name)

    def begin_scan(self) -> None:
        """The sweep is about to read the store, and may miss what is committed from now on."""
        self._armed_during_scan.clear()

    def end_scan(
        self, shards: frozenset[int], earliest: Mapping[int, Instant], *, rewrite: bool
    ) -> None:
        """Moves these shards' reminders to their `earliest` distant alarms, or removes them."""
        for shard in sorted(shards & self._context.shards):
            known = (earliest.get(shard), self._armed_during_scan.get(shard))
            at = min((each for each in known if each is not None), default=None)
            if at is None:
                if self._written.pop(shard, None) is not None:
                    self._reminders.disarm(*shard_key(shard))
            elif rewrite or at != self._written.get(shard):
                self._write(shard, at)

    def adopt(self, job: Job) -> None:
        """Notes a shard's reminder that an earlier owner wrote, for the next scan to correct."""
        self._written.setdefault(shard_of(job.key.instance_id), job.due_at)

    def _write(self, shard: int, at: Instant) -> None:
        self._written[shard] = at
        self._reminders.arm(*shard_key(shard), "", at)
