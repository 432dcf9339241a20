"""Keeps the catalog in step with the cluster.

A watch only says what to read. One task does all the reading, so an old answer never overwrites
a newer one, and it lists everything each period, so a watch that has hung or missed a
deletion delays a change by no more than that.
"""

import asyncio
import logging
from collections.abc import Callable
from http import HTTPStatus

from kubernetes.aio.dynamic import Resource

from perdure.clock import Clock
from perdure.metrics import Registry
from perdure.together import wait_at_most
from perdure_operator.catalog import Catalog
from perdure_operator.kube import (
    COMPONENTS,
    CONFIGURATIONS,
    NAMESPACES,
    Kube,
    KubeError,
    NotFound,
    Object,
)
from perdure_operator.reconcile.status import last_good

log = logging.getLogger(__name__)

LIST_PERIOD = 30.0
_RETRY_PERIOD = 2.0
_PERIODS_UNTIL_STALE = 3
_MAX_HINTS = 20
"""Beyond this, one list is cheaper than a request for each."""


class BadSelector(Exception):
    """The API server refused `--namespace-selector`. `Feed` raises it, and the operator exits."""


class Feed:
    """Reads the cluster's Configurations and Components into the `Catalog`.

    It retries while the API is down, and reports a resource that it cannot load without stopping.
    The watches call `hint` when something changes, and the health check reads `why_not_ready`.
    """

    def __init__(
        self, kube: Kube, catalog: Catalog, selector: str, clock: Clock, registry: Registry
    ) -> None:
        self._kube, self._catalog, self._selector = kube, catalog, selector
        self._clock = clock
        self._known: dict[Resource, set[tuple[str, str]]] = {
            CONFIGURATIONS: set(),
            COMPONENTS: set(),
        }
        self._hints: dict[tuple[Resource, str, str], None] = {}
        self._hinted = asyncio.Event()
        self._listed_at: float | None = None
        self._failure = ""
        self._failures = registry.counter(
            "perdure_operator_read_failures_total",
            "Number of times that this operator replica failed to read the cluster's "
            "Configurations, Components or Namespaces, or to load one of them.",
        )
        self._failures.add(amount=0)
        self.has_status: bool | None = None
        """Whether the Configuration CRD has a status subresource. Dapr's own has none."""
        self.on_read: Callable[[], None] = lambda: None

    @property
    def why_not_ready(self) -> str | None:
        if self._listed_at is None:
            return self._failure or "the Configurations and Components have not been read yet"
        age = self._clock.monotonic() - self._listed_at
        if age > _PERIODS_UNTIL_STALE * LIST_PERIOD:
            return f"the resources were last read {age:.0f} s ago: {self._failure}"
        return None

    def hint(self, kind: Resource, namespace: str, name: str) -> None:
        if len(self._hints) <= _MAX_HINTS:
            self._hints[(kind, "", "") if kind == NAMESPACES else (kind, namespace, name)] = None
        self._hinted.set()

    async def run(self) -> None:
        """Runs until cancelled. Raises `BadSelector`."""
        due = self._clock.monotonic()
        while True:
            hints, self._hints = self._hints, {}
            self._hinted.clear()
            try:
                if self._clock.monotonic() >= due or len(hints) > _MAX_HINTS:
                    await self._read_all()
                    due = self._clock.monotonic() + LIST_PERIOD
                else:
                    for hint in hints:
                        await self._read(*hint)
            except KubeError as error:
                self._failed(error)
                due = self._clock.monotonic()
                await asyncio.sleep(_RETRY_PERIOD)
                continue
            self.on_read()
            await wait_at_most(due - self._clock.monotonic(), self._hinted.wait())

    def _failed(self, error: KubeError) -> None:
        self._failures.add()
        failure = str(error)
        if isinstance(error, NotFound):
            failure = "the Configuration and Component CRDs are not installed. Apply crds/."
        if failure != self._failure:
            log.warning("cannot read the cluster's resources: %s", failure)
        self._failure = failure

    async def _read_all(self) -> None:
        await self._read_namespaces()
        for kind, known in self._known.items():
            listed = await self._kube.list(kind, None)
            found = {(r["metadata"]["namespace"], r["metadata"]["name"]): r for r in listed}
            for namespace, name in sorted(known.union(found)):
                self._load(kind, namespace, name, found.get((namespace, name)))
        has_status = await self._kube.has_status(CONFIGURATIONS)
        if not has_status and self.has_status is not False:
            log.warning(
                "The Configuration CRD has no status, so it is probably Dapr's own. Sidecars are "
                "served all the same, and Events say what is in effect. That CRD drops the keys "
                "that only Perdure knows, so put those in the annotation perdure.io/workflow."
            )
        if self._failure:
            log.info("the cluster's resources can be read again")
        self.has_status, self._listed_at, self._failure = has_status, self._clock.monotonic(), ""
        self._catalog.mark_synced()

    async def _read(self, kind: Resource, namespace: str, name: str) -> None:
        if kind == NAMESPACES:
            await self._read_namespaces()
        else:
            self._load(kind, namespace, name, await self._kube.get(kind, namespace, name))

    async def _read_namespaces(self) -> None:
        if not self._selector:
            return
        try:
            selected = await self._kube.list(NAMESPACES, None, self._selector)
        except KubeError as error:
            if error.status == HTTPStatus.BAD_REQUEST:
                raise BadSelector(
                    f"--namespace-selector is not a label selector ({error}). "
                    "Write it like perdure.io/enabled=true."
                ) from None
            raise
        self._catalog.serve_only(frozenset(each["metadata"]["name"] for each in selected))

    def _load(self, kind: Resource, namespace: str, name: str, resource: Object | None) -> None:
        try:
            self._update_catalog(kind, namespace, name, resource)
        except Exception:
            # Every replica reads every resource, so stopping here would stop them all.
            self._failures.add()
            where = {"namespace": namespace, "resource": f"{kind.kind}/{name}"}
            log.exception("cannot load a resource, and will go on with the others", extra=where)

    def _update_catalog(
        self, kind: Resource, namespace: str, name: str, resource: Object | None
    ) -> None:
        catalog = self._catalog
        if resource is None:
            self._known[kind].discard((namespace, name))
            remove = (
                catalog.remove_component if kind == COMPONENTS else catalog.remove_configuration
            )
            remove(namespace, name)
            return
        self._known[kind].add((namespace, name))
        resource["metadata"].pop("managedFields", None)
        if kind == COMPONENTS:
            catalog.put_component(resource)
            return
        catalog.put_configuration(resource)
        if earlier := last_good(resource):
            catalog.restore_last_good(earlier)
