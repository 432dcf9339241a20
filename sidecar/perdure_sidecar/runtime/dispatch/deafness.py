"""Takes turns away from a worker that keeps its stream open and answers nothing."""

import logging

from perdure_sidecar.runtime.context import Context
from perdure_sidecar.runtime.dispatch.dispatcher import Dispatcher
from perdure_sidecar.runtime.dispatch.pool import WorkerPool
from perdure_sidecar.runtime.dispatch.workers import Work, Worker

log = logging.getLogger(__name__)

TRIAL_AFTER = 4
"""In multiples of `Periods.deaf_after`: how often a deaf worker gets one turn, to see if it is
back."""


def check_workers(context: Context, pool: WorkerPool, dispatcher: Dispatcher) -> None:
    """`Engine` calls this every few seconds. It acts only if another worker could do better."""
    now, period = context.clock.monotonic(), context.settings.periods.deaf_after
    for worker in list(pool.workers):
        turns = [w for w in worker.assigned.values() if w.task_id is None and not w.given_up]
        overdue = any(
            now - max(worker.answered_at, work.assigned_at) >= period * work.patience
            for work in turns
        )
        if overdue and any(not (other is worker or other.is_deaf) for other in pool.everyone()):
            _warn(worker)
            worker.deaf_since, worker.on_trial = now, False
            for work in (*turns, *_unread_activities(worker)):
                dispatcher.take_back(work)
        elif worker.deaf_since is not None and not turns:
            worker.on_trial = now - worker.deaf_since >= period * TRIAL_AFTER


def _unread_activities(worker: Worker) -> list[Work]:
    """A silent worker may be busy with its activities, and moving those would run them twice.

    That is not so if it has never answered anything, not even a turn that it was sent before them,
    unless that turn may itself be queued behind activities that occupy all of its threads.
    """
    sent = list(worker.assigned.values())
    ahead = next(place for place, work in enumerate(sent) if work.task_id is None)
    if worker.has_answered or ahead >= worker.traits.runs_at_once:
        return []
    return [work for work in sent[ahead:] if work.task_id is not None and not work.given_up]


def _warn(worker: Worker) -> None:
    if not worker.is_deaf:
        log.warning(
            "a worker answers nothing, so its turns go to other workers; check that it is not "
            "frozen, and that activities do not occupy all of its threads",
            extra={"peer": worker.profile.peer},
        )
