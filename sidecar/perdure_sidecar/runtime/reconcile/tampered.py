"""Resumes the instances whose signatures hold again, after a restore or the return of a CA."""

import asyncio
from typing import TYPE_CHECKING

from perdure_sidecar.core import tampering
from perdure_sidecar.runtime.context import Context
from perdure_sidecar.runtime.instances.reads import PAGE
from perdure_sidecar.runtime.reconcile.reconciler import Reconciler
from perdure_sidecar.stores.protocol import Query, StoreUnavailable

if TYPE_CHECKING:
    from perdure_sidecar.signing.store import SignedStore

_MARKED = Query(frozenset({tampering.MARK[0]}), stall_reason=tampering.MARK[1], verified=False)


async def verify_again_forever(context: Context) -> None:
    """Nothing announces a restore. A read of a row that is marked as tampered verifies it."""
    while True:
        await asyncio.sleep(context.settings.periods.sweep_interval)
        try:
            after = None
            while page := await context.store.find(_MARKED, after, PAGE):
                for row in page:
                    if context.owns(row.instance_id):
                        await _verify(context, row.instance_id)
                after = page[-1].instance_id
        except StoreUnavailable as error:
            context.log.report("tampered workflows could not be verified again", str(error))


async def _verify(context: Context, instance_id: str) -> None:
    try:
        await context.store.load(instance_id, ())
    except StoreUnavailable:
        raise
    except Exception as error:
        context.log.report("a tampered workflow cannot be read", error, instance_id)


async def resume_forever(store: "SignedStore", reconciler: Reconciler) -> None:
    while True:
        reconciler.request_reconcile(await store.resumed.get())
