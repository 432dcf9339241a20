"""Turns that were sent and got no answer: their stream was lost, or only the answer was."""

import logging

from perdure_sidecar.runtime.context import Context
from perdure_sidecar.runtime.dispatch.dispatcher import Dispatcher
from perdure_sidecar.runtime.turns.work import MAX_REUSE_SECONDS, TurnWork

log = logging.getLogger(__name__)

RESEND_SLOWDOWN = 10


class TurnRedelivery:
    """Sends a turn again if its answer is overdue, and remembers turns whose stream was lost.

    A repeated turn is the same turn, so the answer to either sending can be used. `TurnDriver` owns
    it, and `Engine` calls it every few seconds.
    """

    def __init__(self, context: Context, dispatcher: Dispatcher) -> None:
        self._context = context
        self._dispatcher = dispatcher
        self._lost: dict[str, tuple[TurnWork, float]] = {}

    def __contains__(self, instance_id: str) -> bool:
        return instance_id in self._lost

    def keep(self, lost: TurnWork) -> None:
        """For a while, so that the next sending can be the same and either answer will do."""
        self._lost[lost.instance_id] = lost, self._context.clock.monotonic()

    def take(self, instance_id: str) -> TurnWork | None:
        return self._lost.pop(instance_id, (None, 0))[0]

    def forget_lost(self) -> None:
        oldest = self._context.clock.monotonic() - MAX_REUSE_SECONDS
        self._lost = {i: lost for i, lost in self._lost.items() if lost[1] > oldest}

    def resend_overdue(self) -> None:
        """SDKs send an answer once, so it can be lost while the stream lives on.

        Ever more rarely: each sending of a workflow that hangs takes one of the worker's threads.
        """
        now, timeout = (
            self._context.clock.monotonic(),
            self._context.settings.periods.turn_redelivery,
        )
        for work in self._dispatcher.out():
            if not isinstance(work, TurnWork) or work.sent_at is None or work.worker is None:
                continue
            if now - work.sent_at < timeout * RESEND_SLOWDOWN**work.resendings:
                continue
            if work.outcome.done():  # Nobody wants its answer, so only its slot is at stake.
                # Without a token, that answer could yet be taken for the next turn's.
                if work.worker.echoes_tokens:
                    self._dispatcher.release(work)
                continue
            work.resendings += 1
            log.warning(
                "a worker has not answered a turn; check that the workflow's code does not block, "
                "or restart the worker",
                extra={"instance_id": work.instance_id, "workflow": work.name},
            )
            if work.worker.echoes_tokens:
                work.worker.send(work)
