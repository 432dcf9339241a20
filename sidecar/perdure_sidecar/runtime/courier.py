"""Delivers an instance's outbox: in order for each target, and until each is answered."""

import asyncio
import logging

from perdure.instants import Instant, after, seconds_between
from perdure.wire import state_pb2 as st
from perdure_sidecar.core import receipts
from perdure_sidecar.core.commands import settle_message
from perdure_sidecar.core.draft import Draft
from perdure_sidecar.core.errors import Unavailable, WorkflowError
from perdure_sidecar.core.instance import Message
from perdure_sidecar.core.names import check_target
from perdure_sidecar.runtime.context import Context
from perdure_sidecar.runtime.residents import Residents
from perdure_sidecar.runtime.routing import Router

log = logging.getLogger(__name__)

MAX_AT_ONCE = 128
FRESH_SECONDS = 10
"""For this long after a commit, its outbox is sent without asking the store again."""


class Courier:
    def __init__(self, context: Context, residents: Residents, router: Router) -> None:
        self._context = context
        self._residents = residents
        self._router = router
        self._again: dict[str, bool] = {}

    def deliver(self, instance_id: str) -> None:
        if instance_id not in self._again:
            self._context.tasks.spawn(self._run(instance_id), "outbox")
        self._again[instance_id] = True

    async def _run(self, instance_id: str) -> None:
        backoff = self._context.backoff()
        try:
            while self._again[instance_id] and self._context.owns(instance_id):
                self._again[instance_id] = False
                try:
                    complete = await self._round(instance_id)
                except WorkflowError:
                    complete = False
                if not complete:
                    self._again[instance_id] = True
                    await asyncio.sleep(backoff.next())
        finally:
            del self._again[instance_id]

    async def _round(self, instance_id: str) -> bool:
        confirmed_at, heads = await self._heads(instance_id)
        complete = True
        for first in range(0, len(heads), MAX_AT_ONCE):
            batch = [(n, message.command()) for n, message in heads[first : first + MAX_AT_ONCE]]
            replies = await asyncio.gather(*(self._send(sent, confirmed_at) for _, sent in batch))
            answered = [(*sent, r) for sent, r in zip(batch, replies, strict=True) if r is not None]
            complete &= len(answered) == len(batch)
            if answered:
                await self._settle(instance_id, answered)
        return complete

    async def _heads(self, instance_id: str) -> tuple[Instant, list[tuple[int, Message]]]:
        """The first message for each target, and a time at which they were all still unsent.

        A command's expiry counts from that time. Counted from now, a sidecar that was frozen
        could send a start long after its receipt has gone.
        """
        confirmed_at = self._context.clock.now()
        instance = self._residents.peek(instance_id)
        if (
            instance
            and abs(seconds_between(instance.summary.updated_at, confirmed_at)) < FRESH_SECONDS
        ):
            confirmed_at = instance.summary.updated_at
        else:
            instance = await self._residents.verified(instance_id)
        heads: dict[tuple[str, str], tuple[int, Message]] = {}
        for number, message in instance.outbox.items() if instance else ():
            heads.setdefault((message.app_id, message.instance_id), (number, message))
        return confirmed_at, list(heads.values())

    async def _send(self, stored: st.Command, confirmed_at: Instant) -> st.Reply | None:
        command = st.Command(expires_at=after(confirmed_at, receipts.COMMAND_LIFETIME))
        command.MergeFrom(stored)
        try:
            check_target(self._context.settings.policy, command.app_id, "")
            return await self._router.send(command, patience=0)
        except Unavailable:
            return None
        except WorkflowError as refusal:
            return receipts.refusal_reply(refusal) if command.HasField("start") else None

    async def _settle(
        self, instance_id: str, answered: list[tuple[int, st.Command, st.Reply]]
    ) -> None:
        def decide(draft: Draft) -> None:
            for number, sent, reply in answered:
                settle_message(draft, number, sent, reply)

        await self._residents.change(instance_id, decide)
        for _, sent, reply in answered:
            if reply.error and sent.start.origin.detached:
                log.warning(
                    "a detached workflow was not started: %s",
                    reply.message,
                    extra={"instance_id": instance_id},
                )
