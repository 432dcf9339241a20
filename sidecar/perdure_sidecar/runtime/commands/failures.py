"""Reads failed workflows together with their causes, for the overview and the filter by cause."""

import asyncio
from collections import OrderedDict
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from functools import lru_cache

from perdure_sidecar.core import causes
from perdure_sidecar.core.causes import Cause
from perdure_sidecar.core.records import Section, Status, Summary
from perdure_sidecar.runtime.context import Context
from perdure_sidecar.stores.protocol import Position, Query

MAX_EXAMINED = 10_000
READING_SECONDS = 0.4
"""One `Scan` examines at most that many instances, and for about this long."""
MAX_REMEMBERED = 2 * MAX_EXAMINED
_PAGE = 500
_READS_AT_ONCE = 4


class Causes:
    """Finds why failed instances failed, which takes a read of each one's history.

    A finished execution never changes, so its cause is remembered, and a repeated `Scan` gets
    further than the one before. The `Inspector` has one.
    """

    def __init__(self, context: Context) -> None:
        self.context = context
        self._known: OrderedDict[int, tuple[Cause, str]] = OrderedDict()
        # Equal causes share one object, and their key is worked out once.
        self._with_key = lru_cache(1024)(lambda cause: (cause, cause.key))

    def known(self, row: Summary) -> tuple[Cause, str] | None:
        """The cause and its key, if they are remembered."""
        if found := self._known.get(execution := _execution(row)):
            self._known.move_to_end(execution)
        return found

    async def learn(self, rows: Sequence[Summary]) -> None:
        await asyncio.gather(*(self._read(row) for row in rows if not self.known(row)))

    async def _read(self, row: Summary) -> None:
        snapshot = await self.context.store.load(row.instance_id, (Section.HISTORY,))
        if snapshot is None or snapshot.summary.status != Status.FAILED:
            return  # It has been purged or replaced, or its signature does not hold.
        if snapshot.summary.execution_id == row.execution_id:
            self._known[_execution(row)] = self._with_key(causes.of_snapshot(snapshot))
            if len(self._known) > MAX_REMEMBERED:
                self._known.popitem(last=False)


def _execution(row: Summary) -> int:
    """A number takes the same room however long the IDs are."""
    return hash((row.instance_id, row.execution_id, row.created_at))


class Scan:
    """Yields the failed instances that match a query, newest first, with their causes and keys.

    It stops early once it has done a call's share of work, and then sets `stopped_after`.
    """

    def __init__(self, known: Causes, query: Query, after: Position | None) -> None:
        failed = frozenset({Status.FAILED})
        self._causes = known
        self._query = replace(query, statuses=failed & (query.statuses or failed))
        self._after = after
        self.stopped_after: Position | None = None

    async def __aiter__(self) -> AsyncIterator[tuple[Summary, Cause, str]]:
        known, context = self._causes, self._causes.context
        deadline, examined = context.clock.monotonic() + READING_SECONDS, 0
        after, has_read = self._after, False
        while page := await context.store.newest(self._query, after, _PAGE):
            for at, row in enumerate(page):
                found = known.known(row)
                # Every scan reads something, so that repeating it gets further however slow it is.
                late = not found and has_read and context.clock.monotonic() > deadline
                if late or examined == MAX_EXAMINED:
                    self.stopped_after = after
                    return
                if not found:
                    await known.learn(page[at : at + _READS_AT_ONCE])
                    found, has_read = known.known(row), True
                # It may have been purged or replaced since, or be shown as stalled by a check.
                if found and row.status == Status.FAILED:
                    yield row, *found
                after, examined = self._query.position(row), examined + 1
            if len(page) < _PAGE:
                return
