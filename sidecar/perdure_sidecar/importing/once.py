"""Imports at a sidecar's start, once for all the replicas of an app.

The mark is a row with no instance, which no list, count or sweep sees. While the import runs, it
names the replica that does it, which rewrites it as a heartbeat. Afterwards it says that it ended.
"""

import asyncio
import logging
from random import Random

from perdure.clock import Clock
from perdure.manifests import ResolvedComponent
from perdure.randomness import Backoff
from perdure.together import until_one_ends
from perdure.wire import state_pb2 as st
from perdure_sidecar.core.errors import PayloadUnavailable, Unsupported
from perdure_sidecar.core.policy import Policy
from perdure_sidecar.core.records import MAX_NAME_BYTES
from perdure_sidecar.importing.importer import Importer, SourceChanging, Tally
from perdure_sidecar.importing.sources.opening import open_source
from perdure_sidecar.importing.sources.protocol import NoDaprState
from perdure_sidecar.importing.target import Held, Target, look_up
from perdure_sidecar.payloads.protocol import BlobStores
from perdure_sidecar.stores.protocol import Store, StoreUnavailable, StoreUnusable

log = logging.getLogger(__name__)

MARK_ID = "import-from-dapr".ljust(MAX_NAME_BYTES + 1, "_")
"""Longer than an instance's id can be."""
HEARTBEAT_SECONDS = 1.0
TAKEOVER_SECONDS = 15.0
LOG_INTERVAL_SECONDS = 10.0


async def has_ended(store: Store) -> bool:
    return _is_done(await _mark(store))


async def import_once(
    store: Store,
    blob_stores: BlobStores,
    source: ResolvedComponent | None,
    policy: Policy,
    clock: Clock,
    rng: Random,
) -> None:
    """Returns once the import has ended, here or on another replica. It waits out any outage.

    Raises `StoreUnusable` if somebody has to act. It may be cancelled at any point.
    """
    if source is None:
        raise StoreUnusable(
            "There is nothing to import from, since no Component of this app is marked "
            "actorStateStore. Give the app the state store that daprd used."
        )
    target = Target(store, blob_stores, policy, clock)
    lease = _Lease(store, target, clock, f"{rng.getrandbits(64):x}")
    backoff = Backoff(rng, shortest=1)

    async def import_and_mark() -> None:
        await _import(source, target, clock)
        await lease.write(st.Imported.DONE)

    while True:
        try:
            if not await lease.acquire():
                return
            await until_one_ends(import_and_mark(), lease.keep())
        except _TakenOver:
            log.warning("another replica has taken over the import from Dapr")
        except (SourceChanging, StoreUnavailable, PayloadUnavailable) as error:
            log.warning("the import from Dapr will be tried again: %s", error)
            await asyncio.sleep(backoff.next())


async def _import(component: ResolvedComponent, target: Target, clock: Clock) -> None:
    try:
        source = await open_source(component)
    except NoDaprState as error:
        log.warning("there is nothing to import from Dapr: %s", error)
        return
    try:
        tally = await Importer(source, target, _Log(clock)).run()
    finally:
        await source.close()
    _log_summary(tally)


def _log_summary(tally: Tally) -> None:
    copied = {status.name.lower(): count for status, count in tally.copied.items()}
    counts = {"skipped": tally.skipped.total(), "not_imported": tally.failed, **copied}
    log.info("imported %d workflows from Dapr", tally.copied.total(), extra=counts)
    if tally.related_apps:
        apps = ",".join(sorted(tally.related_apps))
        log.info("these workflows also need other apps to be imported", extra={"apps": apps})
    if tally.signed:
        log.warning("%d imported histories were signed, and no longer are", tally.signed)


async def _mark(store: Store) -> Held:
    try:
        mark = await look_up(store, MARK_ID)
    except Unsupported as error:
        raise StoreUnusable(str(error)) from None
    if mark.taken:
        raise StoreUnusable(
            "The state store's record of the import from Dapr is damaged. Restore it from a "
            "backup, or start without perdure.io/import-from-dapr if the import has ended. If "
            "signing has just been turned on, set allowUnsignedState until you have signed it."
        )
    return mark


def _is_done(mark: Held) -> bool:
    return mark.record is not None and mark.record.state == st.Imported.DONE


class _TakenOver(Exception):
    pass


class _Lease:
    """The right to import. A replica that loses it and goes on copying does no harm."""

    def __init__(self, store: Store, target: Target, clock: Clock, me: str) -> None:
        self._store = store
        self._target = target
        self._clock = clock
        self._me = me

    async def acquire(self) -> bool:
        """Returns False if the import has ended."""
        seen, seen_at = None, 0.0
        while not _is_done(mark := await _mark(self._store)):
            if mark.base and mark.base.summary.fence != seen:
                if seen is None and not self._is_mine(mark):
                    log.info("waiting for another replica to import from Dapr")
                seen, seen_at = mark.base.summary.fence, self._clock.monotonic()
            is_dead = self._clock.monotonic() - seen_at >= TAKEOVER_SECONDS
            is_free = mark.record is None or self._is_mine(mark) or is_dead
            if is_free and await self._commit(mark, st.Imported.RESERVED):
                return True
            await asyncio.sleep(HEARTBEAT_SECONDS)
        return False

    async def keep(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            await self.write(st.Imported.RESERVED)

    async def write(self, state: "st.Imported.State.ValueType") -> None:
        while self._is_mine(mark := await _mark(self._store)):
            if _is_done(mark) or await self._commit(mark, state):
                return
        raise _TakenOver

    def _is_mine(self, mark: Held) -> bool:
        return mark.record is not None and mark.record.importer == self._me

    async def _commit(self, mark: Held, state: "st.Imported.State.ValueType") -> bool:
        return await self._target.record(MARK_ID, mark, st.Imported(state=state, importer=self._me))


class _Log:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._stage, self._done, self._logged_at = "", 0, 0.0
        self._total: int | None = None

    def begin(self, stage: str, total: int | None) -> None:
        self._stage, self._done, self._total = stage, 0, total
        self._log()

    def done(self, count: int) -> None:
        self._done += count
        if self._clock.monotonic() - self._logged_at >= LOG_INTERVAL_SECONDS:
            self._log()

    def failed(self, instance_id: str, problem: str) -> None:
        message = "a workflow was not imported, and is left for `perdure import dapr`. %s"
        log.error(message, problem, extra={"instance_id": instance_id})

    def _log(self) -> None:
        self._logged_at = self._clock.monotonic()
        counts = {} if self._total is None else {"done": self._done, "total": self._total}
        log.info("importing from Dapr", extra={"stage": self._stage, **counts})
