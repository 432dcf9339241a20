"""Moves the clock forward while nothing is queued or running."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from perdure.instants import Instant, after, seconds_between
from perdure_sidecar.core.errors import InvalidRequest, Unavailable, WorkflowError
from perdure_sidecar.core.instance import CommitWatcher, Instance
from perdure_sidecar.core.retention import MAX_SKIPPED
from perdure_sidecar.runtime.context import Context
from perdure_sidecar.runtime.instances.long_polls import Waits
from perdure_sidecar.runtime.skipping.clock import SkippingClock
from perdure_sidecar.runtime.skipping.outlook import Outlook
from perdure_sidecar.stores.protocol import Conflict, StoreUnavailable

ADVANCE_TIMEOUT_SECONDS = 60.0
LOOK_INTERVAL = 0.02
"""How soon a change that involves no commit is noticed, such as a client that begins to wait."""
EXPIRY_INTERVAL = 1.0
_PASSING = (WorkflowError, StoreUnavailable, Conflict)


class Commits:
    """Counts commits, as a `CommitWatcher`, so that `TimeSkipper` can tell that nothing changed."""

    def __init__(self, other: CommitWatcher | None) -> None:
        self.count = 0
        self._other = other
        self._next = asyncio.Event()

    def __call__(self, before: Instance | None, after: Instance | None) -> None:
        self.count += 1
        self._next.set()
        if self._other:
            self._other(before, after)

    async def wait_since(self, count: int) -> None:
        """Returns after a further commit, or after `LOOK_INTERVAL`."""
        if self.count == count:
            self._next.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(LOOK_INTERVAL):
                    await self._next.wait()


class TimeSkipper:
    """Skips to the timers of workflows that clients wait for, and advances the clock on request.

    The clock jumps only while nothing is queued or running, and stops at each alarm of any workflow
    or schedule. Everything therefore happens in the order that it would in real time. `Engine`
    starts it, and the management API calls it.
    """

    def __init__(
        self,
        context: Context,
        clock: SkippingClock,
        outlook: Outlook,
        waits: Waits,
        commits: Commits,
        jumped: Callable[[], None],
    ) -> None:
        self._context = context
        self.clock = clock
        self._outlook = outlook
        self._waits = waits
        self._commits = commits
        self._jumped = jumped
        self._moving = asyncio.Lock()
        self._stopped = False
        self._checked_at: Instant = 0
        """Alarms up to this time had been dealt with when the sidecar was last found idle."""
        self.paused = False
        """Whether waiting for a completion leaves the clock alone. `advance` still moves it."""

    def start(self) -> None:
        self._context.tasks.spawn_critical(self._skip_for_waiters(), "skipping time")
        self._context.tasks.spawn_critical(self._purge_expired(), "retention in real time")

    def stop(self) -> None:
        self._stopped = True

    async def advance(self, seconds: float) -> None:
        """Returns once all that came due has been dealt with.

        The real time that this takes comes on top. Otherwise 30 days would end just before the last
        of 30 daily timers, since each is set a moment after the one before it fires.
        """
        clock = self.clock
        deadline = clock.monotonic() + ADVANCE_TIMEOUT_SECONDS
        async with self._moving:
            began, goal = clock.skipped, after(clock.skipped, seconds)
            if goal > MAX_SKIPPED:
                raise InvalidRequest(
                    "The clock cannot get more than 200 years ahead. Advance it by less, or start "
                    "a sidecar on a new state store."
                )
            while not self._stopped and clock.monotonic() < deadline:
                seen = self._commits.count
                if not await self._is_idle(seen):
                    await self._commits.wait_since(seen)
                    continue
                if clock.skipped >= goal:
                    return
                await self._jump(goal - clock.skipped, seen, lambda: True)
            raise Unavailable(await self._why_unfinished(began))

    async def _why_unfinished(self, began: int) -> str:
        moved = f"The clock moved by only {seconds_between(began, self.clock.skipped):.0f} s"
        if self._stopped:
            return f"{moved}, because the sidecar is stopping."
        busy = await self._outlook.with_work()
        return (
            f"{moved} in {ADVANCE_TIMEOUT_SECONDS:g} s, since it jumps only while nothing is "
            f"queued or running{f', and {busy!r} has work' if busy else ''}. Check that a worker "
            "is connected, that no activity hangs, and that no timer or schedule repeats too often."
        )

    async def _skip_for_waiters(self) -> None:
        looked_at, backoff = None, self._context.backoff()
        while True:
            seen, awaited = self._commits.count, self._awaited()
            try:
                if awaited and looked_at != (seen, awaited):
                    async with self._moving:
                        if await self._is_idle(seen):
                            if await self._skip_once(awaited, seen):
                                continue
                            looked_at = seen, awaited
                backoff.reset()
            except _PASSING as error:
                self._context.log.report("cannot skip time", error)
                await asyncio.sleep(backoff.next())
            await self._commits.wait_since(seen)

    def _awaited(self) -> list[str]:
        return [] if self.paused or self._stopped else self._waits.awaited_to_end()

    async def _skip_once(self, awaited: list[str], seen: int) -> bool:
        """Returns whether any of these workflows has a timer to skip to."""
        clock = self.clock
        latest = clock.now() - clock.skipped + MAX_SKIPPED
        for instance_id in awaited:
            at = await self._outlook.timer_in_tree(instance_id, latest)
            if at is not None and at > clock.now():
                break
        else:
            return False
        await self._jump(at - clock.now(), seen, lambda: instance_id in self._awaited())
        return True

    async def _is_idle(self, seen: int) -> bool:
        """Whether nothing is due, queued or running, and `seen` is still the last commit."""
        outlook, self._checked_at = self._outlook, self.clock.now()
        if outlook.is_busy or await outlook.with_work() or await outlook.fire_due():
            return False
        return self._is_still_idle(seen)

    def _is_still_idle(self, seen: int) -> bool:
        return self._commits.count == seen and not self._outlook.is_busy

    async def _jump(self, most: int, seen: int, is_wanted: Callable[[], bool]) -> None:
        """Jumps by `most` microseconds, or to an alarm before that, if nothing has changed."""
        clock = self.clock
        alarm = await self._outlook.next_alarm(self._checked_at, clock.now() + most)
        ahead = most if alarm is None else alarm - clock.now()
        if ahead <= 0:
            return
        await clock.save(clock.skipped + ahead)
        # Nothing is awaited between this check and the jump.
        if self._is_still_idle(seen) and is_wanted():
            clock.skipped += ahead
            self._jumped()
        else:
            await clock.save(clock.skipped)

    async def _purge_expired(self) -> None:
        while True:
            await asyncio.sleep(EXPIRY_INTERVAL)
            try:
                await self._outlook.purge_expired()
            except _PASSING as error:
                self._context.log.report("cannot purge expired workflows", error)
