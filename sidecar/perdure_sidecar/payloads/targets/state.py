"""Any state store as a target: a blob is one row, named by its key, with its bytes in entries."""

from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager

from perdure.clock import Clock
from perdure_sidecar.core.records import Section, Status, Summary, Write
from perdure_sidecar.payloads.protocol import Blob, BlobUnavailable
from perdure_sidecar.payloads.targets.keys import check_key, check_prefix, missing
from perdure_sidecar.stores.protocol import Conflict, Query, Store, StoreUnavailable, StoreUnusable

FORMAT = b"\x01"
ENTRY_BYTES = 512 * 1024
PAGE = 500
ATTEMPTS = 5


class StateTarget:
    """The `Target` for a state store Component. Each blob is written in one commit.

    `ComponentBlobStores` gives it a store under an app ID of its own, in which there are no
    workflows. `close` closes that store.
    """

    def __init__(self, store: Store, clock: Clock) -> None:
        self._store = store
        self._clock = clock

    async def put(self, key: str, data: bytes) -> None:
        check_key(key)
        entries = tuple(
            (Section.HISTORY, number, data[start : start + ENTRY_BYTES])
            for number, start in enumerate(range(0, len(data), ENTRY_BYTES))
        )
        now = self._clock.now()
        # With nothing due and no need of a worker, the row stays out of the runtime's indexes.
        row = Summary(
            instance_id=key,
            execution_id="blob",
            version=1,
            name="blob",
            status=Status.COMPLETED,
            parent_id=None,
            stall_reason=None,
            created_at=now,
            updated_at=now,
            needs_worker=False,
            due_at=None,
            header=FORMAT,
        )
        with _reported():
            for _ in range(ATTEMPTS):
                # A repeated put writes again, which renews the blob's age as it does in a bucket.
                stored = await self._store.load(key, ())
                fence = stored.summary.fence if stored else None
                try:
                    await self._store.commit(
                        Write(key, fence, row, (Section.HISTORY,), (), entries)
                    )
                except Conflict:
                    continue
                return
        raise BlobUnavailable(f"{key} is being written and deleted at the same time. Try again.")

    async def get(self, key: str) -> bytes:
        check_key(key)
        with _reported():
            stored = await self._store.load(key, (Section.HISTORY,))
        if stored is None:
            raise missing(key, "the state store")
        if stored.summary.header != FORMAT:
            raise BlobUnavailable(
                f"{key} is stored in a format that this version of Perdure does not read. "
                "Upgrade Perdure to the version that wrote it."
            )
        return b"".join(stored.entries[Section.HISTORY].values())

    async def delete(self, key: str) -> None:
        check_key(key)
        with _reported():
            if stored := await self._store.load(key, ()):
                try:
                    await self._store.commit(Write(key, stored.summary.fence, None))
                except Conflict:
                    return  # Every blob has the same fence, so somebody else deleted it first.

    async def list(self, prefix: str) -> AsyncIterator[Blob]:
        check_prefix(prefix)
        after = prefix
        while True:
            with _reported():
                rows = await self._store.find(Query(), after, PAGE)
            for row in rows:
                if not row.instance_id.startswith(prefix):
                    return
                yield Blob(row.instance_id, row.updated_at)
            if len(rows) < PAGE:
                return
            after = rows[-1].instance_id

    async def close(self) -> None:
        await self._store.close()


@contextmanager
def _reported() -> Iterator[None]:
    try:
        yield
    except (StoreUnavailable, StoreUnusable) as error:
        raise BlobUnavailable(str(error)) from error
