"""Finds the pods that ask for a sidecar and have none, which look healthy to Kubernetes.

The webhook misses a pod that was created while Perdure was uninstalled or did not serve its
namespace, and one that was annotated afterwards.
"""

import asyncio
import logging
from collections.abc import Callable

from perdure.clock import Clock
from perdure.instants import SECOND
from perdure.metrics import Registry
from perdure_operator import annotations, events, pods
from perdure_operator.catalog import Catalog
from perdure_operator.kube import Kube, KubeError, Object

log = logging.getLogger(__name__)

PERIOD = 60.0
_PERIOD_WHILE_FOUND = 10.0
_PAUSE_FACTOR = 50
"""A scan lists every pod, so in a large cluster it is repeated less often."""
_EVENT_PERIOD = 1800 * SECOND
"""Kubernetes drops an Event after an hour, so each period gets its own, from either replica."""
_NOTICE = events.Notice(
    "Warning",
    "SidecarMissing",
    "This pod asks for Perdure's sidecar and has none, so it runs no workflows. Perdure did not "
    "serve its namespace when it was created, or it was annotated later. Replace the pod.",
)


class UninjectedPods:
    """Posts an Event on each such pod, and lists them for their Configuration's status."""

    def __init__(
        self, kube: Kube, catalog: Catalog, beside_dapr: bool, clock: Clock, registry: Registry
    ) -> None:
        self._kube, self._catalog, self._beside_dapr = kube, catalog, beside_dapr
        self._clock = clock
        self._found: dict[tuple[str, str], list[str]] = {}
        self._posted: set[tuple[str, int]] = set()
        self._count = registry.gauge(
            "perdure_operator_pods_without_sidecar",
            "Number of pods in served namespaces that ask for Perdure's sidecar and have none.",
        )

    def using(self, namespace: str, configuration_name: str) -> list[str]:
        return self._found.get((namespace, configuration_name), [])

    async def run(self, on_scan: Callable[[], None]) -> None:
        await self._catalog.synced()
        while True:
            began = self._clock.monotonic()
            try:
                await self.scan()
            except KubeError as error:
                log.warning("cannot look for pods that lack their sidecar: %s", error)
                await asyncio.sleep(_PERIOD_WHILE_FOUND)
                continue
            on_scan()
            period = _PERIOD_WHILE_FOUND if self._found else PERIOD
            await asyncio.sleep(max(period, _PAUSE_FACTOR * (self._clock.monotonic() - began)))

    async def scan(self) -> None:
        found: dict[tuple[str, str], list[str]] = {}
        posted, period = set(), self._clock.now() // _EVENT_PERIOD
        for pod in [pod async for pod in pods.unended(self._kube, None) if self._lacks(pod)]:
            metadata, own = pod["metadata"], annotations.annotations_of(pod, annotations.OWN_PREFIX)
            configuration = own.get("config") or annotations.configuration_of(pod) or ""
            found.setdefault((metadata["namespace"], configuration), []).append(metadata["name"])
            posted.add(occasion := (metadata["uid"], period))
            if occasion not in self._posted:
                subject = {"apiVersion": "v1", "kind": "Pod", **pod}
                now = events.timestamp(self._clock)
                await events.post(self._kube, subject, _NOTICE, occasion, now)
        self._found, self._posted = found, posted
        self._count.set(len(posted))

    def _lacks(self, pod: Object) -> bool:
        asks = (
            annotations.is_on(pod, annotations.OWN_PREFIX, "enabled")
            if self._beside_dapr
            else annotations.is_enabled(pod)
        )
        return (
            asks
            and not annotations.sidecar_name(pod)
            and "deletionTimestamp" not in pod["metadata"]
            and self._catalog.serves(pod["metadata"]["namespace"])
        )
