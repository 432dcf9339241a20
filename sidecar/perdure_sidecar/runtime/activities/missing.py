"""Finds another worker for an activity whose worker does not have its code."""

from dataclasses import dataclass
from functools import partial

from perdure.wire import state_pb2 as st
from perdure_sidecar.core import code, hand_overs, tasks
from perdure_sidecar.runtime.activities.driver import ActivityDriver
from perdure_sidecar.runtime.activities.hosts import ActivityHosts
from perdure_sidecar.runtime.activities.state import Run, Stage
from perdure_sidecar.runtime.context import Context
from perdure_sidecar.runtime.dispatch.dispatcher import Token
from perdure_sidecar.runtime.dispatch.pool import WorkerPool
from perdure_sidecar.runtime.instances.cache import InstanceCache
from perdure_sidecar.runtime.instances.stall_reports import StallReporter
from perdure_sidecar.runtime.peers import Peers


@dataclass(eq=False, repr=False)
class MissingActivities:
    """Keeps "not registered" out of history while any worker may have the activity.

    `LocalHandler` shows it each failure at the instance's owner. Once every connected worker has
    said so, the policy `onMissing` decides between recording the failure and stalling.
    """

    _context: Context
    _cache: InstanceCache
    _pool: WorkerPool
    _activities: ActivityDriver
    _hosts: ActivityHosts
    _peers: Peers
    _stall_reporter: StallReporter

    async def take(self, instance_id: str, result: st.Result) -> bool:
        """Returns whether the result has been dealt with, and so must not be recorded."""
        instance, key = await self._cache.read(instance_id), tasks.key_of(result)
        task = instance.ledger.activities.get(key) if instance else None
        del instance
        if task is None or not code.lacks_activity(result.response, task.name):
            return False
        name, nobody_has_it = task.name, not self._may_be_found(task.name)
        stalls = self._context.settings.policy.for_activity(name).on_missing == "stall"
        if nobody_has_it and not stalls:
            return False
        note = partial(hand_overs.note_missing, key=key, hold=nobody_has_it)
        await self._cache.change(instance_id, note)
        self._stall_reporter.warn_if_held_unawaited(instance_id, key)
        run = self._activities.runs_of(instance_id).get(key)
        if not self._context.owns(instance_id):
            return True  # The new owner's sweep starts it.
        if run and self._is_answered_by(run, result):
            if nobody_has_it and not self._may_be_found(name):  # One may have connected meanwhile.
                self._activities.resolved(instance_id, key)
            else:
                run.name = name
                self._activities.replace(run, at_once=self._pool.may_have_activity(name))
        return True

    def _may_be_found(self, name: str) -> bool:
        return self._pool.may_have_activity(name) or not self._peers.knows_every_worker

    def _is_answered_by(self, run: Run, result: st.Result) -> bool:
        """A result can arrive twice, and must not end a later attempt."""
        token = result.response.completionToken
        if run.stage is Stage.DELIVERING:
            return run.answer_token == token
        parsed = Token.parse(token)
        return parsed is not None and self._hosts.is_with(run, parsed.member_id)
