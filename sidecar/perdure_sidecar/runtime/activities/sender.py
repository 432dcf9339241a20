"""Sends each activity's outcome to its instance's owner, until a commit acknowledges it."""

import asyncio
from collections.abc import Callable
from functools import partial

from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.runtime.activities.state import Run
from perdure_sidecar.runtime.context import Context
from perdure_sidecar.runtime.dispatch.dispatcher import Dispatcher
from perdure_sidecar.runtime.dispatch.large_answers import LARGE_BYTES
from perdure_sidecar.runtime.router import Router

MAX_UNDELIVERED_BYTES = 64 << 20
"""While this much cannot be committed, no further activity is started."""


class OutcomeSender:
    """Holds the only copy of each outcome that a worker has given, and never gives up on one.

    `ActivityDriver` owns it, and hears through `stored` when an outcome has been acknowledged.
    """

    def __init__(
        self,
        context: Context,
        dispatcher: Dispatcher,
        router: Router,
        stored: Callable[[Run], None],
    ) -> None:
        self._context = context
        self._dispatcher = dispatcher
        self._router = router
        self._stored = stored
        self._count = 0
        self._size = 0
        self._one_ended = asyncio.Event()

    def send(self, run: Run, response: pb.ActivityResponse) -> None:
        command = st.Command()
        command.app_id, command.instance_id = self._context.settings.policy.app_id, run.instance_id
        result = command.result
        result.execution_id = run.key.execution_id
        result.response.CopyFrom(response)
        self._start(run, command, 1000 + response.ByteSize(), delay=0)

    async def emptied(self) -> None:
        while self._count:
            self._one_ended.clear()
            await self._one_ended.wait()

    def _start(self, run: Run, command: st.Command, size: int, delay: float) -> None:
        self._count += 1
        self._add_size(size)
        again = partial(self._start, run, command, size, 1)
        self._context.tasks.spawn(self._deliver(run, command, size, delay), "outcome", again)

    async def _deliver(self, run: Run, command: st.Command, size: int, delay: float) -> None:
        backoff, began = self._context.backoff(), self._context.clock.monotonic()
        try:
            while True:
                try:
                    if delay:
                        await self._context.before_retry(delay)
                    await self._router.send(command)
                    break
                except Exception as error:
                    what = "an activity's outcome cannot be stored yet"
                    self._context.log.report(what, error, run.instance_id, began)
                    delay = backoff.next()
        finally:
            self._count -= 1
            self._one_ended.set()
            self._add_size(-size)
        self._stored(run)

    def _add_size(self, size: int) -> None:
        self._size += size
        if abs(size) >= LARGE_BYTES:
            self._dispatcher.large_answers.add(size)
        most = MAX_UNDELIVERED_BYTES * self._context.settings.memory_share
        self._dispatcher.hold_activities(self._size > most)
