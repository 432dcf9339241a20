"""The Redis store. Every read and write is a script, and so is atomic."""

import json
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple, Self

from redis.asyncio.connection import Connection

from perdure.instants import Instant
from perdure.placement import shard_of
from perdure.tasks import Tasks
from perdure_sidecar.core.records import Fence, Section, Snapshot, Status, Summary, Write
from perdure_sidecar.stores import rows
from perdure_sidecar.stores.group_commit import GroupCommit, Outcomes
from perdure_sidecar.stores.pool import Pool
from perdure_sidecar.stores.protocol import Claim, ClaimKey, Conflict, Query, StoreUnavailable
from perdure_sidecar.stores.redis import scripts
from perdure_sidecar.stores.redis.driver import Argument, RedisDriver
from perdure_sidecar.stores.redis.settings import Settings

COMMIT_LANES = 2
_INSTANT_BYTES = 8
_ANY_TIME = (rows.EARLIEST, rows.LATEST)


class _Encoded(NamedTuple):
    instance_id: str
    arguments: list[Argument]


class RedisStore:
    @classmethod
    async def open(cls, settings: Settings, namespace: str, app_id: str) -> Self:
        store = cls(settings, RedisDriver(settings, namespace, app_id))
        await store.claims("")  # The first connection checks the server and fetches the identity.
        store._pool.opening = False
        if settings.master_name:
            store._tasks.spawn(store._driver.follow_sentinels(), "follow the sentinels")
        return store

    def __init__(self, settings: Settings, driver: RedisDriver) -> None:
        self._driver = driver
        self._tasks = Tasks()
        self._pool: Pool[Connection] = Pool(driver, settings.pool_size, settings.timeout)
        self._commits = GroupCommit(
            _encode, self._apply, timeout=settings.timeout, lanes=COMMIT_LANES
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
        summary, header, *hashes = found
        entries = (
            (section, int(number), data)
            for section, flat in zip(numbers, hashes, strict=True)
            for number, data in _pairs(flat)
        )
        return rows.snapshot(_summary(summary, header), sections, entries)

    async def find(self, query: Query, after: str | None, limit: int) -> Sequence[Summary]:
        span = (b"-" if after is None else b"(" + after.encode(), b"+")
        wanted = ("status", rows.listed(rows.wanted_statuses(query)))
        return await self._scan(("ids", 0), span, wanted, rows.creation_bounds(query), limit)

    async def due(
        self, shards: frozenset[int], until: Instant, after: Summary | None, limit: int
    ) -> Sequence[Summary]:
        start = b"(" + _member(after.due_at, after.instance_id) if after else b"-"
        # No UTF-8 holds the byte 0xff, so this follows every id.
        span = (start, b"(" + _member(until, "") + b"\xff")
        wanted = ("shard", rows.listed(shards))
        return await self._scan(("due", _INSTANT_BYTES), span, wanted, _ANY_TIME, limit)

    async def needing_worker(
        self, shards: frozenset[int], after: Summary | None, limit: int
    ) -> Sequence[Summary]:
        span = (b"(" + _member(after.created_at, after.instance_id) if after else b"-", b"+")
        wanted = ("shard", rows.listed(shards))
        return await self._scan(("needing-worker", _INSTANT_BYTES), span, wanted, _ANY_TIME, limit)

    async def claims(self, instance_id: str) -> Sequence[Claim]:
        found = await self._run(scripts.CLAIMS, instance_id.encode())
        return sorted(
            Claim(ClaimKey(instance_id, *json.loads(key)), *json.loads(state))
            for key, state in _pairs(found)
        )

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
        codes = await self._run(scripts.COMMIT, *(a for write in batch for a in write.arguments))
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
        created: tuple[Instant, Instant],
        limit: int,
    ) -> list[Summary]:
        """`index` is a name and where the id starts in a member; `wanted` a field and values."""
        start, end = span
        page: list[Summary] = []
        while len(page) < limit and wanted[1]:
            room = limit - len(page)
            last, *flat = await self._run(scripts.SCAN, *index, start, end, *wanted, *created, room)
            # Lua compares instants as floats, which lets through a few that lie just outside.
            found = (_summary(summary, header) for summary, header in _pairs(flat))
            page += (row for row in found if created[0] <= row.created_at <= created[1])
            if not last:
                break
            start = b"(" + last
        return page

    async def _run(self, script: scripts.Script, *arguments: Argument) -> Any:
        return await self._pool.run(lambda link: self._driver.evaluate(link, script, *arguments))


def _encode(write: Write) -> _Encoded:
    """The arguments that `scripts.COMMIT` takes for one write."""
    instance_id, row = write.instance_id, write.summary
    arguments: list[Argument] = [instance_id.encode(), _fence(write.expected)]
    if row is None:
        return _Encoded(instance_id, [*arguments, "", "", 0, 0, *[""] * 9])
    arguments += (
        rows.listed(write.clear),
        rows.listed({entry[0] for entry in write.remove} | {entry[0] for entry in write.put}),
        len(write.remove),
        len(write.put),
        _fence(row.fence),
        json.dumps(row[:-1], ensure_ascii=False, separators=(",", ":")).encode(),
        row.header,
        shard_of(instance_id),
        int(row.status),
        row.created_at,
        b"" if row.status == Status.PURGED else instance_id.encode(),
        _member(row.due_at, instance_id),
        _member(row.created_at if row.needs_worker else None, instance_id),
    )
    for section, number in write.remove:
        arguments += (int(section), number)
    for section, number, data in write.put:
        arguments += (int(section), number, data)
    return _Encoded(instance_id, arguments)


def _summary(summary: bytes, header: bytes) -> Summary:
    fields = json.loads(summary)
    fields[4] = Status(fields[4])
    return Summary._make((*fields, header))


def _fence(fence: Fence | None) -> bytes:
    return f"{fence.version}:{fence.execution_id}".encode() if fence else b""


def _member(instant: Instant | None, instance_id: str) -> bytes:
    """Sorts by instant and then by id. A score could not: it is a float."""
    if instant is None:
        return b""
    return (instant - rows.EARLIEST).to_bytes(_INSTANT_BYTES) + instance_id.encode()


def _pairs(flat: Sequence[bytes]) -> Iterable[tuple[bytes, bytes]]:
    return zip(flat[::2], flat[1::2], strict=True)
