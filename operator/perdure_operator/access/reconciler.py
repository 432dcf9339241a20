"""Publishes whether each WorkflowAccessPolicy is in effect, in its status and as Events.

As for a Configuration, each replica owns its entry in `status.operators`, works out the rest from
all the entries, and writes only if the resource has not changed since it was read.
"""

import asyncio
import logging
from typing import NamedTuple

from perdure.clock import Clock
from perdure.together import wait_at_most
from perdure_operator import events
from perdure_operator.access.feed import PolicyFeed
from perdure_operator.access.status import entry_of, notices, status_of
from perdure_operator.catalog import Catalog
from perdure_operator.delivery.service import Delivery
from perdure_operator.kube import (
    ACCESS_POLICIES,
    Conflict,
    Kube,
    KubeError,
    Object,
)
from perdure_operator.settings import OperatorSettings

log = logging.getLogger(__name__)

RESYNC_PERIOD = 10.0
_PASS_INTERVAL = 0.25


class _Published(NamedTuple):
    generation: int
    status: Object


class PolicyReconciler:
    """Writes each policy's status and Events. The process runs it.

    Dapr's own CRD has no status, and there only Events are posted. A policy that fails is reported
    and tried again, without holding up the others.
    """

    def __init__(
        self,
        kube: Kube,
        catalog: Catalog,
        feed: PolicyFeed,
        delivery: Delivery,
        settings: OperatorSettings,
        clock: Clock,
    ) -> None:
        self._kube, self._catalog, self._feed, self._delivery = kube, catalog, feed, delivery
        self._settings, self._clock = settings, clock
        self._woken = asyncio.Event()
        self._published: dict[str, _Published] = {}
        """By the policy's UID."""
        self._ready: dict[str, bool | None] = {}
        """Whether each replica's pod is ready, or None if there is none. It lasts for one pass."""

    def wake(self) -> None:
        self._woken.set()

    async def run(self) -> None:
        await self._catalog.synced()
        while True:
            self._woken.clear()
            await self._reconcile_all()
            await asyncio.sleep(_PASS_INTERVAL)
            await wait_at_most(RESYNC_PERIOD, self._woken.wait())

    async def _reconcile_all(self) -> None:
        policies = {
            each["metadata"]["uid"]: each
            for each in self._feed.resources
            if self._catalog.serves(each["metadata"]["namespace"])
        }
        self._published = {uid: each for uid, each in self._published.items() if uid in policies}
        self._ready = {}
        for policy in policies.values():
            where = policy["metadata"]
            extra = {"namespace": where["namespace"], "policy": where["name"]}
            try:
                await self._reconcile(policy)
            except Conflict:
                pass  # The feed is about to see the other write.
            except KubeError as error:
                log.warning("cannot publish a policy's status: %s", error, extra=extra)
                if not error.status:
                    return
            except Exception:
                log.exception("cannot compute a policy's status", extra=extra)

    async def _reconcile(self, policy: Object) -> None:
        metadata, own = policy["metadata"], self._settings.pod_name
        entry = entry_of(policy, self._delivery.policy_targets(metadata["namespace"]))
        published = self._published.get(metadata["uid"])
        if self._settings.beside_dapr and not (entry or published):
            return  # It is for Dapr's apps alone.
        before = published.status if published else {}
        if self._feed.has_status:
            before = policy.get("status", {})
        operators = before.get("operators", {}) | {own: entry}
        operators = {k: v for k, v in operators.items() if v and await self._counts(k)}
        is_current = published and published.generation == metadata["generation"]
        # Replicas of two releases may word a status differently, and must not keep rewriting it.
        if is_current and before and operators == before.get("operators", {}):
            return
        now = events.timestamp(self._clock)
        status = status_of(policy, before, operators, now)
        if self._feed.has_status and status != before:
            await self._kube.write_status(ACCESS_POLICIES, policy, status)
        self._published[metadata["uid"]] = _Published(metadata["generation"], status)
        for notice in notices(before, status):
            await events.post(self._kube, policy, notice, (metadata["generation"], notice), now)

    async def _counts(self, replica: str) -> bool:
        """Whether its entry stays. A replica that runs outside a pod assumes that others do too."""
        if await self._is_ready(self._settings.pod_name) is None:
            return True
        return bool(await self._is_ready(replica))

    async def _is_ready(self, replica: str) -> bool | None:
        if replica not in self._ready:
            self._ready[replica] = await self._kube.pod_is_alive(self._settings.namespace, replica)
        return self._ready[replica]
