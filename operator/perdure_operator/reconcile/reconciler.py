"""Publishes what is in effect for each Configuration, in its status and as Events.

Every replica does this. Each owns its entry in `status.operators` and works out the rest from all
the entries, in one write that fails if the resource has changed. Two replicas can disagree, as in
an upgrade, so one overwrites the other only when its own inputs have changed.
"""

import asyncio
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from perdure.clock import Clock
from perdure.manifests import delivered
from perdure.metrics import Registry
from perdure.together import wait_at_most
from perdure_operator import events
from perdure_operator.catalog import Catalog, version_of
from perdure_operator.delivery.service import RunningSidecar
from perdure_operator.kube import (
    CONFIGURATIONS,
    Conflict,
    Kube,
    KubeError,
    Object,
)
from perdure_operator.reconcile.status import grouped, notices, status_of
from perdure_operator.settings import OperatorSettings

log = logging.getLogger(__name__)

RESYNC_PERIOD = 10.0
"""How soon a replica that has gone is noticed, and a failed write is tried again."""
_PASS_INTERVAL = 0.25
"""Seconds between passes, so that a rollout of many pods makes few writes."""


class _Inputs(NamedTuple):
    """What this replica has observed itself, as opposed to what it reads in a status."""

    written: tuple[object, ...]
    good: tuple[object, ...] | None
    components: list[delivered.Resource]
    sidecars: list[Object]
    has_status: bool
    uninjected: Sequence[str]


@dataclass(frozen=True, slots=True)
class _Published:
    inputs: _Inputs
    resource_version: str
    departed: list[str]
    status: Object


class Reconciler:
    """Writes each Configuration's status and Events, and keeps the metrics about them.

    A write fails if the resource changed since it was read, and a Configuration that fails is
    reported and tried again without holding up the others. The process runs it, and wakes it when
    the catalog or the connected sidecars change.
    """

    def __init__(
        self,
        kube: Kube,
        catalog: Catalog,
        sidecars: Callable[[str, str], Sequence[RunningSidecar]],
        has_status: Callable[[], bool],
        settings: OperatorSettings,
        clock: Clock,
        registry: Registry,
        uninjected: Callable[[str, str], Sequence[str]],
    ) -> None:
        self._kube, self._catalog, self._sidecars = kube, catalog, sidecars
        self._has_status, self._settings = has_status, settings
        self._clock, self._uninjected = clock, uninjected
        self._pod_name = settings.pod_name
        self._woken = asyncio.Event()
        self._published: dict[tuple[str, str], _Published] = {}
        self._unanswered: dict[tuple[str, str], float] = {}
        """When a request for each last got no answer. It then goes last, so it blocks no other."""
        self._alive: dict[str, bool] = {}
        """Whether each operator replica's pod is alive, cached for one pass."""
        self._writes = registry.counter(
            "perdure_operator_status_writes_total",
            "Number of attempts by this operator replica to write a Configuration's status, by "
            "result: written, conflict or failed.",
            "result",
        )
        self._conditions = registry.gauge(
            "perdure_operator_configuration_condition",
            "1 if this status condition of this Configuration is true, and 0 if it is false.",
            *("configuration_namespace", "configuration_name", "condition"),
        )
        self._connected = registry.gauge(
            "perdure_operator_sidecars",
            "Number of sidecars that are connected to this operator replica and use a "
            "Configuration.",
        )
        registry.before_scrape(self._measure)

    def wake(self) -> None:
        self._woken.set()

    async def run(self) -> None:
        await self._catalog.synced()
        while True:
            self._woken.clear()
            await self.reconcile()
            await asyncio.sleep(_PASS_INTERVAL)
            await wait_at_most(RESYNC_PERIOD, self._woken.wait())

    async def reconcile(self) -> None:
        """Makes one pass over every Configuration."""
        keys = self._catalog.configuration_names()
        self._published = {key: self._published[key] for key in keys if key in self._published}
        self._alive = {}
        self._unanswered = {key: self._unanswered.get(key, -math.inf) for key in keys}
        for namespace, name in sorted(keys, key=self._unanswered.__getitem__):
            where = {"namespace": namespace, "configuration": name}
            try:
                await self._reconcile(namespace, name)
            except Conflict:
                self._writes.add("conflict")
                self.wake()
            except KubeError as error:
                self._writes.add("failed")
                log.warning("cannot publish a status: %s", error, extra=where)
                if not error.status:  # The API is probably down, so the rest would fail too.
                    self._unanswered[namespace, name] = self._clock.monotonic()
                    return
            except Exception:
                # One odd resource must not take admission and delivery down with it.
                self._writes.add("failed")
                log.exception("cannot compute a status", extra=where)

    async def _reconcile(self, namespace: str, name: str) -> None:
        if (cached := self._catalog.written(namespace, name)) is None:
            return
        if self._settings.beside_dapr and not (
            delivered.own_annotations(cached)
            or self._sidecars(namespace, name)
            or self._uninjected(namespace, name)
            or (namespace, name) in self._published
        ):
            return  # It is Dapr's, and may well have settings that Perdure would refuse.
        good = self._catalog.configuration(namespace, name)
        sidecars = self._sidecars(namespace, name)
        inputs = _Inputs(
            version_of(cached),
            version_of(good) if good else None,
            [delivered.essentials(each) for each in self._catalog.components(namespace)],
            grouped(
                ((each.pod, each.gates) for each in sidecars),
                {each.pod for each in sidecars if each.components_changed},
            ),
            self._has_status(),
            self._uninjected(namespace, name),
        )
        published = self._published.get((namespace, name))
        changed = published is None or published.inputs != inputs
        version, departed = (
            cached["metadata"]["resourceVersion"],
            await self._departed_replicas(cached),
        )
        if (
            published
            and not changed
            and (published.resource_version, published.departed) == (version, departed)
        ):
            return

        resource = await self._kube.get(CONFIGURATIONS, namespace, name)
        if resource is None or version_of(resource) != inputs.written:
            return  # The catalog is about to catch up.
        if not inputs.has_status:
            same = published and published.inputs.written[0] == inputs.written[0]
            resource["status"] = published.status if published and same else {}
        before, departed = resource.get("status", {}), await self._departed_replicas(resource)
        operators = {k: v for k, v in before.get("operators", {}).items() if k not in departed}
        status = status_of(
            resource,
            good,
            inputs.components,
            operators | {self._pod_name: inputs.sidecars},
            self._settings.scheduler_replica_count,
            events.timestamp(self._clock),
            self._settings.beside_dapr,
            inputs.uninjected,
        )
        if not inputs.has_status:
            await self._post_events(resource, before, status)
        elif departed or await self._should_write(before, status, changed):
            await self._write(resource, status | {"reportedBy": self._pod_name})
            await self._post_events(resource, before, status)
        self._published[namespace, name] = _Published(inputs, version, departed, status)

    async def _should_write(self, before: Object, status: Object, changed: bool) -> bool:
        author = before.get("reportedBy", self._pod_name)
        if before == status | {"reportedBy": author}:
            return False
        if changed or author == self._pod_name:
            return True
        # The others drop the entry of a replica that seems to have gone, and would do so again.
        mine, listed = (each.get("operators", {}).get(self._pod_name) for each in (status, before))
        return mine != listed and await self._is_alive(self._pod_name)

    async def _departed_replicas(self, resource: Object) -> list[str]:
        status = resource.get("status", {})
        others = {*status.get("operators", ()), status.get("reportedBy", self._pod_name)} - {
            self._pod_name
        }
        # A replica that runs outside a pod cannot assume that the others have pods.
        if not others or not await self._is_alive(self._pod_name):
            return []
        return [other for other in sorted(others) if not await self._is_alive(other)]

    async def _is_alive(self, replica: str) -> bool:
        if replica not in self._alive:
            alive = await self._kube.pod_is_alive(self._settings.namespace, replica)
            self._alive[replica] = bool(alive)
        return self._alive[replica]

    async def _write(self, resource: Object, status: Object) -> None:
        await self._kube.write_status(CONFIGURATIONS, resource, status)
        self._writes.add("written")

    async def _post_events(self, resource: Object, before: Object, after: Object) -> None:
        metadata = resource["metadata"]
        where = {"namespace": metadata["namespace"], "configuration": metadata["name"]}
        for notice in notices(before, after):
            level = logging.WARNING if notice.type == "Warning" else logging.INFO
            log.log(level, "%s", notice.message, extra=where | {"reason": notice.reason})
            occasion = metadata["resourceVersion"], notice
            await events.post(self._kube, resource, notice, occasion, events.timestamp(self._clock))

    def _measure(self) -> None:
        self._conditions.clear()
        for key, published in self._published.items():
            for condition in published.status["conditions"]:
                self._conditions.set(int(condition["status"] == "True"), *key, condition["type"])
        self._connected.set(sum(len(self._sidecars(*key)) for key in self._published))
