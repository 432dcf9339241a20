"""A clock that can be ahead of real time, and the mark that says so in its store.

The mark is a row with no instance, which no list, count or sweep sees. Its header has the usual
format version, and the header's `clock` holds how far ahead the clock is.
"""

from perdure.clock import Clock
from perdure.instants import Instant
from perdure.wire import state_pb2 as st
from perdure_sidecar.core import schedule_ids
from perdure_sidecar.core.instance import FORMAT
from perdure_sidecar.core.records import MAX_NAME_BYTES, Status, Summary, Write
from perdure_sidecar.core.restore import intact_header
from perdure_sidecar.stores.protocol import Conflict, Query, Store, StoreUnusable

MARK_ID = "skip-time".ljust(MAX_NAME_BYTES + 1, "_")
"""Longer than an instance's id can be."""
_ANOTHER_STORE = "another --data-dir, or another state store"


class SkippingClock:
    """The `Clock` of a sidecar with `--skip-time`: real time, plus what has been skipped.

    Its monotonic time stays real, and so do rates, activity timeouts and retries. `TimeSkipper`
    calls `save` before it raises `skipped`, so a restart never sets the clock back.
    """

    def __init__(self, real: Clock, store: Store, skipped: int) -> None:
        self._real = real
        self._store = store
        self.skipped = skipped
        """In microseconds."""

    def now(self) -> Instant:
        return self._real.now() + self.skipped

    def monotonic(self) -> float:
        return self._real.monotonic()

    async def save(self, skipped: int) -> None:
        stored = await self._store.load(MARK_ID, ())
        fence = stored.summary.fence if stored else None
        header = st.Header(format=FORMAT, phase=Status.PURGED, clock=skipped)
        row = Summary(
            instance_id=MARK_ID,
            execution_id="skip-time",
            version=fence.version + 1 if fence else 1,
            name="",
            status=Status.PURGED,
            parent_id=None,
            stall_reason=None,
            created_at=self._real.now(),
            updated_at=self._real.now(),
            needs_worker=False,
            due_at=None,
            header=header.SerializeToString(),
        )
        await self._store.commit(Write(MARK_ID, fence, row))


async def clock_for(store: Store, real: Clock, *, skip_time: bool) -> Clock:
    """Raises `StoreUnusable` unless the store suits the flag. An empty one is marked for it."""
    mark = await store.load(MARK_ID, ())
    if not skip_time:
        if mark:
            raise StoreUnusable(
                "The state store was made for tests with --skip-time, and its times may be in the "
                f"future. Only a sidecar with that flag can use it. Give {_ANOTHER_STORE}."
            )
        return real
    if mark:
        if (header := intact_header(mark.summary)) is None:
            raise StoreUnusable(
                "The state store's record of the skipped time is damaged, or in a newer format. "
                f"Upgrade Perdure, or give {_ANOTHER_STORE}."
            )
        return SkippingClock(real, store, header.clock)
    if await store.find(Query(), None, 1) or await store.load(schedule_ids.INDEX_ID, ()):
        raise StoreUnusable(
            "--skip-time is for tests, and the state store has workflows or schedules that run in "
            f"real time. Give {_ANOTHER_STORE}."
        )
    clock = SkippingClock(real, store, 0)
    try:
        await clock.save(0)
    except Conflict:
        raise StoreUnusable(
            f"Another sidecar with --skip-time is using the state store. Give {_ANOTHER_STORE}."
        ) from None
    return clock
