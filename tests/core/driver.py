"""Runs the core by hand: no loop, no workers, and a clock that moves only when told to."""

import json
import logging
from itertools import count

from dapr.ext.workflow._durabletask.internal import protos as sdk
from dapr.ext.workflow._durabletask.worker import _OrchestrationExecutor, _Registry

from perdure.instants import SECOND, after, to_timestamp
from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core import alarms, commands, deadlines, receipts, requests, sdks, stalls, turn
from perdure_sidecar.core.draft import Draft
from perdure_sidecar.core.messages import text
from perdure_sidecar.core.policy import Policy
from perdure_sidecar.core.records import Section, Status
from perdure_sidecar.core.restore import restore
from perdure_sidecar.stores.memory import MemoryStore

APP = "orders"
EPOCH = 1_800_000_000 * SECOND
_QUIET = logging.Logger("worker", logging.CRITICAL)


class Core:
    """Keeps each instance twice: as the commits left it in memory, and in a store."""

    def __init__(self, **policy):
        self.policy = Policy(APP, **policy)
        self.now = EPOCH
        self.instances = {}
        self.store = MemoryStore()
        self.writes = []
        self.accepted = {}
        self._ids = count()

    def __getitem__(self, instance_id):
        return self.instances.get(instance_id)

    def status(self, instance_id="w"):
        return self[instance_id].summary.status if self[instance_id] else Status.PURGED

    def kinds(self, instance_id="w"):
        return [event.WhichOneof("eventType") for event in self[instance_id].history.events()]

    def snapshot(self, instance_id):
        return _complete(self.store.load(instance_id, tuple(Section)))

    def restored(self, instance_id):
        snapshot = self.snapshot(instance_id)
        return snapshot and restore(snapshot)

    def draft(self, instance_id):
        draft = Draft(
            instance_id,
            self[instance_id],
            now=self.now,
            policy=self.policy,
            new_id=lambda: f"execution-{next(self._ids)}",
            accepted=self.accepted,
        )
        if deadlines.is_due(draft):
            deadlines.catch_up(draft)
        return draft

    def commit(self, draft):
        if draft.changed:
            self.instances[draft.id], write = draft.seal()
            _complete(self.store.commit(write))
            self.writes.append(write)

    def change(self, instance_id, decide):
        outcome = decide(draft := self.draft(instance_id))
        self.commit(draft)
        return outcome

    def apply(self, command, instance_id="w"):
        return self.change(instance_id, lambda draft: apply(draft, command))

    def with_receipt(self, command, key):
        command.receipt, command.expires_at = key, after(self.now, receipts.COMMAND_LIFETIME)
        return command

    def wait(self, seconds, instance_id="w"):
        self.now = after(self.now, seconds)
        self.change(instance_id, alarms.elapse)

    def prepare(self, instance_id="w", folded=None, receive_limit=sdks.PYTHON.receive_limit):
        return turn.prepare(self[instance_id], folded or {}, self.now, self.policy, receive_limit)

    def answer(self, *actions, to=None, instance_id="w", **fields):
        prepared = to or self.prepare(instance_id)
        response = pb.WorkflowResponse(actions=actions, **fields)
        return self.change(instance_id, lambda draft: conclude(draft, prepared, response))

    def replay(self, workflows, instance_id="w", to=None):
        """Has the stock SDK's executor take the next turn."""
        registry, prepared = _Registry(), to or self.prepare(instance_id)
        for workflow in workflows:
            registry.add_orchestrator(workflow)
        parts = requests.request_parts(self[instance_id], prepared, 0, sdks.PYTHON)
        item = sdk.WorkItem.FromString(requests.work_item(parts, ""))
        request = item.workflowRequest
        result = _OrchestrationExecutor(registry, _QUIET).execute(
            instance_id, request.pastEvents, request.newEvents
        )
        actions = [pb.WorkflowAction.FromString(a.SerializeToString()) for a in result.actions]
        return self.answer(*actions, to=prepared, instance_id=instance_id)

    def deliver(self, instance_id, *, hear_back=True):
        """Sends the oldest message in its outbox."""
        number, message = next(iter(self[instance_id].outbox.items()))
        sent = message.command()
        reply = self.apply(self.with_receipt(message.command(), sent.receipt), sent.instance_id)
        if hear_back:
            self.change(instance_id, lambda d: commands.settle_message(d, number, sent, reply))
        return reply


def apply(draft, command):
    return commands.apply(draft, command, commands.Descendants(draft.execution_id, None))


def conclude(draft, prepared, response):
    if stall := stalls.in_answer(draft, prepared, response):
        stalls.record(draft, prepared, stall)
        return stall
    return turn.finish(draft, prepared, response)


def _complete(coroutine):
    """The memory store only ever yields to the loop, so it needs none."""
    try:
        while True:
            coroutine.send(None)
    except StopIteration as finished:
        return finished.value


# ---- Commands


def start(name="flow", plan=None, at=None, unique=False):
    event = pb.ExecutionStartedEvent(name=name, input=text(json.dumps(plan)))
    if at:
        event.scheduledStartTimestamp.CopyFrom(to_timestamp(at))
    return st.Command(start=st.Start(event=event, unique=unique))


def event(name="approve", payload="yes"):
    return st.Command(event=pb.EventRaisedEvent(name=name, input=text(json.dumps(payload))))


def result(key, value="done", failed=False):
    response = pb.ActivityResponse(taskId=key[1], result=text(json.dumps(value)))
    if failed:
        response.failureDetails.errorType = "Broken"
    return st.Command(result=st.Result(execution_id=key[0], response=response))


def terminate(recurse=True):
    return st.Command(terminate=st.Terminate(event=pb.ExecutionTerminatedEvent(recurse=recurse)))


def suspend():
    return st.Command(suspend=pb.ExecutionSuspendedEvent())


def resume():
    return st.Command(resume=pb.ExecutionResumedEvent())


def purge(force=False):
    return st.Command(purge=st.Purge(force=force))


# ---- Actions


def activity(action_id, app="", scope=0):
    action = pb.WorkflowAction(id=action_id)
    action.scheduleTask.name = "work"
    if scope:
        action.scheduleTask.historyPropagationScope = scope
    if app:
        action.router.targetAppNamespace = action.router.targetAppID = app
    return action


def timer(action_id, at, event_name=None):
    action = pb.WorkflowAction(id=action_id)
    action.createTimer.fireAt.CopyFrom(to_timestamp(at))
    if event_name:
        action.createTimer.externalEvent.name = event_name
    return action


def child(action_id, instance_id, detached=False):
    action = pb.WorkflowAction(id=action_id)
    body = action.createDetachedWorkflow if detached else action.createChildWorkflow
    body.instanceId, body.name = instance_id, "flow"
    return action


def finish(status="COMPLETED"):
    action = pb.WorkflowAction(id=1000)
    action.completeWorkflow.workflowStatus = pb.OrchestrationStatus.Value(
        f"ORCHESTRATION_STATUS_{status}"
    )
    return action
