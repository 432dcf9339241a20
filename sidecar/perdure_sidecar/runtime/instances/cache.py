"""Instances in memory, and the one place where they are written."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeVar

from perdure.wire import state_pb2 as st
from perdure_sidecar.core import alarms, deadlines, tampering
from perdure_sidecar.core.draft import Draft
from perdure_sidecar.core.errors import PayloadUnavailable, Unavailable, WorkflowError, detached
from perdure_sidecar.core.instance import CommitWatcher, Instance
from perdure_sidecar.core.ledger import TaskKey
from perdure_sidecar.runtime.context import Context
from perdure_sidecar.runtime.instances.accepted import AcceptedOutcomes
from perdure_sidecar.runtime.instances.loads import MANY_ITEMS, Loads
from perdure_sidecar.stores.protocol import Conflict, StoreUnavailable

T = TypeVar("T")

MAX_BATCH = 256
MAX_CONFLICTS = 8


class CommitObserver(Protocol):
    """Hears from `InstanceCache` what became of each commit. `Engine` implements it.

    The calls are direct and must not wait, so that effects start in the order of their commits.
    """

    def committed(self, instance_id: str, before: Instance | None, after: Instance | None) -> None:
        """Called once for every commit, before those who asked for it hear of it."""

    def request_reconcile(self, instance_id: str) -> None:
        """The store may hold a commit that `committed` was not told of."""

    def unloaded(self, instance: Instance) -> None:
        """The instance was dropped from the cache, because it was idle or memory was needed."""


class _Change(NamedTuple):
    decide: Callable[[Draft], Any] | None
    """None only asks for the state."""
    done: asyncio.Future[Any]
    operation: str
    queued_at: float
    expects_absent: bool
    items: int


class _Entry:
    __slots__ = ("busy", "instance", "queue", "size", "used_at")

    def __init__(self) -> None:
        self.instance: Instance | None = None
        self.queue: list[_Change] = []
        self.busy = False
        self.size = 0
        self.used_at = 0.0


class InstanceCache:
    """Loads instances, applies changes to them, and commits each change under the instance's fence.

    A change is a pure decision on a `Draft`. Changes that queue for one instance are decided in
    order and share a commit. That is all the locking there is, so nothing is held while a worker or
    a peer is awaited.

    Every part that changes an instance calls `change`. The cache is bounded in bytes and may drop
    any entry, so callers must not keep an `Instance` while they wait.
    """

    def __init__(
        self, context: Context, observer: CommitObserver, watcher: CommitWatcher | None
    ) -> None:
        self._context = context
        self._entries: OrderedDict[str, _Entry] = OrderedDict()
        self._observer = observer
        self._watcher = watcher
        self.trusted = True
        """Whether this sidecar is sure of owning its shards, and so of what it has cached."""
        self._size = 0
        self._accepted = AcceptedOutcomes()
        self._loads = Loads(context.store, context.settings.memory_share)
        context.metrics.before_scrape(lambda: context.metrics.cache_size.set(self._size))

    @property
    def is_busy(self) -> bool:
        """Whether any instance is being loaded or changed."""
        return any(entry.busy for entry in self._entries.values())

    def peek(self, instance_id: str) -> Instance | None:
        entry = self._entries.get(instance_id)
        return entry.instance if entry else None

    async def read(self, instance_id: str) -> Instance | None:
        """A state that was committed, and is the latest unless another sidecar has written."""
        entry = self._entries.get(instance_id) if self.trusted else None
        return (entry and entry.instance) or await self.verified(instance_id)

    def verified(self, instance_id: str) -> asyncio.Future[Instance | None]:
        """A state that the store held at some moment during this call."""
        return self._submit(instance_id, None, "method", False, 0)

    def change(
        self,
        instance_id: str,
        decide: Callable[[Draft], T],
        operation: str = "method",
        *,
        expects_absent: bool = False,
        items: int = 0,
    ) -> asyncio.Future[T]:
        """Resolves once what `decide` did is durable. It runs again after a conflict.

        `expects_absent` saves a read when the id is probably new. `items` is how many actions or
        events the change brings, if that may be many.
        """
        return self._submit(instance_id, decide, operation, expects_absent, items)

    def accept(self, instance_id: str, key: TaskKey, result: st.Result) -> None:
        """Dates an activity's outcome, and keeps its place in the order until `settled`."""
        now = self._context.clock.now()
        self._accepted.add(instance_id, key, result, self.peek(instance_id), now)

    def settled(self, instance_id: str, key: TaskKey, *, stored: bool) -> None:
        """If the outcome could not be stored, its place is kept for the sender's next attempt."""
        if stored:
            self._accepted.remove(instance_id, key)
        else:
            self._accepted.keep(instance_id, key, self._context.clock.monotonic())

    def unload_idle(self) -> None:
        self._accepted.forget(self._context.clock.monotonic(), self._context.owns)
        idle_since = (
            self._context.clock.monotonic() - self._context.settings.periods.reaper_idle_ttl
        )
        self._unload_oldest(lambda entry: entry.used_at <= idle_since)

    def forget_unowned(self) -> None:
        self._accepted.forget(self._context.clock.monotonic(), self._context.owns)
        for instance_id, entry in list(self._entries.items()):
            if not entry.busy and not self._context.owns(instance_id):
                self._remove(instance_id, entry)

    def forget_all(self) -> None:
        self._unload_oldest(lambda _: True)

    def _submit(
        self,
        instance_id: str,
        decide: Callable[[Draft], Any] | None,
        operation: str,
        absent: bool,
        items: int,
    ) -> asyncio.Future[Any]:
        entry = self._entries.get(instance_id)
        if entry is None:
            entry = self._entries[instance_id] = _Entry()
        now = self._context.clock.monotonic()
        if decide or entry.instance is None:  # A janitor's look does not keep it in memory.
            entry.used_at = now
            self._entries.move_to_end(instance_id)
        done = asyncio.get_running_loop().create_future()
        entry.queue.append(_Change(decide, done, operation, now, absent, items))
        if not entry.busy:
            entry.busy = True
            self._context.tasks.spawn(self._drain(instance_id, entry), "commit")
        return done

    async def _drain(self, instance_id: str, entry: _Entry) -> None:
        try:
            while entry.queue:
                batch = entry.queue[:MAX_BATCH]
                try:
                    count = await self._apply(instance_id, entry, batch)
                except Exception as error:
                    self._install(entry, None)
                    _fail(batch, self._explain(instance_id, error))
                    count = len(batch)
                del entry.queue[:count]
        finally:
            _fail(entry.queue, Unavailable("The sidecar is stopping. Try again."))
            entry.busy = False
        if not _worth_keeping(entry.instance) or not self._context.owns(instance_id):
            self._remove(instance_id, entry)
        budget = self._context.settings.cache_bytes
        if self._size > budget:
            # One that is larger than the whole cache stays, or each of its steps would load it.
            spared = entry if budget else None
            self._unload_oldest(lambda other: self._size > budget and other is not spared)

    async def _apply(self, instance_id: str, entry: _Entry, batch: list[_Change]) -> int:
        """Returns how many of the batch it dealt with."""
        context, items = self._context, 0
        for change in batch:
            items += change.items
            context.metrics.lock_wait.observe(context.ms_since(change.queued_at), change.operation)
        guess = entry.instance is not None or batch[0].expects_absent
        if not batch[0].expects_absent:
            context.metrics.cache_lookups.add("hit" if guess else "miss")
        for _ in range(MAX_CONFLICTS):
            if not guess:
                self._install(entry, await self._loads.load(instance_id))
                if entry.instance:
                    self._accepted.loaded(entry.instance)
            before = entry.instance
            draft = Draft(
                instance_id,
                before,
                now=context.clock.now(),
                policy=context.settings.policy,
                new_id=context.new_id,
                accepted=self._accepted.of(before),
            )
            if items + (before.waiting_items if before else 0) < MANY_ITEMS:
                outcomes, offloading = _decide(draft, batch)
            else:
                outcomes, offloading = await asyncio.to_thread(_decide, draft, batch)
            if draft.changed:
                try:
                    held = await self._commit(entry, draft)
                except PayloadUnavailable as error:
                    _fail(offloading or batch, error)
                    return 0  # The others are decided again, without these.
            else:
                # "Already done" and "no such task" are acknowledgements too, and no write
                # fences them. Given from a stale cache, they would lose the caller's message.
                held = not guess or await self._is_current(instance_id, before)
            if held:
                _resolve(batch, outcomes, entry.instance)
                return len(outcomes)
            if before is not None:
                self._observer.request_reconcile(instance_id)
            guess = False
        raise Unavailable(f"Other sidecars keep writing to instance {instance_id!r}. Try again.")

    async def _commit(self, entry: _Entry, draft: Draft) -> bool:
        context = self._context
        after, write = draft.seal()
        if draft.uploads:
            await self._upload(draft)
        try:
            await context.store.commit(write)
            context.metrics.commits.add()
            self._install(entry, after)
            self._observer.committed(draft.id, draft.base, after)
        except Conflict:
            self._abandon_uploads(draft)
            return False
        except Exception:  # The write may have been stored, and its effects not started.
            self._observer.request_reconcile(draft.id)
            raise
        if self._watcher:
            self._watcher(draft.base, after)
        return True

    async def _upload(self, draft: Draft) -> None:
        try:
            await self._context.payloads.store(draft.uploads, draft.policy.offload)
        except PayloadUnavailable:
            self._abandon_uploads(draft)
            raise

    def _abandon_uploads(self, draft: Draft) -> None:
        if refs := [upload.ref for upload in draft.uploads]:
            self._context.tasks.spawn(self._context.payloads.abandon(refs), "unused blobs")

    async def _is_current(self, instance_id: str, instance: Instance | None) -> bool:
        stored = await self._context.store.load(instance_id, ())
        return (stored and stored.summary.fence) == (instance and instance.summary.fence)

    def _install(self, entry: _Entry, instance: Instance | None) -> None:
        size = instance.footprint if instance else 0
        self._size += size - entry.size
        entry.instance, entry.size = instance, size

    def _remove(self, instance_id: str, entry: _Entry) -> None:
        self._size -= entry.size
        del self._entries[instance_id]

    def _unload_oldest(self, should: Callable[[_Entry], bool]) -> None:
        while True:
            idle = ((i, entry) for i, entry in self._entries.items() if not entry.busy)
            instance_id, entry = next(idle, ("", None))
            if entry is None or not should(entry):
                return
            self._remove(instance_id, entry)
            if entry.instance:
                self._observer.unloaded(entry.instance)

    def _explain(self, instance_id: str, error: Exception) -> Exception:
        if not isinstance(error, StoreUnavailable):
            return error
        self._context.log.report("the state store is failing", error, instance_id)
        return Unavailable(str(error))


def _worth_keeping(instance: Instance | None) -> bool:
    if instance is None or (instance.damage and tampering.is_blocked(instance.header)):
        return False  # A restore of what was tampered with leaves its fence as it is.
    return instance.live or bool(instance.outbox or instance.ledger.activities)


def _decide(draft: Draft, batch: list[_Change]) -> tuple[list[Any], list[_Change]]:
    """Stops once the instance has ended, so that waiters see it before a purge or a new start.

    Returns the outcomes, and the changes that offloaded a payload.
    """
    outcomes: list[Any] = []
    offloading = []
    if deadlines.is_due(draft) and any(change.decide for change in batch):
        if alarms.time_out(draft):
            return [], []
        deadlines.catch_up(draft)
    for change in batch:
        was_live, uploads = draft.live, len(draft.uploads)
        try:
            abandoned = change.decide is None or change.done.done()
            outcomes.append(None if abandoned else change.decide(draft))  # type: ignore[misc]
        except Unavailable as refusal:
            outcomes.append(detached(refusal))
        if len(draft.uploads) > uploads:
            offloading.append(change)
        if was_live and not draft.live:
            break
    return outcomes, offloading


def _resolve(batch: list[_Change], outcomes: list[Any], instance: Instance | None) -> None:
    for change, outcome in zip(batch, outcomes, strict=False):
        if change.done.done():
            continue
        if isinstance(outcome, Exception):
            change.done.set_exception(outcome)
        else:
            change.done.set_result(outcome if change.decide else instance)


def _fail(changes: list[_Change], error: Exception) -> None:
    for change in changes:
        if not change.done.done():
            change.done.set_exception(
                detached(error) if isinstance(error, WorkflowError) else error
            )
