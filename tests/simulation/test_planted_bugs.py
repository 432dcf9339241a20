"""A simulation that finds nothing proves nothing, so each of these bugs has to be found."""

import asyncio
from contextlib import suppress
from dataclasses import replace

import pytest

from perdure.tasks import Tasks
from perdure.wire import state_pb2 as st
from perdure_scheduler.limits.accounts import Account
from perdure_sidecar.core import (
    blobs,
    code,
    commands,
    deadlines,
    executions,
    order,
    receipts,
    schedules,
    tasks,
)
from perdure_sidecar.core.draft import Draft
from perdure_sidecar.core.errors import WorkflowError
from perdure_sidecar.core.ledger import TaskKey
from perdure_sidecar.runtime.commands.handler import LocalHandler
from perdure_sidecar.runtime.dispatch.rates import TokenBucket
from perdure_sidecar.runtime.instances.cache import InstanceCache
from perdure_sidecar.runtime.reconcile.sweep import Sweep
from perdure_sidecar.runtime.slots.allocator import SlotAllocator
from perdure_sidecar.stores.memory import MemoryStore
from tests.simulation.scenario import Shape, simulate

pytestmark = pytest.mark.slow


def acknowledge_before_commit(patch):
    perform = LocalHandler.perform

    async def hasty(self, command):
        if not command.HasField("event"):
            return await perform(self, command)
        self._context.tasks.spawn(perform(self, command), "event")
        await asyncio.sleep(0)
        return st.Reply()

    patch(LocalHandler, "perform", hasty)
    return "acknowledged before it was stored"


def no_fence(patch):
    commit = MemoryStore.commit

    async def blind(self, write):
        stored = self._summaries.get(write.instance_id)
        if write.expected and stored:
            write = replace(write, expected=stored.fence)
        await commit(self, write)

    patch(MemoryStore, "commit", blind)
    return "a write passed its fence"


def no_execution_check(patch):
    record = tasks.record_result

    def by_id_alone(draft, result):
        current = TaskKey(draft.execution_id, result.response.taskId)
        record(draft, result)
        if current in draft.ledger.activities:
            record(draft, st.Result(execution_id=draft.execution_id, response=result.response))

    patch("perdure_sidecar.core.commands.record_result", by_id_alone)
    return "got 'straggler"


def no_receipts(patch):
    patch(receipts, "earlier_reply", lambda draft, command: None)
    return "were acknowledged"


def start_runs_without_receipts(patch):
    patch(schedules, "origin_key", lambda *_: "")
    return "schedule overwritten: a "


def forget_missed_times(patch):
    patch(schedules, "MAX_CATCH_UP", 1)
    return "started no run"


def no_sweep(patch):
    patch(Sweep, "start", lambda self: None)
    return "no progress"


def forget_unawaited_activities(patch):
    patch(executions, "keep_stragglers", lambda draft: None)
    return "never ran"


def forget_permits_in_use(patch):
    record_usage = Account.record_usage

    def trusting(self, usage):
        for use in usage.uses:
            use.in_flight = 0
        record_usage(self, usage)

    patch(Account, "record_usage", trusting)
    return "over its limit"


def begin_with_a_burst(patch):
    allow = TokenBucket.allow

    def filled(self, rate, permits, **lease):
        self._tokens += max(0, permits - self.permits)
        allow(self, rate, permits, **lease)

    patch(TokenBucket, "allow", filled)
    return "passed its rate"


def commit_before_blob(patch):
    async def hasty(self, draft):
        self._context.tasks.spawn(later(self._context.payloads.store(draft.uploads)), "blobs")

    async def later(storing):
        with suppress(WorkflowError):
            await storing

    patch(InstanceCache, "_upload", hasty)
    return "is missing at its commit"


def delete_what_outlives_its_execution(patch):
    def by_prefix(draft):
        if draft.base and draft.execution_id != draft.base.execution_id:
            draft.send(blobs.discard(blobs.of_instance(draft.base).values()))

    patch(Draft, "_settle_blobs", by_prefix)
    return "is missing: it was deleted"


def ignore_failed_loops(patch):
    patch(Tasks, "spawn_critical", Tasks.spawn)
    return "no progress"


def acknowledge_unknown_commands(patch):
    patch(commands, "_NEED_AN_INSTANCE", (*commands._NEED_AN_INSTANCE, None))
    return "an unknown command was answered"


def fold_behind_the_inbox(patch):
    def unmerged(instance, folded):
        return order._read([*instance.inbox.items(), *folded.items()])

    patch(order, "_merged", unmerged)
    return "went ahead of the result of task"


def fire_timers_only_by_reminder(patch):
    patch(deadlines, "is_due", lambda draft: False)
    return "went ahead of timer"


def record_missing_activities(patch):
    patch(code, "lacks_activity", lambda response, name: False)
    return "was not registered"


def forget_who_holds_slots(patch):
    read = SlotAllocator._read

    async def forgetful(self):
        await read(self)
        self.holders.clear()
        return [], [], []

    patch(SlotAllocator, "_read", forgetful)
    return "over maxRunning"


# Only to save time: each is also found with the faults left to the seed.
ALONE = {"sidecars": 1, "schedulers": 0, "two_apps": False}
WHERE = {
    forget_who_holds_slots: ALONE | {"max_running": 1, "sweep_interval": 1},
    ignore_failed_loops: ALONE | {"kinds": ("raise_at_awaits",), "gate": "off"},
    acknowledge_unknown_commands: ALONE | {"kinds": ("send_unknown_command",)},
    acknowledge_before_commit: ALONE,
    no_execution_check: ALONE,
    no_sweep: ALONE,
    start_runs_without_receipts: ALONE
    | {"kinds": ("flaky_storage",), "schedules": ("overwritten",)},
    forget_missed_times: ALONE | {"kinds": ("crash_sidecar",), "schedules": ("overwritten",)},
    record_missing_activities: ALONE | {"weather": "bad workers", "kinds": ("drop_code",)},
    fold_behind_the_inbox: ALONE | {"kinds": ("slow_turns",), "gate": "on"},
    fire_timers_only_by_reminder: {"kinds": ("crash_all_schedulers",), "gate": "on"},
    forget_unawaited_activities: ALONE,
    no_receipts: {"kinds": ("garble_messages",)},
    no_fence: {"kinds": ("pause", "flaky_storage")},
    forget_permits_in_use: {"limit": 2},
    begin_with_a_burst: {"rate": (4, 1), "two_apps": False},
    commit_before_blob: ALONE | {"offload_from": 1},
    delete_what_outlives_its_execution: ALONE | {"offload_from": 1},
}


@pytest.mark.parametrize(
    "plant",
    [
        acknowledge_before_commit,
        no_fence,
        no_execution_check,
        no_receipts,
        no_sweep,
        start_runs_without_receipts,
        forget_missed_times,
        forget_unawaited_activities,
        forget_permits_in_use,
        begin_with_a_burst,
        commit_before_blob,
        delete_what_outlives_its_execution,
        ignore_failed_loops,
        acknowledge_unknown_commands,
        fold_behind_the_inbox,
        fire_timers_only_by_reminder,
        record_missing_activities,
        forget_who_holds_slots,
    ],
)
def test_the_simulation_finds(plant, monkeypatch):
    symptom = plant(monkeypatch.setattr)
    conditions = {"sidecars": 3, "schedulers": 1, "weather": "storm", "offload_from": None}
    conditions |= {"max_running": None, "rate": None, "schedules": (), "signing": False}
    conditions |= WHERE.get(plant, {})
    for seed in range(60):
        shape = Shape.of(seed)._replace(**conditions)
        found = simulate(seed, shape).violations
        if any(symptom in violation for violation in found):
            return
    pytest.fail("No seed found it.")
