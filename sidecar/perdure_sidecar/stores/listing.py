"""How the SQL stores find the newest instances that match a query.

One index, on (status, name, creation, id), serves most queries. Each pair of a status and a name
is a *run* that is already in order, so a page is a merge of the runs' heads, and it costs the same
for a rare value as for a common one. A parent and a stall reason each have a partial index, and so
has the time at which finished instances ended.

No index can give an id prefix in order of creation. The nearest is one that sorts the ids within
each *period* of about five hours, and a prefix needs the plan made here.
"""

from collections.abc import Awaitable, Sequence
from dataclasses import replace
from typing import Protocol, TypeAlias

from perdure_sidecar.core.records import Status, Summary
from perdure_sidecar.stores import rows
from perdure_sidecar.stores.protocol import Position, Query

PERIOD_BITS = 34
PERIOD = f"(created_at >> {PERIOD_BITS})"
"""Stored indexes are built on this expression."""
FINISHED = f"status BETWEEN {Status.COMPLETED:d} AND {Status.TERMINATED:d}"
"""The condition of the index of ends, which a statement has to repeat to use that index."""
FEW_IDS = 2000
"""So many instances can simply be read and sorted."""
SPANS = tuple(1_000_000 * 8**power for power in range(10))
"""Microseconds, from a second to four years."""

Page: TypeAlias = Awaitable[Sequence[Summary]]


class Indexes(Protocol):
    """The index queries from which `newest` plans a page. SQLite and PostgreSQL implement them.

    The `by_` methods give the same page for a query, newest first, and differ in what they cost.
    """

    def has_more_ids(self, prefix: str, than: int) -> Awaitable[bool]: ...

    def by_id(self, query: Query, after: Position | None, limit: int) -> Page:
        """Reads every instance that has the query's prefix."""

    def crowded_period(self, query: Query, than: int) -> Awaitable[int | None]:
        """Going back through the query's periods, the one where its prefix passes `than` ids."""

    def by_period(self, query: Query, after: Position | None, limit: int) -> Page:
        """Reads every instance that has the query's prefix and is in one of its periods."""

    def by_time(self, query: Query, after: Position | None, limit: int) -> Page:
        """Reads each run backwards until it has `limit` matches."""

    def finished(self, query: Query, after: Position | None, limit: int) -> Page:
        """Serves a query that is `only_finished`, in either order, from the index of ends."""


async def newest(
    indexes: Indexes, query: Query, after: Position | None, limit: int
) -> Sequence[Summary]:
    if not rows.wanted_statuses(query):
        return []
    if query.only_finished:
        return await indexes.finished(query, after, limit)
    if not query.id_prefix or query.parent_id is not None or query.stall_reason is not None:
        return await indexes.by_time(query, after, limit)
    if not await indexes.has_more_ids(query.id_prefix, FEW_IDS):
        return await indexes.by_id(query, after, limit)

    earliest, latest = rows.creation_bounds(query)[0], rows.ceiling(query, after)[0]
    query = replace(query, created_to=latest)
    period = await indexes.crowded_period(query, FEW_IDS)
    if period is None:
        return await indexes.by_period(query, after, limit)
    page: list[Summary] = []
    if (later := (period + 1) << PERIOD_BITS) <= latest:
        page += await indexes.by_period(
            replace(query, created_from=max(earliest, later)), after, limit
        )
        query = replace(query, created_to=later - 1)
    if len(page) < limit:
        page += await _by_spans(indexes, query, after, limit - len(page))
    return page


def periods(query: Query) -> tuple[int, int]:
    """The first and the last."""
    earliest, latest = rows.creation_bounds(query)
    return earliest >> PERIOD_BITS, latest >> PERIOD_BITS


async def _by_spans(
    indexes: Indexes, query: Query, after: Position | None, limit: int
) -> list[Summary]:
    """Reads all the runs together, a widening span of time at once.

    Prefixes tend to go with names, and a run with no match would otherwise be read to its end.
    """
    head = await indexes.by_time(replace(query, id_prefix=None), after, 1)
    if not head:
        return []
    earliest, latest = rows.creation_bounds(query)[0], head[0].created_at
    starts = [start for span in SPANS if (start := latest - span) > earliest]
    page: list[Summary] = []
    for start in (*starts, earliest):
        within = replace(query, created_from=start, created_to=latest)
        page += await indexes.by_time(within, after, limit - len(page))
        if len(page) == limit:
            break
        latest = start - 1
    return page
