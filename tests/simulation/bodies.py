"""Watches activity bodies from inside the workers."""

from collections import Counter
from contextlib import contextmanager


class Bodies:
    def __init__(self, audit):
        self._audit = audit
        self._running = {}
        self.starts = Counter()
        """By (instance id, execution id, task id)."""
        self.strict = False
        """Set while no fault could excuse a second body beside a live one, or after an outcome."""

    def live(self, app=None, name=None):
        """Bodies whose stream is open. One that has lost it is beyond its sidecar's knowledge."""
        return [
            key
            for key, its_app, its_name, stream in self._running.values()
            if stream.open and app in (None, its_app) and name in (None, its_name)
        ]

    @contextmanager
    def running(self, app, request, stream):
        instance = request.workflowInstance
        key = instance.instanceId, instance.executionId.value, request.taskId
        self._audit.note("body", key)
        if self.strict and stream.open:
            self._audit.check(key not in self.live(), f"{key} started beside a live body")
            recorded = any(a.store.has_outcome(*key[1:]) for a in app.world.apps.values())
            self._audit.check(not recorded, f"{key} ran again after its outcome was recorded")
        self.starts[key] += 1
        serial = self.starts.total()
        self._running[serial] = key, app, request.name, stream
        try:
            yield
        finally:
            del self._running[serial]
