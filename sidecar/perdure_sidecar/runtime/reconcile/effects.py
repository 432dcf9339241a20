"""Commit, then act: after each commit, starts whatever the new state owes that the old did not."""

import logging
from dataclasses import dataclass

from perdure.instants import from_timestamp, seconds_between
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core.instance import NOTHING, Detail, Instance, Owed
from perdure_sidecar.core.owed import START
from perdure_sidecar.core.records import TERMINAL, Status
from perdure_sidecar.runtime.activities.driver import ActivityDriver
from perdure_sidecar.runtime.context import Context
from perdure_sidecar.runtime.dispatch.dispatcher import Dispatcher
from perdure_sidecar.runtime.instances.long_polls import Waits
from perdure_sidecar.runtime.outbox.sender import OutboxSender
from perdure_sidecar.runtime.reconcile.reconciler import Reconciler
from perdure_sidecar.runtime.reconcile.schedules import report_commit
from perdure_sidecar.runtime.reminders.alarms import AlarmReminders
from perdure_sidecar.runtime.reminders.janitors import Janitors
from perdure_sidecar.runtime.reminders.writer import NEW_EVENT, ReminderWriter
from perdure_sidecar.runtime.slots.service import Slots
from perdure_sidecar.runtime.turns.driver import TurnDriver

log = logging.getLogger(__name__)

_ENDINGS = {Status.COMPLETED: "success", Status.TERMINATED: "terminated"}


@dataclass(eq=False, repr=False)
class Effects:
    """Starts what a commit has made newly owed, and cancels what it has made needless.

    `InstanceCache` calls it through `Engine` after every commit. It never waits, and anything that
    it fails to start is found again by `Reconciler`, since it all follows from the stored state.
    """

    _context: Context
    _dispatcher: Dispatcher
    _turns: TurnDriver
    _activities: ActivityDriver
    _outbox: OutboxSender
    _reminders: ReminderWriter
    _alarms: AlarmReminders
    _janitors: Janitors
    _waits: Waits
    _reconciler: Reconciler
    _slots: Slots

    def committed(self, instance_id: str, before: Instance | None, after: Instance | None) -> None:
        if after:
            self._waits.notify(after)
            self._measure(before, after)
            _log_new_stall(before, after)
        else:
            self._waits.deleted(instance_id)
        if self._context.settings.policy.workflow_policies:
            self._slots.committed(before, after)
            if after and self._reconciler.is_outdated(after):  # It was decided before an edit.
                self._reconciler.request_reconcile(instance_id)
        if not self._context.owns(instance_id):
            # The shard moved during the commit, so its new owner has to be told.
            self._reconciler.request_reconcile(instance_id)
            return
        was, now = before.owed if before else NOTHING, after.owed if after else NOTHING
        if before and before.live and not (after and after.live):
            self._ended(instance_id, now)
        if was.alarm and now.alarm != was.alarm:
            self._alarms.disarm(instance_id, was.alarm, now.alarm)
        if self._context.settings.fast_path and _awaits_first_turn(before, was):
            self._remove_backstop(instance_id, after, now)
        if was.messages and not now.messages:
            self._outbox.emptied(instance_id)
        if after is None:
            return
        if now.alarm and now.alarm != was.alarm:
            self._reconciler.arm_alarm(after)
        for key in now.activities_since(was):
            self._activities.schedule(after, key)
        if now.messages and not _only_awaits_activities(before, after):
            self._outbox.deliver(instance_id)
        if now.turn and (not was.turn or before is None or _inbox_grew(before, after)):
            self._wake(after, first=not was.turn and _awaits_first_turn(after, now))
        self._reconciler.keep_janitor(after)

    def unloaded(self, instance: Instance) -> None:
        owes = instance.owed
        # A request for another app's activity stays for as long as that runs. The sweep covers it.
        has_messages = any(message.kind != "activity" for message in owes.messages.values())
        if instance.stalled or not (owes.needs_worker or has_messages):
            self._janitors.remove(instance.id)

    def _ended(self, instance_id: str, owes: Owed) -> None:
        self._janitors.remove(instance_id)
        self._turns.abandon(instance_id)
        self._activities.drop_unowed(instance_id, owes.activities)

    def _remove_backstop(self, instance_id: str, after: Instance | None, owes: Owed) -> None:
        if not _awaits_first_turn(after, owes):
            self._reminders.disarm(instance_id, START)

    def _wake(self, instance: Instance, first: bool) -> None:
        if not self._dispatcher.has_worker:
            return
        if self._context.settings.fast_path:
            if first:
                self._reminders.arm_backstop(instance.id, instance.execution_id)
            self._turns.wake(instance.id)
        else:
            # Dated back to the instance's creation, which puts older instances first.
            name, at = START if first else NEW_EVENT, instance.summary.created_at
            self._reminders.arm_now(instance.id, name, instance.execution_id, at)

    def _measure(self, before: Instance | None, after: Instance) -> None:
        metrics, header, summary = self._context.metrics, after.header, after.summary
        if before is None or not before.live:
            if header.HasField("schedule_used") or header.HasField("schedule"):
                report_commit(self._context, before, after)
            return
        if before.header.phase == Status.PENDING and header.HasField("first_turn_at"):
            start = pb.HistoryEvent.FromString(after.details.get(Detail.START, b""))
            due = from_timestamp(start.executionStarted.scheduledStartTimestamp)
            waited = seconds_between(max(due, summary.created_at), header.first_turn_at)
            metrics.scheduling_latency.observe(max(0, waited) * 1000, summary.name)
        if summary.status in TERMINAL:
            status = _ENDINGS.get(summary.status, "failed")
            took = seconds_between(header.first_turn_at or header.ended_at, header.ended_at)
            metrics.executions.add(summary.name, status)
            if header.timed_out:
                metrics.timeouts.add(summary.name)
            metrics.execution_latency.observe(max(0, took) * 1000, summary.name, status)


def _log_new_stall(before: Instance | None, after: Instance) -> None:
    if after.stalled and (before is None or before.header.stall != after.header.stall):
        fields = {"instance_id": after.id, "workflow": after.summary.name}
        log.warning("a workflow stalled: %s", after.header.stall.description, extra=fields)


def _awaits_first_turn(instance: Instance | None, owes: Owed) -> bool:
    return owes.turn and instance is not None and instance.summary.status == Status.PENDING


def _only_awaits_activities(before: Instance | None, after: Instance) -> bool:
    """Requests for other apps' activities stay until their outcomes, and need no new attempt."""
    last = next(reversed(after.outbox))
    return before is not None and last in before.outbox and after.outbox[last].kind == "activity"


def _inbox_grew(before: Instance, after: Instance) -> bool:
    """Whether the inbox gained an entry. Recording a stall does not, or it would never rest."""
    grew = next(reversed(after.inbox), -1) >= before.header.next_number
    return grew or after.execution_id != before.execution_id
