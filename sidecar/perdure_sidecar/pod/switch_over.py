"""Imports an app's workflows from Dapr at a pod's start, once no daprd can be running them."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from perdure import delivery
from perdure.wire import operator_pb2 as wire
from perdure_sidecar.stores.protocol import StoreUnavailable

log = logging.getLogger(__name__)

CHECK_PERIOD = 3.0
"""Seconds. Each check makes the operator list a namespace's pods."""


async def wait_for_dapr_to_stop(
    has_imported: Callable[[], Awaitable[bool]],
    pods_without_perdure: Callable[[], Awaitable[wire.Pods | None]],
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
