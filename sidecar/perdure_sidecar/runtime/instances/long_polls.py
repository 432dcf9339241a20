"""Long polls on the instances that this sidecar owns."""

import asyncio
from collections.abc import Callable

from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core.instance import Detail, Instance
from perdure_sidecar.core.records import TERMINAL, Status
from perdure_sidecar.core.view import view
from perdure_sidecar.runtime.context import Context
from perdure_sidecar.runtime.instances.cache import InstanceCache
from perdure_sidecar.runtime.instances.reads import read_state

_Waiter = asyncio.Future[pb.WorkflowState | None]


def satisfies(status: int, wait: st.Wait) -> bool:
    if wait.until == st.Wait.ENDED:
        return status in TERMINAL
    return status not in (Status.PENDING, Status.PURGED)


class Waits:
    """Lets `LocalHandler` wait until an instance has started or ended, without polling the store.

    `Effects` and `Reconciler` show it each new state. Every wait has a deadline, and ends early if
    its instance moves to another sidecar.
    """

    def __init__(
        self, context: Context, cache: InstanceCache, has_worker: Callable[[], bool]
    ) -> None:
        self._context = context
        self._cache = cache
        self._has_worker = has_worker
        self._waiters: dict[str, dict[_Waiter, st.Wait]] = {}

    async def wait(self, instance_id: str, wait: st.Wait) -> pb.WorkflowState | None:
        """None if it has not happened within `wait.seconds`, or is not worth waiting for here."""
        if wait.until == st.Wait.STARTED_IF_POSSIBLE and not self._has_worker():
            return None
        loop = asyncio.get_running_loop()
        waiter: _Waiter = loop.create_future()
        # Registered before looking, so that no commit falls between the look and the wait.
        self._waiters.setdefault(instance_id, {})[waiter] = wait
        timeout = loop.call_later(wait.seconds, _release, waiter)
        try:
            return await self._already(instance_id, wait) or await waiter
        finally:
            timeout.cancel()
            waiters = self._waiters[instance_id]
            del waiters[waiter]
            if not waiters:
                del self._waiters[instance_id]

    def notify(self, instance: Instance) -> None:
        if instance.damage and not instance.live and Detail.END not in instance.details:
            return  # Its waiters will look at the store, and be refused.
        for waiter, wait in self._waiters.get(instance.id, {}).items():
            if not waiter.done() and (state := _state_if_satisfied(instance, wait)):
                waiter.set_result(state)

    def release_unservable(self) -> None:
        """Those whose instance has moved, and starts that no worker is left to take."""
        for instance_id, waiters in self._waiters.items():
            for waiter, wait in waiters.items():
                stranded = wait.until == st.Wait.STARTED_IF_POSSIBLE and not self._has_worker()
                if stranded or not self._context.owns(instance_id):
                    _release(waiter)

    async def _already(self, instance_id: str, wait: st.Wait) -> pb.WorkflowState | None:
        cached = self._cache.peek(instance_id)
        if cached and cached.live:
            return _state_if_satisfied(cached, wait)
        state = await read_state(self._context.store, instance_id, wait.payloads)
        return state if state and satisfies(state.workflowStatus, wait) else None


def _state_if_satisfied(instance: Instance, wait: st.Wait) -> pb.WorkflowState | None:
    if not satisfies(instance.summary.status, wait):
        return None
    return view(instance.summary, instance.details if wait.payloads else None)


def _release(waiter: _Waiter) -> None:
    if not waiter.done():
        waiter.set_result(None)
