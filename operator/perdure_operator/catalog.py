"""The cluster's Configurations and Components, as this replica last saw them."""

import asyncio
from collections.abc import Coroutine
from typing import Any

from perdure_operator.kube import Object
from perdure_operator.reconcile.review import review

MOST_DELETED = 1000
"""How many deleted Configurations are remembered for the sidecars that still run on them."""


class Catalog:
    """Hands out whole resources, which callers must not change."""

    def __init__(self) -> None:
        self._written: dict[str, dict[str, Object]] = {}
        self._components: dict[str, dict[str, Object]] = {}
        self._good: dict[tuple[str, str], Object] = {}
        self._deleted: dict[tuple[str, str], None] = {}
        self._served: frozenset[str] | None = None
        self._synced = asyncio.Event()
        self._changes: dict[str, asyncio.Event] = {}

    async def synced(self) -> None:
        """Until then, that something is absent means nothing."""
        await self._synced.wait()

    def changed(self, namespace: str) -> Coroutine[Any, Any, object]:
        """Ends at the first change after this call, however much later it is awaited."""
        return self._changes.setdefault(namespace, asyncio.Event()).wait()

    def serves(self, namespace: str) -> bool:
        """Whether the namespace selector takes it in. The others look empty."""
        return self._served is None or namespace in self._served

    def configuration(self, namespace: str, name: str) -> Object | None:
        """The last one that a sidecar would accept, even if it has been broken or deleted since."""
        return self._good.get((namespace, name)) if self.serves(namespace) else None

    def exists(self, namespace: str, name: str) -> bool:
        return self.written(namespace, name) is not None

    def written(self, namespace: str, name: str) -> Object | None:
        """The Configuration as it is now, good or not."""
        return self._written.get(namespace, {}).get(name) if self.serves(namespace) else None

    def problems(self, namespace: str, name: str) -> list[str]:
        """Why a sidecar would refuse the Configuration as it is now."""
        written = self.written(namespace, name)
        return review(written).problems if written else []

    def configuration_names(self) -> list[tuple[str, str]]:
        served = filter(self.serves, self._written)
        return [(namespace, name) for namespace in served for name in self._written[namespace]]

    def components(self, namespace: str) -> list[Object]:
        found = self._components.get(namespace, {}) if self.serves(namespace) else {}
        return [found[name] for name in sorted(found)]

    def put_configuration(self, resource: Object) -> None:
        key = namespace, name = _key(resource)
        before = self._written.setdefault(namespace, {}).get(name)
        self._written[namespace][name] = resource
        self._deleted.pop(key, None)
        if before and _content(before) == _content(resource):
            return
        if not review(resource).problems:
            self._good[key] = resource
        self._announce(namespace)

    def recall_configuration(self, resource: Object) -> None:
        """Takes a good one from before this replica started, unless it has seen a later one."""
        known = self._good.get(_key(resource))
        if known and (_uid(known) != _uid(resource) or _generation(known) >= _generation(resource)):
            return
        if not review(resource).problems:
            self._good[_key(resource)] = resource
            self._announce(_key(resource)[0])

    def remove_configuration(self, namespace: str, name: str) -> None:
        if not _remove(self._written, namespace, name):
            return
        self._deleted[namespace, name] = None
        if len(self._deleted) > MOST_DELETED:
            del self._deleted[oldest := next(iter(self._deleted))]
            self._good.pop(oldest, None)
        self._announce(namespace)

    def put_component(self, resource: Object) -> None:
        namespace, name = _key(resource)
        before = self._components.setdefault(namespace, {}).get(name)
        self._components[namespace][name] = resource
        if not before or _content(before) != _content(resource):
            self._announce(namespace)

    def remove_component(self, namespace: str, name: str) -> None:
        if _remove(self._components, namespace, name):
            self._announce(namespace)

    def serve_only(self, namespaces: frozenset[str]) -> None:
        watched = [(namespace, self.serves(namespace)) for namespace in self._changes]
        self._served = namespaces
        for namespace, was_served in watched:
            if self.serves(namespace) != was_served:
                self._announce(namespace)

    def mark_synced(self) -> None:
        self._synced.set()

    def _announce(self, namespace: str) -> None:
        if event := self._changes.pop(namespace, None):
            event.set()


def _key(resource: Object) -> tuple[str, str]:
    return resource["metadata"]["namespace"], resource["metadata"]["name"]


def _uid(resource: Object) -> str:
    return str(resource["metadata"].get("uid", ""))


def _generation(resource: Object) -> int:
    return int(resource["metadata"].get("generation", 0))


def _content(resource: Object) -> Object:
    said = {key: value for key, value in resource.items() if key not in ("metadata", "status")}
    return said | {"uid": _uid(resource), "generation": _generation(resource)}


def _remove(resources: dict[str, dict[str, Object]], namespace: str, name: str) -> bool:
    removed = resources.get(namespace, {}).pop(name, None)
    if not resources.get(namespace):
        resources.pop(namespace, None)
    return removed is not None
