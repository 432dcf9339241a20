"""Execution claims: how a new owner tells an activity that still runs from one whose host died.

A host writes a claim when an activity that it is running changes owner, or might do so because the
host has lost the scheduler. Otherwise it writes none. A claim is stale when its heartbeat stays the
same for long enough on the reader's own clock, so clock skew cannot evict a live one.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from perdure_sidecar.runtime.activities.hosts import ActivityPort
from perdure_sidecar.runtime.activities.state import Run, Stage
from perdure_sidecar.runtime.context import Context
from perdure_sidecar.stores.protocol import Claim, ClaimKey, StoreUnavailable

log = logging.getLogger(__name__)

# In janitor periods.
HEARTBEAT = 0.5
STALE_AFTER = 2.0
POLL = 0.025

WRITE_DEADLINE = 1.5
"""Seconds that a hand-over waits for its claims. It has to end well within a lease."""


class OwnClaims:
    """Writes the claims on activities that run in this sidecar, and keeps their heartbeats going.

    `Replica` calls it. A claim is removed soon after its activity ends. If one cannot be written
    the hand-over goes ahead, and that activity may run twice.
    """

    def __init__(self, context: Context, activities: ActivityPort) -> None:
        self._context = context
        self._activities = activities
        self.cut_off = False
        """While set, all running activities are claimed, as owners may change unannounced."""
        self._live: dict[ClaimKey, None] = {}
        self._completed: dict[ClaimKey, float] = {}
        self._withdrawn: dict[ClaimKey, None] = {}
        self._heartbeat = 0
        self._unwritten = False
        self._writing = asyncio.Lock()

    async def claim(self, runs: Iterable[Run]) -> None:
        if self._add(runs) and not await self._write_in_time():
            log.warning("cannot write execution claims, so running activities may start twice")

    def run_ended(self, run: Run, resolved: bool) -> None:
        key = self._key(run)
        if key in self._live:
            del self._live[key]
            self._unwritten = True
            if resolved:
                self._completed[key] = self._context.clock.monotonic()
            else:
                self._withdrawn[key] = None

    async def withdraw_all(self) -> None:
        """The activities are about to be abandoned, and claims would only delay the new owner."""
        self._withdrawn |= self._live | dict.fromkeys(self._completed)
        self._live, self._completed, self.cut_off = {}, {}, False
        if self._withdrawn:
            await self._write_in_time()

    async def keep_fresh(self) -> None:
        period, clock = self._context.settings.periods.janitor_period, self._context.clock
        written_at = clock.monotonic()
        while True:
            await asyncio.sleep(period * POLL)
            if self.cut_off:
                self._add(self._activities)
            now = clock.monotonic()
            for key in [k for k, at in self._completed.items() if now - at > period * HEARTBEAT]:
                del self._completed[key]
                self._withdrawn[key], self._unwritten = None, True
            if self._unwritten or (self._live and now - written_at >= period * HEARTBEAT):
                with suppress(StoreUnavailable):
                    await self._write()
                    written_at = now

    def _key(self, run: Run) -> ClaimKey:
        return ClaimKey(run.instance_id, *run.key, self._context.member_id)

    def _add(self, runs: Iterable[Run]) -> bool:
        for run in runs:
            key = self._key(run)
            if run.stage in (Stage.RUNNING, Stage.DELIVERING) and key not in self._live:
                self._completed.pop(key, None)
                self._withdrawn.pop(key, None)
                self._live[key], self._unwritten = None, True
        return self._unwritten

    async def _write_in_time(self) -> bool:
        try:
            async with asyncio.timeout(WRITE_DEADLINE):
                await self._write()
        except (StoreUnavailable, TimeoutError):
            return False
        return True

    async def _write(self) -> None:
        async with self._writing:
            self._heartbeat += 1
            put = [Claim(key, self._heartbeat, False) for key in self._live]
            put += [Claim(key, self._heartbeat, True) for key in self._completed]
            remove, self._unwritten = list(self._withdrawn), False
            try:
                await self._context.store.write_claims(put, remove)
            except BaseException:
                self._unwritten = True
                raise
            for key in remove:
                self._withdrawn.pop(key, None)


@dataclass(slots=True)
class _Watch:
    waiting: dict[Run, asyncio.Future[None]] = field(default_factory=dict)
    seen: dict[ClaimKey, tuple[int, float]] = field(default_factory=dict)
    """Each claim's heartbeat, and when that value was first read."""
    had_claims: bool = False


class OthersClaims:
    """Holds a recovered activity back while another host's claim on it is alive.

    `ActivityDriver` waits on it, through `Replica`. A dead host's claim is evicted after two
    janitor periods.
    """

    def __init__(
        self, context: Context, activities: ActivityPort, reload: Callable[[str], Awaitable[None]]
    ) -> None:
        self._context = context
        self._activities = activities
        self._reload = reload
        self._watches: dict[str, _Watch] = {}

    async def wait_for(self, run: Run) -> None:
        watch = self._watches.get(run.instance_id)
        if watch is None:
            watch = self._watches[run.instance_id] = _Watch()
            self._context.tasks.spawn_critical(self._poll(run.instance_id, watch), "claims")
        await watch.waiting.setdefault(run, asyncio.get_running_loop().create_future())

    async def _poll(self, instance_id: str, watch: _Watch) -> None:
        """One read serves all of an instance's activities."""
        delay = 0.0
        while watch.waiting:
            try:
                await asyncio.sleep(delay)
                await self._release_unclaimed(instance_id, watch)
            except Exception as error:
                self._context.log.report(
                    "cannot read the claims on an activity", error, instance_id
                )
                watch.seen.clear()  # The hosts may not have been able to write their heartbeats.
            delay = self._context.settings.periods.janitor_period * POLL
        del self._watches[instance_id]

    async def _release_unclaimed(self, instance_id: str, watch: _Watch) -> None:
        context = self._context
        runs, asked_at = list(watch.waiting), context.clock.monotonic()
        claims = [c for c in await context.store.claims(instance_id) if self._is_others(c)]
        watch.had_claims |= bool(claims)
        running = [claim for claim in claims if not claim.completed]
        stale = self._stale(watch, running, asked_at)
        if stale:
            await context.store.write_claims([], stale)
            context.metrics.drives.add("claim_evicted", amount=len(stale))
        held = {(c.key.execution_id, c.key.task_id) for c in running if c.key not in stale}
        free = [run for run in runs if run.key not in held or not self._still_waits(run)]
        if free and watch.had_claims:
            # The previous owner may have committed the outcome, and been unable to take the turn.
            await self._reload(instance_id)
        for run in free:
            if not (released := watch.waiting.pop(run)).done():
                released.set_result(None)

    def _stale(self, watch: _Watch, claims: Sequence[Claim], asked_at: float) -> list[ClaimKey]:
        now = self._context.clock.monotonic()
        limit = self._context.settings.periods.janitor_period * STALE_AFTER
        for claim in claims:
            if watch.seen.get(claim.key, (None, 0))[0] != claim.heartbeat:
                watch.seen[claim.key] = claim.heartbeat, now
        return [claim.key for claim in claims if asked_at - watch.seen[claim.key][1] >= limit]

    def _is_others(self, claim: Claim) -> bool:
        return claim.key.host != self._context.member_id

    def _still_waits(self, run: Run) -> bool:
        return self._activities.is_current(run) and run.stage is Stage.WAITING
