"""The Redis store. Every read and write is a script, and so is atomic."""

import asyncio
import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from heapq import nlargest
from typing import Any, NamedTuple, Self

from redis.asyncio.connection import Connection
from redis.exceptions import ResponseError

from perdure.instants import Instant
from perdure.placement import shard_of
from perdure.tasks import Tasks
from perdure_sidecar.core.records import Fence, Section, Snapshot, Status, Summary, Write
from perdure_sidecar.stores import rows
from perdure_sidecar.stores.group_commit import GroupCommit, Outcomes
from perdure_sidecar.stores.pool import Pool
from perdure_sidecar.stores.protocol import (
    Claim,
    ClaimKey,
    Conflict,
    Counts,
    Grouping,
    Intervals,
    Position,
    Query,
    StoreFull,
    StoreUnavailable,
    Tally,
)
from perdure_sidecar.stores.redis import members, scripts
from perdure_sidecar.stores.redis.driver import Argument, RedisDriver
from perdure_sidecar.stores.redis.settings import Settings

CONCURRENT_BATCHES = 2
MAX_MEMBERS_PER_READ = 1000
"""How many members of a group one script reads."""


class _Encoded(NamedTuple):
    instance_id: str
    arguments: list[Argument]
    is_purge: bool


class RedisStore:
    """The `Store` for `state.redis`, which any number of replicas may share.

    `open_store` opens it. An instance and its index entries change in one script, and so
    atomically. Writes are only as durable as the server is configured to make them, and opening
    warns if they may be lost.
    """

    @classmethod
    async def open(cls, settings: Settings, namespace: str, app_id: str) -> Self:
        store = cls(settings, RedisDriver(settings, namespace, app_id))
        await store.claims("")  # The first connection checks the server and fetches the identity.
        store._pool.opening = False
        if settings.master_name:
            store._tasks.spawn_critical(store._driver.follow_sentinels(), "follow the sentinels")
        return store

    def __init__(self, settings: Settings, driver: RedisDriver) -> None:
        self._driver = driver
        self._tasks = Tasks()
        self._adding_ends = asyncio.Lock()
        self._pool: Pool[Connection] = Pool(
            driver, settings.pool_size, settings.timeout, settings.max_idle
        )
        self._commits = GroupCommit(
            _encode, self._apply, timeout=settings.timeout, concurrency=CONCURRENT_BATCHES
        )

    @property
    def identity(self) -> str:
        return self._driver.identity

    async def commit(self, write: Write) -> None:
        await self._commits.commit(write)

    async def load(self, instance_id: str, sections: Collection[Section]) -> Snapshot | None:
        numbers = sorted({int(section) for section in sections})
        found = await self._run(scripts.LOAD, instance_id.encode(), *numbers)
        if found is None:
            return None
        row, *hashes = found
        entries = [
            (section, _parsed(number), data)
            for section, flat in zip(numbers, hashes, strict=True)
            for number, data in _pairs(flat)
        ]
        return rows.snapshot(_values(row), sections, entries)

    async def find(self, query: Query, after: str | None, limit: int) -> Sequence[Summary]:
        first, beyond = rows.id_bounds(query)
        start = first if after is None else max(first, after.encode() + b"\0")
        wanted = ("status", rows.listed(rows.wanted_statuses(query)))
        return await self._scan(("ids", 0), (b"[" + start, b"(" + beyond), wanted, limit, query)

    async def newest(self, query: Query, after: Position | None, limit: int) -> Sequence[Summary]:
        await self._add_missing_ends(query)
        return await self._newest(query, after, limit)

    async def tally(self, query: Query, by: Grouping) -> Tally:
        await self._add_missing_ends(query)
        index, groups = members.groups(query)
        if by == "name" or not members.hold_only_matches(query):
            counted, after = Counter[Any](), None
            while page := await self._newest(query, after, MAX_MEMBERS_PER_READ):
                counted.update(rows.group_of(row, query, by) for row in page)
                if len(page) < MAX_MEMBERS_PER_READ or after == query.position(page[-1]):
                    break
                after = query.position(page[-1])
            return dict(counted)
        first, last = rows.order_bounds(query)
        spans: dict[int | None, tuple[int, int]] = {None: (first, last)}
        if isinstance(by, Intervals):
            starts = enumerate(range(by.start, by.last_instant + 1, by.length))
            spans = {n: (max(at, first), min(at + by.length - 1, last)) for n, at in starts}
        ranges = [(index, *members.between(g, *span)) for span in spans.values() for g in groups]
        labels = (label for label in spans for _ in groups)
        return rows.tally(zip(labels, await self._sizes(ranges), strict=True), by)

    async def _sizes(self, ranges: Iterable[tuple[str, bytes, bytes]]) -> Any:
        arguments: list[Argument] = [part for each in ranges for part in each]
        return await self._run(scripts.BETWEEN, *arguments, low_priority=True)

    async def _add_missing_ends(self, query: Query) -> None:
        """Indexes the finished instances that the first release wrote, if the query needs them."""
        for status in rows.wanted_statuses(query) if query.by_end else ():
            group = members.ended_group(status)
            least, below = members.between(bytes([status]))
            ranges = (("statuses", least, below), ("stalled", *members.between(group)))
            async with self._adding_ends:
                finished, indexed = await self._sizes(ranges)
                while finished > indexed and below:
                    last, *lacking = await self._run(
                        scripts.WITHOUT_ENDS, below, least, group, low_priority=True
                    )
                    arguments: list[Argument] = []
                    for stored, row in zip(lacking, map(_summary, lacking), strict=True):
                        instance_id, _, _, fence, *_ = stored
                        end = group + members.number(row.updated_at) + instance_id
                        arguments += (instance_id, fence or b"", end)
                    if arguments:
                        await self._run(scripts.ADD_ENDS, *arguments, low_priority=True)
                        finished, indexed = await self._sizes(ranges)
                    below = last and b"(" + last

    async def _newest(self, query: Query, after: Position | None, limit: int) -> list[Summary]:
        index, groups = members.groups(query)
        at, instance_id = rows.ceiling(query, after)
        below = members.number(at) + instance_id
        least = members.number(rows.order_bounds(query)[0])
        page: list[Summary] = []
        count = min(limit, MAX_MEMBERS_PER_READ)
        while len(page) < limit:
            found = await self._run(
                scripts.LAST, index, below, least, count, *groups, low_priority=True
            )
            page += await self._matching(query, last := nlargest(count, found))
            if len(last) < count:
                break
            below, count = last[-1], min(4 * count, MAX_MEMBERS_PER_READ)
        return page[:limit]

    async def counts(self, only: Status | None = None) -> Counts:
        statuses = rows.counted_statuses(only)
        found = ((*members.counted(group), size) for group, size in await self._run(scripts.COUNTS))
        return rows.counts(count for count in found if count[0] in statuses)

    async def due(
        self, shards: frozenset[int], until: Instant, after: Summary | None, limit: int
    ) -> Sequence[Summary]:
        start = b"(" + members.timed(after.due_at, after.instance_id) if after else b"-"
        span = (start, b"(" + members.number(until) + rows.BEYOND_TEXT)
        wanted = ("shard", rows.listed(shards))
        return await self._scan(("due", members.NUMBER_BYTES), span, wanted, limit)

    async def needing_worker(
        self, shards: frozenset[int], after: Summary | None, limit: int
    ) -> Sequence[Summary]:
        span = (b"(" + members.timed(after.created_at, after.instance_id) if after else b"-", b"+")
        wanted = ("shard", rows.listed(shards))
        return await self._scan(("needing-worker", members.NUMBER_BYTES), span, wanted, limit)

    async def scan(self, after: str | None, limit: int) -> tuple[Sequence[str], str | None]:
        """No index holds purged rows, so this walks the keys. `after` is Redis's own cursor."""
        start = after if after and re.fullmatch("[0-9]{1,19}", after) else "0"
        cursor, keys = await self._run(scripts.KEYS, start, limit, low_priority=True)
        ids = (rows.text(key[len(self._driver.prefix) :].partition(b":")[2]) for key in keys)
        return [i for i in ids if isinstance(i, str)], None if cursor == b"0" else cursor.decode()

    async def claims(self, instance_id: str) -> Sequence[Claim]:
        found = await self._run(scripts.CLAIMS, instance_id.encode())
        joined = (key[:-1] + b"," + state[1:] for key, state in _pairs(found))  # Two JSON arrays.
        return rows.claims(instance_id, map(_parsed, joined))

    async def write_claims(self, put: Sequence[Claim], remove: Sequence[ClaimKey]) -> None:
        arguments: list[Argument] = []
        for claim in put:
            arguments += (claim.key.instance_id, json.dumps(claim.key[1:]), json.dumps(claim[1:]))
        for key in remove:
            arguments += (key.instance_id, json.dumps(key[1:]), "")
        await self._run(scripts.WRITE_CLAIMS, *arguments)

    async def close(self) -> None:
        try:
            await self._commits.close()
        finally:
            await self._pool.close()
            await self._tasks.close()

    async def _apply(self, batch: Sequence[_Encoded]) -> Outcomes:
        return await self._pool.run(lambda link: self._apply_on(link, batch))

    async def _apply_on(self, link: Connection, batch: Sequence[_Encoded]) -> Outcomes:
        try:
            return await self._write(link, scripts.COMMIT, batch)
        except ResponseError as error:
            if not isinstance(full := self._driver.explain(error), StoreFull):
                raise
        # Nothing was written. A purge may have to store the messages that carry it to children.
        purges = [write for write in batch if write.is_purge]
        purged = iter(
            await self._write(link, scripts.COMMIT_DESPITE_LIMIT, purges) if purges else ()
        )
        return [next(purged) if write.is_purge else StoreFull(*full.args) for write in batch]

    async def _write(
        self, link: Connection, script: scripts.Script, batch: Sequence[_Encoded]
    ) -> Outcomes:
        arguments = (argument for write in batch for argument in write.arguments)
        codes = await self._driver.evaluate(link, script, *arguments)
        return [self._outcome(w.instance_id, code) for w, code in zip(batch, codes, strict=True)]

    def _outcome(self, instance_id: str, code: int) -> Exception | None:
        if code == scripts.DAMAGED:
            return StoreUnavailable(
                f"In {self._driver.where}, another program has overwritten a key of instance "
                f"{instance_id!r} under {self._driver.prefix}. Restore it from a backup."
            )
        return Conflict(instance_id) if code == scripts.CONFLICT else None

    async def _scan(
        self,
        index: tuple[str, int],
        span: tuple[bytes, bytes],
        wanted: tuple[str, str],
        limit: int,
        query: Query | None = None,
    ) -> list[Summary]:
        """`index` is a name and where the id starts in a member; `wanted` a field and values."""
        start, end = span
        filters = query or Query()
        created, texts = rows.creation_bounds(filters), _texts(filters)
        page: list[Summary] = []
        while len(page) < limit and wanted[1]:
            arguments: list[Argument] = [*index, start, end, *wanted, *created]
            arguments += (limit - len(page), *texts)
            last, *stored = await self._run(
                scripts.SCAN, *arguments, low_priority=query is not None
            )
            # The script lets a few too many through: it compares instants as floats, for one.
            found = map(_summary, stored)
            page += (row for row in found if query is None or query.matches(row))
            if not last:
                break
            start = b"(" + last
        return page

    async def _matching(self, query: Query, positions: Sequence[bytes]) -> list[Summary]:
        prefix, _ = rows.id_bounds(query)
        ids = (position[members.NUMBER_BYTES :] for position in positions)
        if not (
            candidates := [instance_id for instance_id in ids if instance_id.startswith(prefix)]
        ):
            return []
        stored = await self._run(scripts.ROWS, *_texts(query), *candidates, low_priority=True)
        # An id that has just been used again belongs on another page.
        asked = set(positions)
        return [
            row
            for row in map(_summary, stored)
            if query.matches(row)
            and (
                isinstance(row, rows.DamagedSummary) or members.timed(*query.position(row)) in asked
            )
        ]

    async def _run(
        self, script: scripts.Script, *arguments: Argument, low_priority: bool = False
    ) -> Any:
        return await self._pool.run(
            lambda link: self._driver.evaluate(link, script, *arguments), low_priority=low_priority
        )


def _encode(write: Write) -> _Encoded:
    """The arguments that `scripts.COMMIT` takes for one write."""
    instance_id, row = write.instance_id, write.summary
    arguments: list[Argument] = [instance_id.encode(), _fence(write.expected)]
    if row is None:
        return _Encoded(
            instance_id, [*arguments, "", "", 0, 0, *[""] * scripts.ROW_ARGUMENTS], True
        )
    arguments += (
        rows.listed(write.clear),
        rows.listed({entry[0] for entry in write.remove} | {entry[0] for entry in write.put}),
        len(write.remove),
        len(write.put),
        _fence(row.fence),
        _json(row[:-1]),
        row.header,
        shard_of(instance_id),
        int(row.status),
        row.created_at,
        *members.of_row(row),
    )
    for section, number in write.remove:
        arguments += (int(section), number)
    for section, number, data in write.put:
        arguments += (int(section), number, data)
    return _Encoded(instance_id, arguments, write.is_purge)


def _summary(row: Sequence[Any]) -> Summary:
    return rows.summary(_values(row))


def _values(row: Sequence[Any]) -> tuple[Any, ...]:
    """The values of a summary, from a row as the scripts return it."""
    instance_id, summary, header, fence, status, created, due, _ = row
    fields = _parsed(summary)
    if isinstance(fields, list) and len(fields) == len(Summary._fields) - 1:
        return *fields, header
    # The scripts keep copies of some values, which are enough to page past it and to purge it.
    version, _, execution_id = (fence or b"").partition(b":")
    due_at = members.number_in(due) if due else b""
    return (
        *(rows.text(instance_id), rows.text(execution_id), _parsed(version), None, _parsed(status)),
        *(None, None, _parsed(created), None, None, due_at, header),
    )


def _parsed(stored: bytes | None) -> Any:
    """None for anything that is not JSON."""
    try:
        return json.loads((stored or b"").decode())
    except ValueError:
        return None


def _fence(fence: Fence | None) -> bytes:
    return f"{fence.version}:{fence.execution_id}".encode() if fence else b""


def _json(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()


def _texts(query: Query) -> list[bytes]:
    """Three pieces that the stored summary of any match holds."""
    filters = (query.name, query.parent_id, query.stall_reason)
    return [b"" if value is None else _json(value) for value in filters]


def _pairs(flat: Sequence[bytes]) -> Iterable[tuple[bytes, bytes]]:
    return zip(flat[::2], flat[1::2], strict=True)
