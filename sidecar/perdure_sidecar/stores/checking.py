"""Reports the rows that cannot be read, and keeps each from affecting any other instance."""

import logging
from collections.abc import Awaitable, Callable, Collection, Sequence
from functools import partial
from itertools import compress

from perdure.clock import Clock
from perdure.instants import Instant
from perdure.metrics import Registry
from perdure.wire import state_pb2 as st
from perdure_sidecar.core import stalls, tampering
from perdure_sidecar.core.errors import Unsupported
from perdure_sidecar.core.instance import FORMAT, OVER
from perdure_sidecar.core.records import UNREADABLE, Section, Snapshot, Status, Summary, Write
from perdure_sidecar.core.restore import read_header
from perdure_sidecar.stores.forwarding import ForwardingStore
from perdure_sidecar.stores.protocol import Position, Query, Store, StoreUnavailable
from perdure_sidecar.stores.rows import DamagedSummary

log = logging.getLogger(__name__)

WARNING_INTERVAL_SECONDS = 10.0


class CheckedStore(ForwardingStore):
    """Counts and warns about each unreadable row that is read. A sidecar wraps its store in it.

    A row with a damaged column is returned as a damaged instance, which is stalled unless it has
    finished. Nothing is written for that, so a repaired row resumes. A row whose id or sort key is
    damaged cannot serve as a cursor, so it is left out and later rows fill its page.
    """

    def __init__(
        self, store: Store, clock: Clock, registry: Registry, *, holds_workflows: bool = True
    ) -> None:
        super().__init__(store)
        self._clock = clock
        self._holds_workflows = holds_workflows
        self._quiet_until = clock.monotonic()
        self._unreadable = registry.counter(
            "dapr_runtime_workflow_unreadable_row_count",
            "Number of times that this sidecar read a workflow instance's row from the state store "
            "and found it damaged, or in the format of a newer release.",
            "cause",
        )
        for cause in ("damaged", "newer_format"):
            self._unreadable.add(cause, amount=0)

    async def commit(self, write: Write) -> None:
        if write.expected and write.expected.execution_id == UNREADABLE:
            raise StoreUnavailable(
                f"Instance {write.instance_id!r} cannot be changed or purged, because its stored "
                "execution ID or version is damaged. Repair or delete its row, or restore the "
                "state store from a backup."
            )
        await self._store.commit(write)

    async def load(self, instance_id: str, sections: Collection[Section]) -> Snapshot | None:
        snapshot = await self._store.load(instance_id, sections)
        return snapshot and Snapshot(self._checked(snapshot.summary), snapshot.entries)

    async def find(self, query: Query, after: str | None, limit: int) -> Sequence[Summary]:
        return await self._page(partial(self._store.find, query, after), limit)

    async def newest(self, query: Query, after: Position | None, limit: int) -> Sequence[Summary]:
        sorted_by = "updated_at" if query.by_end else "created_at"
        return await self._page(partial(self._store.newest, query, after), limit, sorted_by)

    async def due(
        self, shards: frozenset[int], until: Instant, after: Summary | None, limit: int
    ) -> Sequence[Summary]:
        return await self._page(partial(self._store.due, shards, until, after), limit, "due_at")

    async def needing_worker(
        self, shards: frozenset[int], after: Summary | None, limit: int
    ) -> Sequence[Summary]:
        fetch = partial(self._store.needing_worker, shards, after)
        return await self._page(fetch, limit, "created_at")

    async def _page(
        self, fetch: Callable[[int], Awaitable[Sequence[Summary]]], limit: int, *sorted_by: str
    ) -> list[Summary]:
        """A short page means the end, so this asks for more rows until enough of them remain."""
        cursor, asked = {"instance_id", *sorted_by}, limit
        while True:
            found = await fetch(asked)
            kept = [not (isinstance(r, DamagedSummary) and cursor & r.damaged) for r in found]
            if sum(kept) >= limit or len(found) < asked:
                return list(compress(map(self._checked, found), kept))[:limit]
            asked *= 2

    def _checked(self, row: Summary) -> Summary:
        damage = "its header cannot be decoded"
        if isinstance(row, DamagedSummary):
            damage = f"its {', '.join(sorted(row.damaged))} cannot be read"
            if self._holds_workflows:
                row = _marked_as_damaged(row, stalls.unreadable(damage))
            else:
                self._report(row, "damaged", f"It holds a payload, and {damage}. Restore a backup.")
        try:
            if not self._holds_workflows:
                return row
            if (header := read_header(row)) is None or (header.guessed and not header.tampering):
                self._report(row, "damaged", stalls.unreadable(damage).description)
            elif row.stall_reason:  # Signing may have been turned off since the row was marked.
                return tampering.unmarked(row, header)
        except Unsupported as error:
            self._report(row, "newer_format", str(error))
        return row

    def _report(self, row: Summary, cause: str, explanation: str) -> None:
        self._unreadable.add(cause)
        if (now := self._clock.monotonic()) >= self._quiet_until:
            self._quiet_until = now + WARNING_INTERVAL_SECONDS
            fields = {"instance_id": row.instance_id}
            log.warning("a row of the state store cannot be read. %s", explanation, extra=fields)


def _marked_as_damaged(row: Summary, stall: st.Stall) -> Summary:
    """Protobuf merges concatenated messages, so whatever the stored header holds is kept."""
    # With no format, a lost header is rebuilt by a write. That needs a readable execution ID.
    mark = st.Header(guessed=True, format=FORMAT if row.execution_id == UNREADABLE else 0)
    header = mark.SerializeToString() + row.header
    if row.status not in OVER:
        # This stall goes last, to win over a stored one. Otherwise a turn would write the mark.
        header += st.Header(stall=stall).SerializeToString()
        row = row._replace(status=Status.STALLED, stall_reason=stall.reason)
    return Summary._make((*row[:-1], header))
