"""The cluster's Configurations and Components, as this replica last saw them."""

import asyncio
from collections.abc import Coroutine
from typing import Any

from perdure.manifests import Configuration
from perdure.manifests.delivered import own_annotations
from perdure_operator.kube import Object
from perdure_operator.review import offload_problems, review

MAX_DELETED = 1000
"""How many deleted Configurations are remembered for the sidecars that still run on them."""


class Catalog:
    """An in-memory copy of the cluster's Configurations and Components.

    It also remembers each Configuration's last valid version. `Feed` writes it, and delivery and
    the reconciler read it. It returns its own objects, which callers must not change.
    """

    def __init__(self, beside_daprd: bool = False) -> None:
        self._beside_daprd = beside_daprd
        self._written: dict[str, dict[str, Object]] = {}
        self._components: dict[str, dict[str, Object]] = {}
        self._access_policies: dict[str, list[Object]] = {}
        self._good: dict[tuple[str, str], Object] = {}
        self._offloading: dict[str, dict[str, Configuration]] = {}
        """The written Configurations that are valid in themselves, but depend on a Component."""
        self._unusable: dict[tuple[str, str], str] = {}
        self._deleted: dict[tuple[str, str], None] = {}
        self._served: frozenset[str] | None = None
        self._synced = asyncio.Event()
        self._changes: dict[str, asyncio.Event] = {}
        self.selection_changed = asyncio.Event()
        """Set when `selected` changes, and cleared by `SecretGrants`."""

    async def synced(self) -> None:
        """Waits for the first full list. Before that, a missing resource may still exist."""
        await self._synced.wait()

    def changed(self, namespace: str) -> Coroutine[Any, Any, object]:
        """Waits for the first change after this call, even if it is awaited much later."""
        return self._changes.setdefault(namespace, asyncio.Event()).wait()

    def serves(self, namespace: str) -> bool:
        """Whether it matches the namespace selector. Other namespaces look empty."""
        return self._served is None or namespace in self._served

    @property
    def selected(self) -> frozenset[str]:
        """The namespaces that match the selector. It is empty if there is no selector."""
        return self._served or frozenset()

    def unusable(self, namespace: str, name: str) -> str:
        """Why no sidecar could use the written Configuration's offload target, if that is so."""
        return self._unusable.get((namespace, name), "")

    def configuration(self, namespace: str, name: str) -> Object | None:
        """The last one that a sidecar would accept, even if it has been broken or deleted since."""
        return self._good.get((namespace, name)) if self.serves(namespace) else None

    def written(self, namespace: str, name: str) -> Object | None:
        """The Configuration as it is now, whether or not it is valid."""
        return self._written.get(namespace, {}).get(name) if self.serves(namespace) else None

    def configuration_names(self) -> list[tuple[str, str]]:
        served = filter(self.serves, self._written)
        return [(namespace, name) for namespace in served for name in self._written[namespace]]

    def components(self, namespace: str) -> list[Object]:
        found = self._components.get(namespace, {}) if self.serves(namespace) else {}
        return [found[name] for name in sorted(found)]

    def access_policies(self, namespace: str) -> list[Object]:
        return self._access_policies.get(namespace, [])

    def put_access_policies(self, resources: list[Object]) -> None:
        """These replace those of every namespace."""
        before, self._access_policies = self._access_policies, {}
        for resource in sorted(resources, key=_key):
            self._access_policies.setdefault(_key(resource)[0], []).append(resource)
        for namespace in before.keys() | self._access_policies.keys():
            earlier = map(version_of, before.get(namespace, ()))
            if list(earlier) != list(map(version_of, self.access_policies(namespace))):
                self._notify(namespace)

    def put_configuration(self, resource: Object) -> None:
        key = namespace, name = _key(resource)
        before = self._written.setdefault(namespace, {}).get(name)
        self._written[namespace][name] = resource
        self._deleted.pop(key, None)
        if before and _content(before) == _content(resource):
            return
        self._forget_offload(namespace, name)
        if not (reviewed := review(resource, self._beside_daprd)).problems:
            if reviewed.configuration.offload:
                self._offloading.setdefault(namespace, {})[name] = reviewed.configuration
                self._check_offload(namespace, name)
            else:
                self._good[key] = resource
        self._notify(namespace)

    def _check_offload(self, namespace: str, name: str) -> None:
        """The written version becomes the last good one only once its target is usable."""
        written, configuration = self._written[namespace][name], self._offloading[namespace][name]
        components = list(self._components.get(namespace, {}).values())
        problems, _ = offload_problems(written, configuration, components)
        self._unusable[namespace, name] = " ".join(problems)
        if not problems:
            self._good[namespace, name] = written

    def _forget_offload(self, namespace: str, name: str) -> None:
        _remove(self._offloading, namespace, name)
        self._unusable.pop((namespace, name), None)

    def _components_changed(self, namespace: str) -> None:
        for name in self._offloading.get(namespace, ()):
            self._check_offload(namespace, name)
        self._notify(namespace)

    def restore_last_good(self, resource: Object) -> None:
        """Takes a valid version from before this replica started, unless it knows a later one."""
        known = self._good.get(_key(resource))
        if known and (_uid(known) != _uid(resource) or _generation(known) >= _generation(resource)):
            return
        written = self.written(*_key(resource))
        if written and version_of(written) == version_of(resource):
            return  # It was just refused. The first release recorded such versions as good.
        if not review(resource, self._beside_daprd).problems:
            self._good[_key(resource)] = resource
            self._notify(_key(resource)[0])

    def remove_configuration(self, namespace: str, name: str) -> None:
        if not _remove(self._written, namespace, name):
            return
        self._forget_offload(namespace, name)
        self._deleted[namespace, name] = None
        if len(self._deleted) > MAX_DELETED:
            del self._deleted[oldest := next(iter(self._deleted))]
            self._good.pop(oldest, None)
        self._notify(namespace)

    def put_component(self, resource: Object) -> None:
        namespace, name = _key(resource)
        before = self._components.setdefault(namespace, {}).get(name)
        self._components[namespace][name] = resource
        if not before or _content(before) != _content(resource):
            self._components_changed(namespace)

    def remove_component(self, namespace: str, name: str) -> None:
        if _remove(self._components, namespace, name):
            self._components_changed(namespace)

    def serve_only(self, namespaces: frozenset[str]) -> None:
        watched = [(namespace, self.serves(namespace)) for namespace in self._changes]
        if namespaces != self._served:
            self.selection_changed.set()
        self._served = namespaces
        for namespace, was_served in watched:
            if self.serves(namespace) != was_served:
                self._notify(namespace)

    def mark_synced(self) -> None:
        self._synced.set()

    def _notify(self, namespace: str) -> None:
        if event := self._changes.pop(namespace, None):
            event.set()


def version_of(resource: Object) -> tuple[str, int, dict[str, str]]:
    """Changes whenever a resource is replaced, or edited in a way that matters to Perdure."""
    return _uid(resource), _generation(resource), own_annotations(resource)


def _key(resource: Object) -> tuple[str, str]:
    return resource["metadata"]["namespace"], resource["metadata"]["name"]


def _uid(resource: Object) -> str:
    return str(resource["metadata"].get("uid", ""))


def _generation(resource: Object) -> int:
    return int(resource["metadata"].get("generation", 0))


def _content(resource: Object) -> Object:
    fields = {key: value for key, value in resource.items() if key not in ("metadata", "status")}
    return fields | {"version": version_of(resource)}


def _remove(resources: dict[str, dict[str, Any]], namespace: str, name: str) -> bool:
    removed = resources.get(namespace, {}).pop(name, None)
    if not resources.get(namespace):
        resources.pop(namespace, None)
    return removed is not None
