"""Watches activity bodies and turns from inside the workers."""

import asyncio
from collections import Counter
from contextlib import contextmanager
from typing import NamedTuple

from perdure.limits import ACTIVITY, WORKFLOW, LimitKey


class _Body(NamedTuple):
    key: tuple
    limit_key: LimitKey
    sidecar: object
    stream: object
    began: float


class Bodies:
    def __init__(self, audit):
        self._audit = audit
        self._running = {}
        self._serial = 0
        self.starts = Counter()
        """By (instance id, execution id, task id)."""
        self.peaks = Counter()
        """By (app id, limit_key)."""
        self.limits = {}
        """Likewise: what may never be passed."""
        self.strict = False
        """Set while no fault could excuse a second body beside a live one."""
        self.outcomes_are_final = False
        """Set while no fault could excuse a body that starts after its outcome was recorded."""
        self.leases_can_lapse = False
        """Set when one sidecar can be cut off, so that its permits go to the others."""

    def live(self, app=None, name=None):
        """Activities whose stream is open. One that lost it is beyond its sidecar's knowledge."""
        return [
            body.key
            for body in self._running.values()
            if body.stream.open
            and body.limit_key.kind == ACTIVITY
            and app in (None, body.sidecar.app)
            and name in (None, body.limit_key.name)
        ]

    def running(self, sidecar, request, stream):
        instance = request.workflowInstance
        key = instance.instanceId, instance.executionId.value, request.taskId
        self._audit.note("body", key)
        if self.strict and stream.open:
            self._audit.check(key not in self.live(), f"{key} started beside a live body")
        if (self.strict or self.outcomes_are_final) and stream.open:
            recorded = any(a.store.has_outcome(*key[1:]) for a in sidecar.world.apps.values())
            self._audit.check(not recorded, f"{key} ran again after its outcome was recorded")
        self.starts[key] += 1
        return self._watch(key, LimitKey(ACTIVITY, request.name), sidecar, stream)

    def taking_turn(self, sidecar, instance_id, name, stream):
        return self._watch((instance_id,), LimitKey(WORKFLOW, name), sidecar, stream)

    @contextmanager
    def _watch(self, key, limit_key, sidecar, stream):
        serial = self._serial = self._serial + 1
        self._running[serial] = _Body(
            key, limit_key, sidecar, stream, asyncio.get_running_loop().time()
        )
        for counted in (limit_key, LimitKey(limit_key.kind)):
            self._count(sidecar.app, counted)
        try:
            yield
        finally:
            del self._running[serial]

    def _has_timed_out(self, body):
        """It is then outside the limits."""
        timeout = body.sidecar.settings.policy.for_activity(body.limit_key.name).timeout
        lasted = asyncio.get_running_loop().time() - body.began
        return body.limit_key.kind == ACTIVITY and timeout and lasted > timeout - 0.1

    def _count(self, app, limit_key):
        count = sum(
            body.sidecar.app is app
            and limit_key in (body.limit_key, LimitKey(body.limit_key.kind))
            and body.stream.open
            and not self._has_timed_out(body)
            and not (self.leases_can_lapse and body.sidecar.lost_lease_since(body.began))
            for body in self._running.values()
        )
        self.peaks[app.id, limit_key] = max(self.peaks[app.id, limit_key], count)
        limit = self.limits.get((app.id, limit_key), count)
        self._audit.check(
            count <= limit, f"{app.id} ran {count} of {limit_key}, over its limit {limit}"
        )
