"""Carries a command to its instance's owner, and performs those that arrive here."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from perdure.instants import after
from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core import commands, receipts, tasks
from perdure_sidecar.core.commands import Descendants
from perdure_sidecar.core.envelopes import may_hold_one
from perdure_sidecar.core.errors import PayloadCorrupt, PayloadUnavailable, Unavailable
from perdure_sidecar.core.messages import copy_fields
from perdure_sidecar.core.rerun import history_to_rerun
from perdure_sidecar.core.stalls import unavailable
from perdure_sidecar.runtime.activities import Activities
from perdure_sidecar.runtime.context import Context
from perdure_sidecar.runtime.obstacles import Obstacles
from perdure_sidecar.runtime.peers import AppAbsent, OwnerUnreachable, Peers
from perdure_sidecar.runtime.reading import read_instance, read_state
from perdure_sidecar.runtime.residents import Residents
from perdure_sidecar.runtime.trees import read_tree
from perdure_sidecar.runtime.turns import Turns
from perdure_sidecar.runtime.waits import Waits

OWNER_TIMEOUT_SECONDS = 20.0
"""Seconds to keep looking for an owner. A dead one is replaced in half that."""
LONGEST_RETRY_DELAY = 0.25

_READS = ("read", "tree")
_HARMLESS_TO_REPEAT = (*_READS, "notice", "result", "wait", "nudge", "obstacle", "explain")


class Router:
    nudged: Callable[[str], None]
    explain: Callable[[str], Awaitable[st.Explanation]]

    def __init__(
        self,
        context: Context,
        residents: Residents,
        turns: Turns,
        activities: Activities,
        waits: Waits,
        obstacles: Obstacles,
        peers: Peers,
    ) -> None:
        self._obstacles = obstacles
        self._context = context
        self._residents = residents
        self._turns = turns
        self._activities = activities
        self._waits = waits
        self._peers = peers

    async def send(self, command: st.Command, timeout: float = OWNER_TIMEOUT_SECONDS) -> st.Reply:
        """Raises `Unavailable`. Any other refusal is in the reply."""
        context = self._context
        if self.can_perform(command):
            return await self.perform(command)
        self._make_repeatable(command)
        deadline, backoff = context.clock.monotonic() + timeout, context.backoff()
        while not self.can_perform(command):
            try:
                return await self._peers.forward(command)
            except AppAbsent as error:
                raise Unavailable(str(error)) from None
            except OwnerUnreachable as error:
                if context.clock.monotonic() >= deadline:
                    raise Unavailable(
                        f"The sidecar that owns instance {command.instance_id!r} cannot be "
                        f"reached: {error}. Try again."
                    ) from error
            await asyncio.sleep(min(backoff.next(), LONGEST_RETRY_DELAY))
        return await self.perform(command)

    def can_perform(self, command: st.Command) -> bool:
        if command.app_id != self._context.settings.policy.app_id:
            return False
        return self._context.owns(command.instance_id) or command.WhichOneof("kind") in _READS

    async def perform(self, command: st.Command) -> st.Reply:
        instance_id = command.instance_id
        match command.WhichOneof("kind"):
            case "wait":
                return await self._restored(await self._waits.wait(instance_id, command.wait))
            case "read":
                state = await read_state(self._context.store, instance_id, command.read.payloads)
                return (
                    st.Reply(state=state) if command.read.envelopes else await self._restored(state)
                )
            case "explain":
                return st.Reply(explanation=await self.explain(instance_id))
            case "tree":
                return st.Reply(tree=await self._read_tree(command))
            case "rerun":
                return await self._apply(await self._as_start(command))
            case "nudge":
                self.nudged(instance_id)
            case "result":
                await self._take_result(command)
            case _:
                return await self._apply(command)
        return st.Reply()

    async def _restored(self, state: pb.WorkflowState | None) -> st.Reply:
        """An input that cannot be restored stays an envelope, so that its stall can be read."""
        reply = st.Reply(state=state)
        if state is not None and may_hold_one(reply.SerializeToString()):
            for field in ("input", "output"):
                holder = pb.WorkflowState()
                copy_fields(state, holder, field)
                excused = (PayloadUnavailable, PayloadCorrupt) if field == "input" else ()
                with suppress(*excused):
                    await self._context.payloads.restore(holder)
                    copy_fields(holder, reply.state, field)
        return reply

    async def _take_result(self, command: st.Command) -> None:
        context, instance_id, result = self._context, command.instance_id, command.result
        may_fold = context.settings.fast_path and context.owns(instance_id)
        try:
            if not (may_fold and await self._turns.fold(instance_id, result)):
                moved = may_fold and not context.owns(instance_id)
                await (self.send if moved else self._apply)(command)
        except PayloadUnavailable as error:
            step = self._obstacles.step_of(instance_id, tasks.key_of(result))
            await self._obstacles.met(step, unavailable(error))
            raise
        self._activities.resolved(instance_id, tasks.key_of(result))

    async def _apply(self, command: st.Command, below: Descendants | None = None) -> st.Reply:
        reply = await self._residents.change(
            command.instance_id,
            lambda draft: commands.apply(draft, command, below),
            expects_absent=command.HasField("start"),
        )
        if reply is not None:
            return reply
        return await self._apply(command, await self._look_below(command.instance_id))

    async def _look_below(self, instance_id: str) -> Descendants | None:
        # Executions are fenced, so an app that is away need not hold up the reuse of an id.
        command = st.Command(instance_id=instance_id, tree=st.Tree(skip_unreachable=True))
        if not (tree := await self._read_tree(command)):
            return None
        live = (relative.instance_id for relative in tree[1:] if relative.live)
        return Descendants(tree[0].execution_id, next(live, None))

    async def _read_tree(self, command: st.Command) -> list[st.Relative]:
        return await read_tree(self._context, command, partial(self.send, timeout=0))

    async def _as_start(self, rerun: st.Command) -> st.Command:
        source = await read_instance(self._context.store, rerun.rerun.sourceInstanceID)
        start = st.Command()
        start.CopyFrom(rerun)
        start.start.history.extend(history_to_rerun(source, rerun.rerun, rerun.instance_id))
        await self._context.payloads.restore(start)  # It will outlive its source.
        return start

    def _make_repeatable(self, command: st.Command) -> None:
        from_parent = command.terminate.HasField("only_from")
        if command.receipt or from_parent or command.WhichOneof("kind") in _HARMLESS_TO_REPEAT:
            return
        command.receipt = self._context.new_id()
        command.expires_at = after(self._context.clock.now(), receipts.COMMAND_LIFETIME)
