"""How the SQL stores find the newest instances that match a query.

One index, on (status, name, creation, id), serves most queries. Each pair of a status and a name
is a *run* that is already in order, so a page is a merge of the runs' heads, and it costs the same
for a rare value as for a common one. A parent and a stall reason each have a partial index.

No index has both an id prefix and the order of creation, so a prefix needs the plan made here.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

from perdure_sidecar.core.records import Summary
from perdure_sidecar.stores import rows
from perdure_sidecar.stores.protocol import Position, Query

FEW_IDS = 10_000
"""A prefix with no more instances than this is served by reading and sorting them all."""
SPANS = tuple(1_000_000 * 4**power for power in range(14))
"""Microseconds, from a second to two years."""


class Indexes(Protocol):
    async def has_more_ids(self, prefix: str, than: int) -> bool: ...

    async def by_id(self, query: Query, after: Position | None, limit: int) -> Sequence[Summary]:
        """Reads every instance that has the query's prefix."""

    async def by_time(self, query: Query, after: Position | None, limit: int) -> Sequence[Summary]:
        """Reads each run backwards until it has `limit` matches."""


async def newest(
    indexes: Indexes, query: Query, after: Position | None, limit: int
) -> Sequence[Summary]:
    if not rows.wanted_statuses(query):
        return []
    if not query.id_prefix or query.parent_id is not None or query.stall_reason is not None:
        return await indexes.by_time(query, after, limit)
    if not await indexes.has_more_ids(query.id_prefix, FEW_IDS):
        return await indexes.by_id(query, after, limit)

    # Prefixes tend to go with names, and a run with no match would be read to its end. So all
    # the runs are read together, a widening span of time at once.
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
