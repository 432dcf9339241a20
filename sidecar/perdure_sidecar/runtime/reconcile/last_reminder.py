"""What an app's last replica leaves with the scheduler, so that its backlog stays visible.

A sidecar outlives its worker, and writes no reminder for work that it cannot run. With no replica
left to sweep, nothing would show that the work is there.
"""

from contextlib import aclosing
from functools import partial

from perdure.placement import ALL_SHARDS, shard_of
from perdure_sidecar.core.owed import alarm_name
from perdure_sidecar.core.records import Status, Summary
from perdure_sidecar.core.restore import intact_header
from perdure_sidecar.runtime.context import Context
from perdure_sidecar.runtime.instances.reads import pages
from perdure_sidecar.runtime.reconcile.sweep import END_OF_TIME
from perdure_sidecar.runtime.reminders.alarms import AlarmReminders, shard_key
from perdure_sidecar.runtime.reminders.writer import ReminderWriter


async def leave_reminders(
    context: Context, reminders: ReminderWriter, alarms: AlarmReminders
) -> None:
    """The earliest work is enough, since the replica that it brings back sweeps for the rest."""
    for row in await context.store.due(ALL_SHARDS, END_OF_TIME, None, 1):
        if row.due_at is not None and row.due_at <= alarms.horizon():
            name = alarm_name(row.status, intact_header(row))
            reminders.arm(row.instance_id, name, row.execution_id, row.due_at)
        elif row.due_at is not None:
            reminders.arm(*shard_key(shard_of(row.instance_id)), "", row.due_at)
    async with aclosing(pages(partial(context.store.needing_worker, ALL_SHARDS))) as scan:
        async for page in scan:
            if ready := next(filter(_could_run, page), None):
                reminders.arm_now(*shard_key(shard_of(ready.instance_id)), "", ready.updated_at)
                break
    await reminders.flushed()


def _could_run(row: Summary) -> bool:
    header = intact_header(row)
    awaits_slot = header is not None and header.queued and not header.owes_activities
    return row.status != Status.STALLED and not awaits_slot
