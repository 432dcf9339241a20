"""What an import reads from Perdure's store, and how it writes there."""

import uuid
from dataclasses import replace
from typing import NamedTuple

from google.protobuf.message import DecodeError

from perdure.clock import Clock
from perdure.metrics import Registry
from perdure.wire import state_pb2 as st
from perdure_sidecar.core import imported
from perdure_sidecar.core.draft import Draft
from perdure_sidecar.core.errors import Unsupported
from perdure_sidecar.core.instance import Instance
from perdure_sidecar.core.policy import Policy
from perdure_sidecar.core.records import IMPORT_ENTRY, Section, Snapshot, Status
from perdure_sidecar.core.restore import restore
from perdure_sidecar.payloads.pipeline import Pipeline
from perdure_sidecar.payloads.protocol import BlobStores
from perdure_sidecar.stores.protocol import Conflict, Store

_KEPT_BY_A_PURGE = (Section.OUTBOX, Section.RECEIPTS)


class Held(NamedTuple):
    """What the target holds under one id, as `look_up` found it. The default is nothing."""

    record: st.Imported | None = None
    taken: bool = False
    """Whether it has an instance, or a row that cannot be read."""
    base: Instance | None = None
    """A row with no instance, whose messages and receipts have to be kept."""


async def look_up(store: Store, instance_id: str) -> Held:
    """Loads no history. Raises `Unsupported` for what a newer release wrote."""
    if (snapshot := await store.load(instance_id, _KEPT_BY_A_PURGE)) is None:
        return Held()
    record, (section, number) = None, IMPORT_ENTRY
    if number in snapshot.entries[section]:
        try:
            record = st.Receipt.FromString(snapshot.entries[section][number]).reply.imported
        except DecodeError:
            return Held(taken=True)
        if record.format > imported.FORMAT:
            raise Unsupported(
                f"An import from Dapr was recorded in format {record.format}, and this release of "
                f"Perdure reads up to {imported.FORMAT}. Upgrade Perdure."
            )
    if snapshot.summary.status != Status.PURGED:
        return Held(record, taken=True)
    entries = {section: snapshot.entries.get(section, {}) for section in Section}
    base = restore(Snapshot(snapshot.summary, entries))
    return Held(record, base.damage is not None, base)


class Target:
    """Where `Importer` and `import_once` write: an app's store and its offload targets.

    `store` encrypts as a sidecar's does, and is None for a dry run, which finds and writes nothing.
    Payloads are stored before the commit that refers to them.
    """

    def __init__(
        self, store: Store | None, blob_stores: BlobStores, policy: Policy, clock: Clock
    ) -> None:
        self.is_dry = store is None
        self.policy = replace(policy, store_id=store.identity) if store else policy
        self._store = store
        self._clock = clock
        self._payloads = Pipeline(blob_stores, clock, Registry())

    async def look_up(self, instance_id: str) -> Held:
        return await look_up(self._store, instance_id) if self._store else Held()

    def draft(self, instance_id: str, held: Held) -> Draft:
        now = self._clock.now()
        return Draft(instance_id, held.base, now=now, policy=self.policy, new_id=_new_id)

    async def record(self, instance_id: str, held: Held, record: st.Imported) -> bool:
        """Commits the record alone."""
        imported.keep(draft := self.draft(instance_id, held), record)
        return await self.commit(draft)

    async def commit(self, draft: Draft) -> bool:
        """Returns False, and has written nothing, if the row is no longer the draft's base."""
        _, write = draft.seal()
        if self._store is None:
            return True
        if draft.uploads:
            await self._payloads.store(draft.uploads, self.policy.offload)
        try:
            await self._store.commit(write)
        except Conflict:
            await self._payloads.abandon([upload.ref for upload in draft.uploads])
            return False
        return True


def _new_id() -> str:
    return str(uuid.uuid4())
