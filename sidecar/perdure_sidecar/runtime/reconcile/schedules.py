"""Tells the log and the metrics what schedules have done, and which of them cannot run."""

import logging

from perdure.wire import schedules_pb2 as sc
from perdure_sidecar.core import schedule_ids
from perdure_sidecar.core.instance import Instance
from perdure_sidecar.core.schedules import damage_of
from perdure_sidecar.runtime.context import Context

log = logging.getLogger(__name__)


def report_commit(context: Context, before: Instance | None, after: Instance) -> None:
    was, now = before.header.schedule if before else sc.Progress(), after.header.schedule
    name, metrics = schedule_ids.name_of(after.id), context.metrics
    known = before.outbox if before else {}
    outcomes = {
        "started": sum(number not in known for number in after.outbox),
        "missed": now.missed - was.missed,
        "overlapped": now.overlapped - was.overlapped,
    }
    for outcome, count in outcomes.items():
        if count > 0:
            metrics.schedule_runs.add(name, outcome, amount=count)
    if now.missed > was.missed:
        fields = {"schedule": name, "count": now.missed - was.missed}
        log.warning("a schedule was behind, and skipped some of its due times", extra=fields)
    if now.refused > was.refused:
        metrics.schedule_problems.add(name, "refused", amount=now.refused - was.refused)
        log.warning("a schedule's start was refused. %s", now.problem, extra={"schedule": name})
    if now.retry_at > was.retry_at:
        _report_unreadable(context, name, now.problem)


def report_damage(context: Context, instance: Instance) -> None:
    if instance.damage and schedule_ids.is_row(instance.id):
        name = schedule_ids.name_of(instance.id)
        _report_unreadable(context, name, damage_of(name, instance.damage))


def _report_unreadable(context: Context, name: str, why: str) -> None:
    context.metrics.schedule_problems.add(name, "unreadable")
    context.log.report(f"schedule {name!r} cannot run", why)
