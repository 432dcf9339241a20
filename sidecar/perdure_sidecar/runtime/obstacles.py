"""Shows on an instance why one of its activities or messages cannot be sent or stored."""

from collections.abc import Awaitable, Callable
from contextlib import suppress

from perdure.wire import state_pb2 as st
from perdure_sidecar.core.errors import PayloadCorrupt, WorkflowError
from perdure_sidecar.runtime.context import Context
from perdure_sidecar.runtime.residents import Residents


class Obstacles:
    """Whoever meets one keeps trying, and so reports it again if a report is lost."""

    send: Callable[[st.Command], Awaitable[st.Reply]]

    def __init__(self, context: Context, residents: Residents) -> None:
        self._context = context
        self._residents = residents

    async def met(
        self, instance_id: str, execution_id: str, source: str, what: st.Stall | PayloadCorrupt
    ) -> None:
        obstacle = st.Obstacle(execution_id=execution_id, source=source)
        if isinstance(what, PayloadCorrupt):
            obstacle.corruption = str(what)
        elif (cached := self._residents.peek(instance_id)) and cached.stalled:
            return
        else:
            obstacle.stall.CopyFrom(what)
        await self._report(instance_id, obstacle)

    def passed(self, instance_id: str, source: str) -> None:
        cached = self._residents.peek(instance_id)
        if cached and cached.stalled and cached.header.stall.source == source:
            obstacle = st.Obstacle(execution_id=cached.execution_id, source=source)
            self._context.tasks.spawn(self._report(instance_id, obstacle), "stall ended")

    async def _report(self, instance_id: str, obstacle: st.Obstacle) -> None:
        app_id = self._context.settings.policy.app_id
        with suppress(WorkflowError):
            await self.send(st.Command(app_id=app_id, instance_id=instance_id, obstacle=obstacle))
