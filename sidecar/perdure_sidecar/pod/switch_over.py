"""Imports an app's workflows from Dapr at a pod's start, once no daprd can be running them."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from functools import partial
from random import Random
from typing import TypeAlias

from perdure import delivery
from perdure.clock import SystemClock
from perdure.manifests import ResolvedComponent
from perdure.wire import operator_pb2 as wire
from perdure_sidecar.core.policy import Policy
from perdure_sidecar.importing.once import has_ended, import_once
from perdure_sidecar.payloads.protocol import BlobStores
from perdure_sidecar.stores.protocol import Store, StoreUnavailable

log = logging.getLogger(__name__)

CHECK_PERIOD = 3.0
"""Seconds. Each check makes the operator list a namespace's pods."""


ListPods: TypeAlias = Callable[[], Awaitable[wire.Pods | None]]
"""Asks the operator for the app's pods that lack Perdure. None means that it did not answer."""


async def switch_over(
    pods_without_perdure: ListPods,
    source: ResolvedComponent | None,
    store: Store,
    blob_stores: BlobStores,
    policy: Policy,
) -> None:
    """Returns once the import has ended, on this replica or another. It may be cancelled."""
    await wait_for_dapr_to_stop(partial(has_ended, store), pods_without_perdure)
    await import_once(store, blob_stores, source, policy, SystemClock(), Random())


async def wait_for_dapr_to_stop(
    has_imported: Callable[[], Awaitable[bool]], pods_without_perdure: ListPods
) -> None:
    """Returns once the import may begin, or has already ended. It waits for as long as it takes.

    The state store cannot tell when to begin, because a daprd whose workflows all sleep writes
    nothing. After the import, the operator is not asked, so no stray pod can hold up a start.
    """
    logged = ""
    while True:
        try:
            if await has_imported():
                return
        except StoreUnavailable as error:
            reason = f"The import from Dapr waits for the state store. {error}"
        else:
            if (pods := await pods_without_perdure()) is None:
                reason = "The import from Dapr waits for an answer from the operator."
            elif pods.count:
                reason = delivery.why_import_waits(pods)
            else:
                return
        if reason != logged:
            log.warning("%s", logged := reason)
        await asyncio.sleep(CHECK_PERIOD)
