"""Takes workers' answers, and passes each to the turn or the activity that it is for."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core import code, intake, limits
from perdure_sidecar.runtime.activities.driver import ActivityDriver
from perdure_sidecar.runtime.activities.work import ActivityWork
from perdure_sidecar.runtime.context import Context
from perdure_sidecar.runtime.dispatch.batching import CompletionBatcher
from perdure_sidecar.runtime.dispatch.dispatcher import Dispatcher, Token
from perdure_sidecar.runtime.dispatch.hosted import HostedTurn
from perdure_sidecar.runtime.dispatch.large_answers import LARGE_BYTES
from perdure_sidecar.runtime.dispatch.workers import Work
from perdure_sidecar.runtime.peers import Peers
from perdure_sidecar.runtime.turns.driver import TurnDriver
from perdure_sidecar.runtime.turns.work import TurnWork


@dataclass(eq=False, repr=False)
class Completions:
    """Where a worker's completion call enters the runtime. `Engine` calls it.

    It frees the worker's slot and returns without waiting for a commit, since holding the call
    would starve the worker. From then on this sidecar retries until the outcome is stored.
    """

    _context: Context
    _dispatcher: Dispatcher
    _batcher: CompletionBatcher
    _turns: TurnDriver
    _activities: ActivityDriver
    _peers: Peers

    def turn_answered(self, response: pb.WorkflowResponse, peer: str) -> Awaitable[None] | None:
        """What it returns has to be awaited. That is rare: the answer is large, or is not for
        open work."""
        intake.trim_answer(response)
        work = self._dispatcher.answered(
            response.completionToken, peer, (response.instanceId, None)
        )
        if work:
            self._note_code(work, code.lacks_workflow(response, work.name))
        if isinstance(work, HostedTurn):
            work.answered(response)
        elif isinstance(work, TurnWork):
            self._batcher.turn_took(self._context.clock.monotonic() - work.queued_at)
            self._batcher.add(partial(self._guarded, work, partial(work.answered, response)))
        else:
            return self._other_turn(response, peer)
        return self._pace(response)

    def activity_answered(self, response: pb.ActivityResponse, peer: str) -> Awaitable[None] | None:
        if response.HasField("failureDetails"):
            limits.cut_failure(response.failureDetails)
        key = response.instanceId, response.taskId
        work = self._dispatcher.answered(response.completionToken, peer, key)
        if isinstance(work, ActivityWork):
            self._note_code(work, code.lacks_activity(response, work.name))
            self._batcher.add(
                partial(self._guarded, work, partial(self._take_outcome, work, response))
            )
            return self._pace(response)
        return self._other_activity(response)

    def _pace(self, response: pb.WorkflowResponse | pb.ActivityResponse) -> Awaitable[None] | None:
        if response.ByteSize() < LARGE_BYTES:
            return None
        self._batcher.flush()
        return self._dispatcher.large_answers.room()

    async def _other_turn(self, response: pb.WorkflowResponse, peer: str) -> None:
        if not await self._relay("workflow", response):
            self._turns.answered_late(response, peer)

    async def _other_activity(self, response: pb.ActivityResponse) -> None:
        intake.admit(response)  # Nothing here has asked for it, so its names may be anything.
        if not await self._relay("activity", response):
            token = Token.parse(response.completionToken)
            if token and token.execution_id and response.instanceId:
                self._activities.answered(token.execution_id, response)

    def _note_code(self, work: Work, is_missing: bool) -> None:
        names = work.worker.missing_for(work) if work.worker else None
        if names is not None and (is_missing or names.names) and is_missing != (work.name in names):
            names.note(work.name, is_missing)
            self._peers.load_changed()

    def _take_outcome(self, work: ActivityWork, response: pb.ActivityResponse) -> None:
        if work.given_up:
            return
        work.count("failed" if response.HasField("failureDetails") else "success")
        response.taskId, response.completionToken = work.run.key.task_id, work.token
        self._activities.answered(work.run.key.execution_id, response)

    def _guarded(self, work: Work, take: Callable[[], None]) -> None:
        """If one answer cannot be used, its work is retried and the rest of its batch goes on."""
        try:
            take()
        except Exception as error:
            self._context.log.report("a worker's answer cannot be used", error, work.instance_id)
            work.lost()

    async def _relay(self, kind: str, answer: pb.WorkflowResponse | pb.ActivityResponse) -> bool:
        """Behind a load balancer, a worker may answer a sidecar other than the one that asked."""
        token = Token.parse(answer.completionToken)
        if token is None or token.member_id == self._context.member_id:
            return False
        if relayed := await self._peers.relay(token.member_id, answer):
            self._context.metrics.routes.add(kind, "complete_actor")
        return relayed
