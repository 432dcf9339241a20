"""Carries a command to the sidecar that owns its instance, which may be this one."""

import asyncio
from typing import Protocol

from perdure.instants import after
from perdure.wire import state_pb2 as st
from perdure_sidecar.core import receipts
from perdure_sidecar.core.errors import Unavailable
from perdure_sidecar.core.schedule_ids import described
from perdure_sidecar.runtime.context import Context
from perdure_sidecar.runtime.peers import AppAbsent, OwnerUnreachable, Peers

OWNER_TIMEOUT_SECONDS = 20.0
"""Seconds to keep looking for an owner. A dead one is replaced in half that."""
LONGEST_RETRY_DELAY = 0.25

_READS = ("read", "tree")
_HARMLESS_TO_REPEAT = (
    *(*_READS, "wait", "explain", "reconcile"),
    *("notice", "result", "stall_report", "hand_over", "admit", "slots", "schedule_index"),
)


class CommandHandler(Protocol):
    """Performs commands in this sidecar. `Engine` implements it.

    `Router` calls it for a command that stays here, and `Forwarding` for one that another sidecar
    has sent. A reply means that whatever the command changed is durable.
    """

    async def perform(self, command: st.Command) -> st.Reply:
        """Raises `Unavailable` if it is worth sending again."""


def is_local(context: Context, command: st.Command) -> bool:
    """Whether this sidecar is the one to perform it. Any replica of the app can read the store."""
    if command.app_id != context.settings.policy.app_id:
        return False
    return context.owns(command.instance_id) or command.WhichOneof("kind") in _READS


class Router:
    """Sends each command to its instance's owner, and retries while that owner changes.

    A command that may arrive twice is given a receipt first, so that it takes effect once. Clients'
    calls, activity outcomes, the outbox and stall reports all go through it.
    """

    def __init__(self, context: Context, peers: Peers, handler: CommandHandler) -> None:
        self._context = context
        self._peers = peers
        self._handler = handler

    async def send(self, command: st.Command, timeout: float = OWNER_TIMEOUT_SECONDS) -> st.Reply:
        """A lasting refusal is in the reply. One that is raised may pass, so try again."""
        context = self._context
        if is_local(context, command):
            return await self._handler.perform(command)
        self._make_repeatable(command)
        deadline, backoff = (
            context.clock.monotonic() + timeout,
            context.backoff(LONGEST_RETRY_DELAY),
        )
        while not is_local(context, command):
            try:
                return await self._peers.forward(command)
            except AppAbsent as error:
                raise Unavailable(str(error)) from None
            except OwnerUnreachable as error:
                if context.clock.monotonic() >= deadline:
                    raise Unavailable(
                        f"The sidecar that owns {described(command.instance_id)} cannot be "
                        f"reached: {error}. Try again."
                    ) from error
            await asyncio.sleep(backoff.next())
        return await self._handler.perform(command)

    def _make_repeatable(self, command: st.Command) -> None:
        from_parent = command.terminate.HasField("only_from") or command.purge.HasField("only_from")
        if command.receipt or from_parent or command.WhichOneof("kind") in _HARMLESS_TO_REPEAT:
            return
        command.receipt = self._context.new_id()
        command.expires_at = after(self._context.clock.now(), receipts.COMMAND_LIFETIME)
