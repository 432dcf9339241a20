"""Has the schedulers delete the jobs of namespaces that no longer exist."""

import asyncio
import logging
import math

from perdure import control
from perdure.clock import Clock
from perdure.transport import TransportError
from perdure.wire import control_pb2 as wire
from perdure_operator import pods
from perdure_operator.kube import NAMESPACES, Kube, KubeError, Object
from perdure_operator.pki.schedulers import Schedulers

log = logging.getLogger(__name__)

PERIOD = 30.0
_FULL_PERIOD = 3600.0
"""Finds a namespace that came and went between two lists."""
_CALL_TIMEOUT_SECONDS = 120.0


class DeletedNamespaces:
    """Compares the namespaces that have jobs with those that exist, and deletes the difference.

    It remembers nothing that matters, so it also finds what was deleted while no operator ran. Only
    a whole, successful list of all namespaces counts, whether or not they are served.
    """

    def __init__(self, kube: Kube, schedulers: Schedulers, namespace: str, clock: Clock) -> None:
        self._kube, self._schedulers, self._namespace = kube, schedulers, namespace
        self._clock = clock
        self._known: set[str] = set()
        self._due = -math.inf

    async def run(self) -> None:
        last_failure = ""
        while True:
            failure = ""
            try:
                await self.check()
            except (KubeError, TransportError) as error:
                if (failure := str(error)) != last_failure:
                    log.warning("cannot look for the jobs of deleted namespaces: %s", failure)
            last_failure = failure
            await asyncio.sleep(PERIOD)

    async def check(self) -> None:
        existing = await self._existing()
        if self._known - existing:
            self._due = -math.inf
        self._known = existing
        if self._clock.monotonic() < self._due:
            return
        schedulers = await pods.of_component(self._kube, self._namespace, "scheduler")
        ready = next(filter(pods.is_ready, schedulers), None)
        if ready and await self._forget_deleted(ready):
            self._due = self._clock.monotonic() + _FULL_PERIOD

    async def _forget_deleted(self, scheduler: Object) -> bool:
        """Returns whether none is left."""
        with_jobs = await self._call(scheduler, control.NAMESPACES, set())
        # Listed after the jobs, or a namespace that was created in between would look deleted.
        deleted = with_jobs - await self._existing()
        return not deleted or await self._call(scheduler, control.FORGET, deleted) == deleted

    async def _existing(self) -> set[str]:
        names = {each["metadata"]["name"] for each in await self._kube.list(NAMESPACES, None)}
        if self._namespace not in names:
            raise KubeError(0, "the list of namespaces lacks the operator's own")
        return names

    async def _call(self, scheduler: Object, method: str, names: set[str]) -> set[str]:
        request = wire.Namespaces(names=sorted(names)).SerializeToString()
        answer = await self._schedulers.call(scheduler, method, request, _CALL_TIMEOUT_SECONDS)
        return set(wire.Namespaces.FromString(answer).names)
