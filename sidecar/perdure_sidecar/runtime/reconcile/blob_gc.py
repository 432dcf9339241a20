"""The blob sweeper: deletes what a crash left between storing a blob and committing it.

Purge and continue-as-new delete their own blobs, so this should find almost nothing. It deletes
only what it is sure of, and each replica takes the instances that it owns.
"""

import asyncio
import logging

from perdure.instants import after
from perdure_sidecar.core import blob_keys, blobs
from perdure_sidecar.core.policy import Offload
from perdure_sidecar.core.records import Section
from perdure_sidecar.core.restore import restore
from perdure_sidecar.runtime.context import Context

log = logging.getLogger(__name__)

BATCH = 1000
LATEST_FIRST_SWEEP = 600.0
"""Seconds. Otherwise a sidecar that restarts more often than the interval would never sweep."""


class BlobCollector:
    """Deletes offloaded payloads that no instance refers to. `Engine` runs it if offload is on.

    It spares every blob that is younger than the grace period, and all those of an instance that it
    cannot read completely.
    """

    def __init__(self, context: Context, offload: Offload) -> None:
        self._context = context
        self._offload = offload

    async def sweep_every(self, interval: float) -> None:
        self._context.payloads.swept.add(self._offload.component, amount=0)
        await asyncio.sleep(min(interval, LATEST_FIRST_SWEEP))
        while True:
            try:
                await self._sweep()
            except Exception as error:
                self._context.log.report("the sweep for orphaned payloads was given up", error)
            await asyncio.sleep(interval)

    async def _sweep(self) -> None:
        context, offload = self._context, self._offload
        root = blob_keys.root(context.settings.policy, offload.key_prefix)
        # Fixed before any instance is read: by then, whatever is this old was committed or never
        # will be, since no writer commits a blob that is half as old.
        real_now = context.clock.now() - (context.settings.policy.skipped or 0)
        old = after(real_now, -offload.grace_period)
        target = await context.payloads.blob_stores.target(offload.component)
        batch: list[tuple[str, str]] = []
        async for blob in target.list(root):
            instance_id = blob_keys.instance_of(root, blob.key)
            if instance_id is not None and blob.written_at < old and context.owns(instance_id):
                batch.append((instance_id, blob.key))
            if len(batch) >= BATCH:
                await self._delete_orphans(batch)
                batch = []
        await self._delete_orphans(batch)

    async def _delete_orphans(self, candidates: list[tuple[str, str]]) -> None:
        keys_of: dict[str, list[str]] = {}
        for instance_id, key in candidates:
            keys_of.setdefault(instance_id, []).append(key)
        component, payloads = self._offload.component, self._context.payloads
        for instance_id, keys in keys_of.items():
            if orphans := await self._unreferenced(instance_id, keys):
                await payloads.delete([(component, key) for key in orphans])
                payloads.swept.add(component, amount=len(orphans))
                fields = {"instance_id": instance_id, "count": len(orphans)}
                log.info("deleted orphaned payloads", extra=fields)

    async def _unreferenced(self, instance_id: str, keys: list[str]) -> list[str]:
        snapshot = await self._context.store.load(instance_id, tuple(Section))
        if snapshot is None:
            return keys
        try:
            instance = restore(snapshot)
            referenced = blobs.of_instance(instance)
        except Exception as error:
            self._context.log.report(
                "the payloads of an unreadable workflow are kept", error, instance_id
            )
            return []
        return [] if instance.damage else [key for key in keys if key not in referenced]
