"""Performs each kind of command on an instance that this sidecar owns."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb
from perdure.wire.deliveries_pb2 import HandOver
from perdure_sidecar.core import commands, hand_overs, tasks
from perdure_sidecar.core.commands import Descendants
from perdure_sidecar.core.envelopes import may_hold_one
from perdure_sidecar.core.errors import (
    AlreadyExists,
    InvalidRequest,
    PayloadCorrupt,
    PayloadUnavailable,
)
from perdure_sidecar.core.ledger import TaskKey
from perdure_sidecar.core.messages import copy_fields
from perdure_sidecar.core.receipts import refusal_reply
from perdure_sidecar.core.stalls import unavailable
from perdure_sidecar.runtime.activities.driver import ActivityDriver
from perdure_sidecar.runtime.activities.missing import MissingActivities
from perdure_sidecar.runtime.commands.explain import Explainer
from perdure_sidecar.runtime.commands.repairs import Repairs
from perdure_sidecar.runtime.commands.reruns import as_start
from perdure_sidecar.runtime.commands.trees import read_tree
from perdure_sidecar.runtime.context import Context
from perdure_sidecar.runtime.instances.cache import InstanceCache
from perdure_sidecar.runtime.instances.long_polls import Waits
from perdure_sidecar.runtime.instances.reads import read_state
from perdure_sidecar.runtime.instances.stall_reports import StallReporter
from perdure_sidecar.runtime.reconcile.reconciler import Reconciler
from perdure_sidecar.runtime.router import Router
from perdure_sidecar.runtime.slots.service import Slots
from perdure_sidecar.runtime.turns.driver import TurnDriver


@dataclass(eq=False, repr=False)
class LocalHandler:
    """Gathers what a command needs, has the core decide it, and replies once that is committed.

    An activity's result is first offered to the instance's next turn, and goes to the inbox if no
    turn takes it. `Engine.perform` is its only caller.
    """

    _context: Context
    _cache: InstanceCache
    _router: Router
    _turns: TurnDriver
    _activities: ActivityDriver
    _waits: Waits
    _stall_reporter: StallReporter
    _reconciler: Reconciler
    _explainer: Explainer
    _missing: MissingActivities
    _repairs: Repairs
    _slots: Slots

    async def perform(self, command: st.Command) -> st.Reply:
        instance_id = command.instance_id
        match command.WhichOneof("kind"):
            case "result":
                await self._take_result(command)
            case "wait":
                return await self._restored(await self._waits.wait(instance_id, command.wait))
            case "read":
                state = await read_state(self._context.store, instance_id, command.read.payloads)
                return (
                    st.Reply(state=state) if command.read.envelopes else await self._restored(state)
                )
            case "explain":
                return st.Reply(explanation=await self._explainer.explain(instance_id))
            case "tree":
                return st.Reply(tree=await self._read_tree(command))
            case "rerun":
                return await self._apply(await as_start(self._context, self._router, command))
            case "reconcile":
                self._reconciler.request_reconcile(instance_id)
            case "hand_over":
                return await self._note_hand_over(instance_id, command.hand_over)
            case "slots":
                return self._slots.take(instance_id, command.slots)
            case "retry":
                return await self._repairs.retry(command)
            case "resolve":
                return await self._repairs.resolve(command)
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

    async def _note_hand_over(self, instance_id: str, hand_over: HandOver) -> st.Reply:
        note = partial(hand_overs.note_activity, hand_over=hand_over)
        if await self._cache.change(instance_id, note):
            return st.Reply()
        key = TaskKey(hand_over.execution_id, hand_over.task_id)
        self._stall_reporter.warn_if_held_unawaited(instance_id, key)
        return refusal_reply(InvalidRequest("The activity is not to be run now."))

    async def _take_result(self, command: st.Command) -> None:
        context, instance_id, result = self._context, command.instance_id, command.result
        key, failed = tasks.key_of(result), result.response.HasField("failureDetails")
        self._cache.accept(instance_id, key, result)
        try:
            is_missing = failed and await self._missing.take(instance_id, result)
            may_fold = not is_missing and context.settings.fast_path and context.owns(instance_id)
            if not (is_missing or (may_fold and await self._turns.fold(instance_id, key, result))):
                moved = may_fold and not context.owns(instance_id)
                await (self._router.send if moved else self._store_result)(command)
        except BaseException as error:
            self._cache.settled(instance_id, key, stored=False)
            if isinstance(error, PayloadUnavailable):
                step = self._stall_reporter.step_of(instance_id, key)
                await self._stall_reporter.report(step, unavailable(error))
            raise
        self._cache.settled(instance_id, key, stored=True)
        if not is_missing:
            self._activities.resolved(instance_id, key)

    async def _store_result(self, command: st.Command) -> None:
        await self._apply(command)
        stored = self._cache.peek(command.instance_id)
        if stored and tasks.key_of(command.result) in stored.owed.activities:
            # It found the inbox full, and a turn in the same commit has made room again.
            self._reconciler.request_reconcile(command.instance_id)

    async def _apply(self, command: st.Command, below: Descendants | None = None) -> st.Reply:
        reply = await self._cache.change(
            command.instance_id,
            lambda draft: commands.apply(draft, command, below),
            expects_absent=(is_start := command.HasField("start")),
            items=len(command.start.history) if is_start else 0,
        )
        if reply is not None:
            if reply.error == AlreadyExists.__name__:
                self._context.metrics.duplicate_starts.add()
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
        return await read_tree(self._context, command, partial(self._router.send, timeout=0))
