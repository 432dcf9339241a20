"""An app's blob target, watched: nothing that is committed may ever lack its blob."""

import json
import re

from perdure_sidecar.core.policy import Offload
from perdure_sidecar.payloads.protocol import BlobMissing, BlobUnavailable
from tests.simulation.links import Link
from tests.simulation.loop import Process
from tests.support.memory_target import MemoryTarget

GRACE = 200
"""Over twice the longest pause and the widest skew together."""
_KEY = re.compile(rb'"__daprPayloadRef": {[^}]*"key": "([^"]+)"')


def offload(threshold=1):
    return Offload("blobs", threshold, sweep_interval=3, grace_period=GRACE)


def keys_in(data):
    return [key.decode() for key in _KEY.findall(data)]


class AuditedTarget(MemoryTarget):
    def __init__(self, audit, referenced):
        self.clock = Process("blob target")
        super().__init__(self.clock)
        self._audit = audit
        self.referenced = referenced
        self.hidden = set()
        """Keys that are missing for now, as if a lifecycle rule had taken them."""

    async def get(self, key):
        if key in self.hidden:
            raise BlobMissing("NoSuchKey.")
        return await super().get(key)

    async def delete(self, key):
        await super().delete(key)
        self._audit.note("delete", key)
        self._audit.check(key not in self.referenced(), f"{key} is missing: it was deleted")

    def restored(self, event):
        body = getattr(event, event.WhichOneof("eventType"))
        for field, value in body.ListFields():
            if field.name in ("input", "result") and keys_in(value.value.encode()):
                key = json.loads(value.value)["__daprPayloadRef"]["key"]
                value.Clear()
                value.value = self.blobs.get(key, b"null").decode()
        return event


class BlobLink(Link):
    """It is also the sidecar's `BlobStores`, which hold this one target."""

    failure = BlobUnavailable

    async def target(self, component):
        return self

    async def list(self, prefix):
        if self.down:
            raise BlobUnavailable("simulated: the listing failed")
        async for blob in self._server.list(prefix):
            yield blob
