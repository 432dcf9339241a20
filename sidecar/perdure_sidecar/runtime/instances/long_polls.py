"""Long polls on the instances that this sidecar owns."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from perdure.instants import to_timestamp
from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core.errors import NoSuchInstance
from perdure_sidecar.core.generations import is_generation
from perdure_sidecar.core.instance import Detail, Instance
from perdure_sidecar.core.records import TERMINAL, Section, Status, Summary
from perdure_sidecar.core.restore import read_header
from perdure_sidecar.core.view import view, view_for_client
from perdure_sidecar.runtime.context import Context
from perdure_sidecar.runtime.instances.cache import InstanceCache
from perdure_sidecar.runtime.instances.reads import read_snapshot


@dataclass(eq=False, slots=True)
class _Waiter:
    wait: st.Wait
    answer: asyncio.Future[pb.WorkflowState | None]
    seen: Summary | None = None

    def is_for(self, row: Summary | None) -> bool:
        """False if the workflow that it has seen is not the one in this row."""
        if self.seen is None and not self.wait.HasField("seen_created_at"):
            return True
        if row is None or row.status == Status.PURGED:
            return False
        seen = self.seen.created_at if self.seen else self.wait.seen_created_at
        return is_generation(row, seen)

    def release(self) -> None:
        """The caller asks again, and names the workflow that this state shows."""
        if self.answer.done():
            return
        state = self.seen and view(self.seen, None)
        if state is None and self.wait.HasField("seen_created_at"):
            seen_at = to_timestamp(self.wait.seen_created_at)
            pending = pb.ORCHESTRATION_STATUS_PENDING
            state = pb.WorkflowState(workflowStatus=pending, createdTimestamp=seen_at)
        self.answer.set_result(state)


def satisfies(status: int, wait: st.Wait) -> bool:
    if wait.until == st.Wait.ENDED:
        return status in TERMINAL
    return status not in (Status.PENDING, Status.PURGED)


class Waits:
    """Lets `LocalHandler` wait until an instance has started or ended, without polling the store.

    `Effects` and `Reconciler` show it each new state. Every wait has a deadline, and ends early if
    its instance moves to another sidecar, is purged or is replaced.
    """

    def __init__(
        self, context: Context, cache: InstanceCache, has_worker: Callable[[], bool]
    ) -> None:
        self._context = context
        self._cache = cache
        self._has_worker = has_worker
        self._waiters: dict[str, dict[_Waiter, None]] = {}

    async def wait(self, instance_id: str, wait: st.Wait) -> pb.WorkflowState | None:
        """If it has not happened within `wait.seconds`: the state as it was last seen, if any.

        Raises `NoSuchInstance` if the workflow that the caller saw has gone.
        """
        if wait.until == st.Wait.STARTED_IF_POSSIBLE and not self._has_worker():
            return None
        loop = asyncio.get_running_loop()
        waiter = _Waiter(wait, loop.create_future())
        # Registered before looking, so that no commit falls between the look and the wait.
        self._waiters.setdefault(instance_id, {})[waiter] = None
        timeout = loop.call_later(wait.seconds, waiter.release)
        try:
            await self._look(instance_id, waiter)
            return await waiter.answer
        finally:
            timeout.cancel()
            waiters = self._waiters[instance_id]
            del waiters[waiter]
            if not waiters:
                del self._waiters[instance_id]

    def awaited_to_end(self) -> list[str]:
        return [
            instance_id
            for instance_id, waiters in self._waiters.items()
            if any(w.wait.until == st.Wait.ENDED and not w.answer.done() for w in waiters)
        ]

    def notify(self, instance: Instance) -> None:
        if instance.damage and not instance.live and Detail.END not in instance.details:
            return  # Its waiters will look at the store, and be refused.
        for waiter in self._waiters.get(instance.id, ()):
            _show(waiter, instance)

    def deleted(self, instance_id: str) -> None:
        for waiter in self._waiters.get(instance_id, ()):
            if not waiter.is_for(None):
                waiter.release()

    def release_unservable(self) -> None:
        """Those whose instance has moved, and starts that no worker is left to take."""
        for instance_id, waiters in self._waiters.items():
            for waiter in waiters:
                for_start = waiter.wait.until == st.Wait.STARTED_IF_POSSIBLE
                if (for_start and not self._has_worker()) or not self._context.owns(instance_id):
                    waiter.release()

    async def _look(self, instance_id: str, waiter: _Waiter) -> None:
        """Only the store can say that a workflow has gone, since the cache may be behind."""
        cached, wait = self._cache.peek(instance_id), waiter.wait
        if cached and cached.live and self._cache.trusted and waiter.is_for(cached.summary):
            _show(waiter, cached)
            return
        sections = (Section.DETAILS,) if wait.payloads else ()
        snapshot = await read_snapshot(self._context.store, instance_id, sections)
        if waiter.answer.done():
            return
        if not waiter.is_for(snapshot.summary if snapshot else None):
            if waiter.seen:  # A commit has shown it something newer than this read.
                return
            raise NoSuchInstance.named(instance_id)
        if snapshot is None:
            return
        state = view_for_client(snapshot.summary, snapshot.entries.get(Section.DETAILS))
        if satisfies(state.workflowStatus, wait):
            waiter.answer.set_result(state)
        else:
            waiter.seen = waiter.seen or snapshot.summary
            header = read_header(snapshot.summary)
            if header and header.queued and wait.until == st.Wait.STARTED_IF_POSSIBLE:
                waiter.release()


def _show(waiter: _Waiter, instance: Instance) -> None:
    row = instance.summary
    if waiter.answer.done():
        return
    if not waiter.is_for(row):
        waiter.release()
    elif satisfies(row.status, waiter.wait):
        waiter.answer.set_result(view(row, instance.details if waiter.wait.payloads else None))
    elif row.status != Status.PURGED:
        waiter.seen = row
        if instance.header.queued and waiter.wait.until == st.Wait.STARTED_IF_POSSIBLE:
            waiter.release()
