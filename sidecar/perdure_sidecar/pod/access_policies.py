"""Reads the WorkflowAccessPolicies that the operator delivers."""

import asyncio
import json
import logging
from collections.abc import Callable

from perdure.manifests import ManifestError, delivered
from perdure.manifests.checks.access_policies import FoundPolicies
from perdure.wire import operator_pb2 as wire

log = logging.getLogger(__name__)


class DeliveredPolicies:
    """The policies that the operator last sent. `OperatorLink` gives it every `Manifests`.

    They stay while the operator is away, or is of a release that knows nothing of policies.
    """

    def __init__(self) -> None:
        self._received = wire.AccessPolicies()
        self._changed = asyncio.Event()
        self._has_warned = False

    def receive(self, manifests: wire.Manifests) -> None:
        is_old = not manifests.HasField("access_policies")
        if is_old and not self._has_warned:
            log.warning(
                "The operator is too old to deliver WorkflowAccessPolicies, so this sidecar "
                "enforces only those that it already had. Upgrade Perdure's Helm release."
            )
        self._has_warned = is_old
        if not is_old and manifests.access_policies != self._received:
            self._received = manifests.access_policies
            self._changed.set()

    def take(self) -> FoundPolicies:
        self._changed.clear()
        valid, invalid = {}, dict(self._received.problems)
        for name, text in self._received.resources.items():
            try:
                valid[name] = [delivered.read_access_policy(json.loads(text))]
            except ManifestError as error:
                invalid[name] = str(error)
        return FoundPolicies(valid, invalid)

    async def follow(self, apply: Callable[[FoundPolicies], None]) -> None:
        while True:
            await self._changed.wait()
            apply(self.take())
