"""Delivers each instance's outbox: child starts, results for parents, and calls to other apps."""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Iterator
from contextlib import AbstractAsyncContextManager, nullcontext
from copy import copy
from dataclasses import dataclass, field
from math import inf

from perdure.byte_semaphore import ByteSemaphore
from perdure.instants import Instant, after, seconds_between
from perdure.wire import state_pb2 as st
from perdure_sidecar.core import propagation, receipts, schedule_ids
from perdure_sidecar.core.commands import settle_message
from perdure_sidecar.core.draft import Draft
from perdure_sidecar.core.envelopes import may_hold_one, refs_in
from perdure_sidecar.core.errors import (
    PayloadCorrupt,
    PayloadUnavailable,
    WorkflowAccessPolicyDenied,
    WorkflowError,
)
from perdure_sidecar.core.instance import Message
from perdure_sidecar.core.names import check_target
from perdure_sidecar.core.stalls import unavailable, without_payloads
from perdure_sidecar.runtime.context import Context
from perdure_sidecar.runtime.instances.cache import InstanceCache
from perdure_sidecar.runtime.instances.stall_reports import StallReporter, Step
from perdure_sidecar.runtime.outbox.accepted import AcceptedActivities
from perdure_sidecar.runtime.peers import Peers
from perdure_sidecar.runtime.retry import retry_delay
from perdure_sidecar.runtime.router import Router

log = logging.getLogger(__name__)

MAX_AT_ONCE = 128
MAX_BYTES_AT_ONCE = 4 << 20
"""Both are for one instance."""
MAX_SENDING_BYTES = 12 << 20
MAX_RESTORED_BYTES = 32 << 20
LARGE_MESSAGE_BYTES = 64 << 10
"""One that is refused is tried again ever more rarely, since each attempt may have to load it."""
LONGEST_RETRY_DELAY = 1.0
FRESH_SECONDS = 10
"""For this long after a commit, its outbox is sent without asking the store again."""
_DENIABLE = {
    "activity": "an activity",
    "start": "the start of a child workflow",
    "terminate": "the terminate of a child workflow, which goes on running",
    "purge": "the purge of a child workflow, which is kept",
}


@dataclass(slots=True)
class _Delivery:
    has_new: bool = True
    failing_since: float = inf
    undelivered: Counter[str] = field(default_factory=Counter)
    """By app, as of the last round. Those that wait for a blob target are under no name."""
    blobs_failing_since: float = inf
    retry_blobs_at: float = 0
    size: int = 0
    """The bytes that its outbox had when it was last in memory, up to those of one batch."""
    pause: float = 0
    """Seconds to add to the wait before the next attempt."""


@dataclass(eq=False, repr=False)
class OutboxSender:
    """Sends each message of an instance's outbox until it is answered, and then removes it.

    A request for another app's activity stays until the outcome comes. Receipts make a repeated
    message take effect once. A child's terminate or purge never overtakes its start, and an event
    overtakes neither that nor an earlier event for the same instance. `Effects` and `Reconciler`
    call it when an instance has messages.
    """

    _context: Context
    _cache: InstanceCache
    _router: Router
    _stall_reporter: StallReporter
    _peers: Peers

    def __post_init__(self) -> None:
        self._deliveries: dict[str, _Delivery] = {}
        self._accepted = AcceptedActivities(self._context, self._router, self.deliver)
        share = self._context.settings.memory_share
        self._restoring = ByteSemaphore(int(MAX_RESTORED_BYTES * share))
        self._sending = ByteSemaphore(int(MAX_SENDING_BYTES * share))
        self._context.metrics.before_scrape(self._measure)

    def deliver(self, instance_id: str) -> None:
        if instance_id not in self._deliveries:
            self._deliveries[instance_id] = _Delivery()
            self._context.tasks.spawn(self._run(instance_id), "outbox")
        self._deliveries[instance_id].has_new = True

    def emptied(self, instance_id: str) -> None:
        self._accepted.keep_only(instance_id, ())
        if delivery := self._deliveries.get(instance_id):
            delivery.undelivered.clear()

    def undelivered(self) -> Counter[str]:
        """The messages whose last attempt failed, by the app that they are for."""
        counts = Counter[str]()
        for delivery in self._deliveries.values():
            counts.update(delivery.undelivered)
        del counts[""]
        return counts

    async def _run(self, instance_id: str) -> None:
        context, delivery = self._context, self._deliveries[instance_id]
        backoff = context.backoff(longest=LONGEST_RETRY_DELAY)
        try:
            while (delivery.has_new or delivery.undelivered) and context.owns(instance_id):
                try:
                    if not delivery.has_new:
                        await context.before_retry(backoff.next() + delivery.pause)
                    # Waiting for an app that is away costs no read of the store.
                    if delivery.has_new or self._may_succeed_now(delivery):
                        delivery.has_new = False
                        async with self._room_for_round(instance_id, delivery):
                            delivery.undelivered = await self._round(instance_id)
                except Exception as error:
                    delivery.undelivered[context.settings.policy.app_id] = 1
                    self._warn(instance_id, context.settings.policy.app_id, error)
        finally:
            del self._deliveries[instance_id]

    def _room_for_round(
        self, instance_id: str, delivery: _Delivery
    ) -> AbstractAsyncContextManager[None]:
        """A round holds its messages, so one with large ones waits before it looks at them."""
        if cached := self._cache.peek(instance_id):
            delivery.size = min(cached.backlog.outbox_size, MAX_BYTES_AT_ONCE)
        is_large = delivery.size > LARGE_MESSAGE_BYTES
        return self._sending.holding(delivery.size) if is_large else nullcontext()

    def _may_succeed_now(self, delivery: _Delivery) -> bool:
        blobs_due = self._context.clock.monotonic() >= delivery.retry_blobs_at
        return any(
            not self._peers.is_absent(app_id) if app_id else blobs_due
            for app_id in delivery.undelivered
        )

    async def _round(self, instance_id: str) -> Counter[str]:
        confirmed_at, heads, has_followers = await self._heads(instance_id)
        undelivered, delivery = Counter[str](), self._deliveries[instance_id]
        delivery.pause = 0
        delivery.size = min(sum(len(message.entry) for _, message in heads), MAX_BYTES_AT_ONCE)
        for batch in _batches(heads):
            replies = await asyncio.gather(
                *(self._send(instance_id, sent, confirmed_at) for _, sent in batch)
            )
            answered = []
            for (number, sent), reply in zip(batch, replies, strict=True):
                if isinstance(reply, str):
                    undelivered[reply] += 1
                    self._pause_if_large(delivery, reply, sent)
                elif sent.HasField("activity") and not reply.error:
                    self._accepted.add(instance_id, sent, reply)
                    delivery.has_new = True  # Its outcome may be here already.
                else:
                    answered.append((number, sent, reply))
            if answered:
                await self._settle(instance_id, answered)
                delivery.has_new |= has_followers
        return undelivered

    def _pause_if_large(self, delivery: _Delivery, app_id: str, sent: st.Command) -> None:
        if app_id and not self._peers.is_absent(app_id) and sent.ByteSize() > LARGE_MESSAGE_BYTES:
            delivery.pause = retry_delay(self._context.clock.monotonic() - delivery.failing_since)

    async def _heads(self, instance_id: str) -> tuple[Instant, list[tuple[int, Message]], bool]:
        """A time at which the messages that may go now were all still unsent, those messages, and
        whether others wait behind them.

        A command's expiry counts from that time. Counted from now, a sidecar that was frozen
        could send a start long after its receipt has gone.
        """
        confirmed_at = self._context.clock.now()
        instance = self._cache.peek(instance_id)
        if (
            instance
            and abs(seconds_between(instance.summary.updated_at, confirmed_at)) < FRESH_SECONDS
        ):
            confirmed_at = instance.summary.updated_at
        else:
            instance = await self._cache.verified(instance_id)
        heads: dict[object, tuple[int, Message]] = {}
        outbox = instance.outbox if instance else {}
        self._accepted.keep_only(instance_id, instance.backlog.requests if instance else ())
        unsent = 0
        for number, message in outbox.items():
            if self._accepted.has(instance_id, message.app_id, message.receipt):
                continue
            unsent += 1
            if message.kind in ("start", "terminate", "purge"):
                heads.setdefault(message[:2], (number, message))
            elif message.kind != "event":
                heads[number] = number, message
            elif message[:2] not in heads:  # One that finds a full inbox holds up no terminate.
                heads.setdefault(message[:3], (number, message))
        return confirmed_at, list(heads.values()), unsent > len(heads)

    async def _send(
        self, instance_id: str, stored: st.Command, confirmed_at: Instant
    ) -> st.Reply | str:
        """The reply, or the name of the app that the message still waits for."""
        command = st.Command(expires_at=after(confirmed_at, receipts.COMMAND_LIFETIME))
        command.MergeFrom(stored)
        if command.HasField("tree"):  # It may hold a payload, and only this instance needs it.
            command.tree.children.ClearField("then")
        step = Step.served_by(command, instance_id)
        try:
            reply = await self._deliver(command)
        except PayloadUnavailable as error:  # Here, or where it is to be stored.
            await self._stall_reporter.report(step, unavailable(error))
            self._wait_for_blobs(instance_id, error)
            return ""
        except PayloadCorrupt as refusal:
            return receipts.refusal_reply(refusal)
        except Exception as error:  # A lasting refusal comes as a reply, so this one may pass.
            if command.purge.start_withdrawn and self._peers.is_absent(command.app_id):
                return st.Reply()
            self._warn(instance_id, command.app_id, error)
            return command.app_id
        self._stall_reporter.clear(step)
        return reply

    async def _deliver(self, command: st.Command) -> st.Reply:
        if command.HasField("discard"):
            blobs = [(blob.component, blob.key) for blob in command.discard.blobs]
            await self._context.payloads.delete(blobs)
            return st.Reply()
        try:
            if command.WhichOneof("kind") in ("start", "event"):  # The rest go to a known app.
                check_target(self._context.settings.policy, command.app_id, command.start.namespace)
        except WorkflowError as refusal:
            return receipts.refusal_reply(refusal)
        if not may_hold_one(command.SerializeToString()):
            return await self._sign_and_send(command)
        async with self._restoring.holding(sum(ref.size for ref in refs_in(command))):
            return await self._sign_and_send(await self._restored(command))

    def _sign_and_send(self, command: st.Command) -> Awaitable[st.Reply]:
        """Each attempt signs afresh, and only this instance's own chunk: the rest are others' word.

        A child in this app is sent a signature too, since it may pass the chunk on.
        """
        if (signer := self._context.signer) and (chunks := propagation.history_in(command).chunks):
            digest = propagation.digest_of(chunks[-1])
            propagation.attach(chunks[-1], signer.sign(propagation.SIGNING_PURPOSE, digest))
        return self._router.send(command, timeout=0)

    async def _restored(self, command: st.Command) -> st.Command:
        """Its receiver offloads the payloads again, and so depends on no blob of this instance."""
        command = copy(command)  # Which takes the payloads with it when it goes.
        try:
            await self._context.payloads.restore(command)
        except PayloadCorrupt as error:
            if command.WhichOneof("kind") in ("start", "activity", "event"):
                raise
            without_payloads(command, str(error))
        return command

    def _wait_for_blobs(self, instance_id: str, error: PayloadUnavailable) -> None:
        delivery, now = self._deliveries[instance_id], self._context.clock.monotonic()
        since = delivery.blobs_failing_since = min(delivery.blobs_failing_since, now)
        delivery.retry_blobs_at = now + retry_delay(now - since)
        self._context.log.report(
            "a message is waiting for a blob target", error, instance_id, since
        )

    def _warn(self, instance_id: str, app_id: str, error: Exception) -> None:
        delivery = self._deliveries[instance_id]
        delivery.failing_since = min(delivery.failing_since, self._context.clock.monotonic())
        since = -inf if app_id and self._peers.is_absent(app_id) else delivery.failing_since
        self._context.log.report(f"work is waiting for app {app_id!r}", error, instance_id, since)

    def _measure(self) -> None:
        gauge = self._context.metrics.undelivered
        gauge.reset()
        for app_id, count in self.undelivered().items():
            gauge.add(app_id, amount=count)

    async def _settle(
        self, instance_id: str, answered: list[tuple[int, st.Command, st.Reply]]
    ) -> None:
        def decide(draft: Draft) -> None:
            for number, sent, reply in answered:
                settle_message(draft, number, sent, reply)

        await self._cache.change(instance_id, decide)
        if schedule_ids.is_row(instance_id):
            return  # Its commit reports a refusal.
        for _, sent, reply in answered:
            if reply.error and sent.start.origin.detached:
                what = "a detached workflow was not started"
            elif reply.error and sent.HasField("event"):
                what = "an event that a workflow sent was not delivered"
            elif reply.error == WorkflowAccessPolicyDenied.__name__ and (
                denied := _DENIABLE.get(str(sent.WhichOneof("kind")))
            ):
                what = f"app {sent.app_id!r} denied {denied}"
            else:
                continue
            log.warning("%s: %s", what, reply.message, extra={"instance_id": instance_id})


def _batches(heads: list[tuple[int, Message]]) -> Iterator[list[tuple[int, st.Command]]]:
    batch: list[tuple[int, st.Command]] = []
    size = 0
    for number, message in heads:
        batch.append((number, message.command()))
        size += len(message.entry)
        if len(batch) == MAX_AT_ONCE or size >= MAX_BYTES_AT_ONCE:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
