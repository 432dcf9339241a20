"""One run of an import: checks that the source is at rest, reserves its ids, and copies them.

Each instance is one commit, which also records that it was imported, and which succeeds only if
nothing has written to its row meanwhile. So a run can be killed anywhere, and two can overlap.
"""

import asyncio
import hashlib
from collections import Counter
from collections.abc import Callable, Coroutine, Iterable, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import chain, islice
from typing import Any, NamedTuple, Protocol, TypeAlias

from perdure.byte_semaphore import ByteSemaphore
from perdure.wire import state_pb2 as st
from perdure_sidecar.core.errors import Unsupported
from perdure_sidecar.core.instance import status_of
from perdure_sidecar.core.records import Status
from perdure_sidecar.importing import convert, rows
from perdure_sidecar.importing.rows import DaprInstance, Unreadable
from perdure_sidecar.importing.sources.protocol import Source, key_bytes
from perdure_sidecar.importing.target import Held, Target

QUIET_SECONDS = 3.0
"""For how long the source has to stay as it is before anything is written."""
AT_ONCE = 256
READS_AT_ONCE = 4
BYTES_AT_ONCE = 8 << 20
"""Of the instances that have been read and not yet committed. A larger one goes alone."""
EVENT_OVERHEAD_BYTES = 300
KEYS_PER_READ = 500
MAX_RELATED_APPS = 100

_RESERVED = st.Imported(state=st.Imported.RESERVED)
_LEFT = st.Imported(state=st.Imported.LEFT)

_Step: TypeAlias = Callable[[str, bytes], Coroutine[Any, Any, None]]
"""Takes an instance's id and its metadata row."""


class SourceChanging(Exception):
    """Something still writes workflows to the source. The message says what to do.

    `Importer.run` raises it. What the run has copied until then stays.
    """


class Skipped(StrEnum):
    """Why a run did not copy an instance, when nothing is wrong. Summaries print these words."""

    EARLIER = "imported before"
    GIVEN_UP = "given up with a forced purge"
    DAPRDS = "run by daprd itself"


@dataclass(slots=True)
class Tally:
    """What one run has done, for the command's summary and the sidecar's log."""

    copied: Counter[Status] = field(default_factory=Counter)
    skipped: Counter[Skipped] = field(default_factory=Counter)
    failed: int = 0
    signed: int = 0
    """How many of the copied had signatures, which were neither checked nor kept."""
    related_apps: set[str] = field(default_factory=set)
    """Other apps that have to be imported too, before any of them starts."""


class Reporter(Protocol):
    """Hears how a run is going. The command draws a bar from it, and a sidecar logs it."""

    def begin(self, stage: str, total: int | None) -> None: ...

    def done(self, count: int) -> None: ...

    def failed(self, instance_id: str, problem: str) -> None:
        """`problem` gives the cause and the remedy."""


class _Refused(Exception):
    """What the target holds keeps this instance from being copied."""


class _Survey(NamedTuple):
    instances: int
    checksum: int


class Importer:
    """Copies one app's instances, with a bounded number in memory.

    It never changes the source, nor an instance that the target has or had. The command and
    `import_once` each make one for a run.
    """

    def __init__(self, source: Source, target: Target, reporter: Reporter) -> None:
        self._source = source
        self._target = target
        self._app_id = target.policy.app_id
        self._reporter = reporter
        self._prefix = rows.key_prefix(self._app_id, target.policy.namespace)
        self._reads = asyncio.Semaphore(READS_AT_ONCE)
        self._child_reads = asyncio.Semaphore(READS_AT_ONCE)
        self._memory = ByteSemaphore(BYTES_AT_ONCE)
        self._tally = Tally()

    async def run(self) -> Tally:
        """Raises `SourceChanging`, `PayloadUnavailable`, and the errors of a store."""
        self._reporter.begin("Checking that daprd has stopped", None)
        found = await self._survey()
        await asyncio.sleep(QUIET_SECONDS)
        await self._check_unchanged(found)
        if not self._target.is_dry:
            self._reporter.begin("Reserving IDs", found.instances)
            await self._for_each(self._reserve)
        self._reporter.begin("Reading" if self._target.is_dry else "Importing", found.instances)
        await self._for_each(self._import)
        await self._check_unchanged(found)
        return self._tally

    async def _survey(self) -> _Survey:
        count = checksum = 0
        async for page in self._source.scan(self._prefix, rows.METADATA):
            count += len(page)
            for key, value, version in page:
                row = b"\0".join((key_bytes(key), value, version))
                checksum += int.from_bytes(hashlib.sha256(row).digest())
        return _Survey(count, checksum)

    async def _check_unchanged(self, before: _Survey) -> None:
        if await self._survey() != before:
            raise self._changing()

    def _changing(self) -> SourceChanging:
        return SourceChanging(
            f"The workflows of app {self._app_id!r} in {self._source.where} are still "
            "changing. Stop every daprd that runs them, and import again."
        )

    async def _for_each(self, step: _Step) -> None:
        instance_id = slice(len(self._prefix), -len(rows.METADATA))
        async for page in self._source.scan(self._prefix, rows.METADATA):
            for first in range(0, len(page), AT_ONCE):
                batch = page[first : first + AT_ONCE]
                await _all_of(step(row.key[instance_id], row.value) for row in batch)
                self._reporter.done(len(batch))

    async def _reserve(self, instance_id: str, _metadata: bytes) -> None:
        with suppress(Unreadable, Unsupported):  # `_import` reports these.
            rows.check_name("ID", instance_id)
            held = Held()
            while not (held.record or held.taken):
                if await self._target.record(instance_id, held, _RESERVED):
                    return
                held = await self._target.look_up(instance_id)

    async def _import(self, instance_id: str, metadata: bytes) -> None:
        try:
            rows.check_name("ID", instance_id)
            while not await self._copy(instance_id, metadata):
                pass  # A sidecar or another import wrote to the row meanwhile.
        except Unreadable as error:
            self._fail(instance_id, f"In Dapr's store, {error}. Repair it, and import again.")
        except (_Refused, Unsupported) as error:
            self._fail(instance_id, str(error))

    def _fail(self, instance_id: str, problem: str) -> None:
        self._tally.failed += 1
        self._reporter.failed(instance_id, problem)

    async def _copy(self, instance_id: str, metadata: bytes) -> bool:
        """Returns False if it has to be tried again."""
        held = await self._target.look_up(instance_id)
        record = held.record or st.Imported()
        if record.state == st.Imported.GIVEN_UP:
            return self._skip(Skipped.GIVEN_UP)
        async with AsyncExitStack() as memory:
            async with self._reads:
                values = await self._read(instance_id, metadata)
                size = sum(EVENT_OVERHEAD_BYTES + len(value or b"") for value in values)
                await memory.enter_async_context(self._memory.holding(size))
            digest = rows.digest(values)
            if record.state == st.Imported.DONE:
                if record.digest != digest:
                    raise _Refused(
                        "It has changed in Dapr's store since it was imported, and Perdure keeps "
                        "the earlier copy. If the app went back to daprd, set Perdure's copy of "
                        "its workflows aside, as the import guide describes, and import again."
                    )
                return self._skip(Skipped.EARLIER)
            stored = rows.decode(metadata, values)
            if convert.runs_in_daprd(stored):
                is_reserved = held.record and record.state == st.Imported.RESERVED
                if is_reserved and not await self._target.record(instance_id, held, _LEFT):
                    return False
                return self._skip(Skipped.DAPRDS)
            if held.taken:
                raise _Refused(
                    "Perdure has another instance with this ID, which is kept. To have Dapr's "
                    "instead, purge that one and import again."
                )
            children = await self._children(stored)
            convert.convert(
                draft := self._target.draft(instance_id, held), stored, children, digest
            )
            if not await self._target.commit(draft):
                return False
        self._tally.copied[status_of(draft.header)] += 1
        self._tally.signed += stored.signed
        if len(self._tally.related_apps) < MAX_RELATED_APPS:
            self._tally.related_apps |= convert.related_apps(draft)
        return True

    def _skip(self, reason: Skipped) -> bool:
        self._tally.skipped[reason] += 1
        return True

    async def _read(self, instance_id: str, metadata: bytes) -> Sequence[bytes | None]:
        """Every save rewrites the metadata, so if that is the same afterwards, no row changed."""
        key = self._prefix + instance_id
        leaves = (f"{key}||{leaf}" for leaf in rows.leaves(metadata))
        keys, values = chain(leaves, [key + rows.METADATA]), list[bytes | None]()
        while some := list(islice(keys, KEYS_PER_READ)):
            values += await self._source.get(some)
        if (values.pop() or b"") != metadata:
            raise self._changing()
        return values

    async def _children(self, parent: DaprInstance) -> dict[str, convert.Child | None]:
        app_id, children = self._app_id, dict[str, convert.Child | None]()
        for child_id in convert.awaited_children(parent, app_id):
            # Not under `_reads`, whose holders may be waiting for this instance's memory.
            async with self._child_reads:
                [metadata] = await self._source.get([self._prefix + child_id + rows.METADATA])
                if metadata is None:
                    children[child_id] = None
                    continue
                with suppress(Unreadable):  # Its parent waits until it has been repaired.
                    child = rows.decode(metadata, await self._read(child_id, metadata))
                    children[child_id] = convert.Child.of(child, app_id)
        return children


async def _all_of(work: Iterable[Coroutine[Any, Any, None]]) -> None:
    """Raises the first error as it is. A `TaskGroup` would leave its caller marked as cancelled."""
    tasks = list(map(asyncio.create_task, work))
    try:
        await asyncio.gather(*tasks)
    except BaseException:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        raise
