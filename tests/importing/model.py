"""Writes the instances that the dumps lack, and runs them on the core once they are imported.

`Daprd` takes turns with the stock SDK in the order that daprd does: it sends a turn's work, and
then commits the turn, unless it is told to stop in between.
"""

import asyncio
import json
import logging
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field, replace
from types import SimpleNamespace

from dapr.ext.workflow._durabletask.internal import protos as sdk
from dapr.ext.workflow._durabletask.worker import _OrchestrationExecutor, _Registry
from google.protobuf.wrappers_pb2 import StringValue

from perdure.instants import SECOND, from_timestamp
from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core import alarms
from perdure_sidecar.core.actions import EVENT_OF_ACTION
from perdure_sidecar.core.errors import Unavailable
from perdure_sidecar.core.messages import copy_fields, new_event, text
from perdure_sidecar.core.view import view
from tests.core import driver
from tests.core.driver import APP, EPOCH, Core
from tests.importing.dapr_stores import key
from tests.importing.running import run_import

_QUIET = logging.Logger("worker", logging.CRITICAL)


@dataclass
class Stored:
    app_id: str
    generation: int = 1
    history: list = field(default_factory=list)
    inbox: list = field(default_factory=list)
    extra: dict = field(default_factory=dict)
    """Further rows, or None for one that is missing, by the end of the key."""

    @property
    def started(self):
        events = (*self.history, *self.inbox)
        return next(e.executionStarted for e in events if e.HasField("executionStarted"))

    @property
    def ended(self):
        return any(event.HasField("executionCompleted") for event in self.history)


class Daprd:
    """Up to 1.17, `names_executions` is false: a child does not know its parent's execution."""

    def __init__(self, workflows, names_executions=True):
        self.instances, self.running, self.timers = {}, [], []
        self.workflows, self.names_executions = workflows, names_executions
        self.now = EPOCH - 3600 * SECOND

    def __getitem__(self, instance_id):
        return self.instances[instance_id]

    def event(self, event_id=-1, **body):
        self.now += 1000
        event = new_event(self.now, event_id)
        event.MergeFrom(pb.HistoryEvent(**body))
        return event

    def start(self, instance_id, name, value=None, app_id=APP, parent=None):
        identity = pb.WorkflowInstance(instanceId=instance_id, executionId=text(f"e{self.now}"))
        started = pb.ExecutionStartedEvent(
            name=name,
            input=text(json.dumps(value)),
            workflowInstance=identity,
            parentInstance=parent,
        )
        earlier = self.instances.get(instance_id)
        self.instances[instance_id] = Stored(app_id, earlier.generation + 1 if earlier else 1)
        self.post(instance_id, executionStarted=started, router={"sourceAppID": app_id})

    def post(self, instance_id, **body):
        self[instance_id].inbox.append(self.event(**body))

    def raise_event(self, instance_id, value, name="go"):
        self.post(instance_id, eventRaised={"name": name, "input": text(json.dumps(value))})

    def finish_activity(self):
        instance_id, scheduled = self.running.pop(0)
        result = {"taskScheduledId": scheduled.eventId, "result": scheduled.taskScheduled.input}
        self.post(instance_id, taskCompleted=result)

    def fire_timer(self):
        instance_id, created = self.timers.pop(0)
        fired = {"timerId": created.eventId, "fireAt": created.timerCreated.fireAt}
        self.post(instance_id, timerFired=fired)

    def turn(self, instance_id, commit=True, unreachable=""):
        stored, registry = self[instance_id], _Registry()
        news = [self.event(workflowStarted={}), *stored.inbox]
        for workflow in self.workflows:
            registry.add_orchestrator(workflow)
        past, new = (
            [sdk.HistoryEvent.FromString(e.SerializeToString()) for e in events]
            for events in (stored.history, news)
        )
        answer = _OrchestrationExecutor(registry, _QUIET).execute(instance_id, past, new)
        actions = [pb.WorkflowAction.FromString(a.SerializeToString()) for a in answer.actions]
        sent = [a for a in actions if not unreachable or a.router.targetAppID != unreachable]
        news += [self._perform(instance_id, action) for action in sent]
        if commit:
            stored.history += news
            stored.inbox = stored.inbox if unreachable else []

    def _perform(self, instance_id, action):
        stored, kind = self[instance_id], action.WhichOneof("workflowActionType")
        event = self.event(action.id, router={"sourceAppID": stored.app_id})
        copy_fields(action.router, event.router, "targetAppID")
        body = getattr(event, EVENT_OF_ACTION.get(kind, "executionCompleted"))
        copy_fields(getattr(action, kind), body, *body.DESCRIPTOR.fields_by_name)
        if kind == "scheduleTask":
            self.running.append((instance_id, event))
        elif kind == "createTimer" and from_timestamp(body.fireAt) < EPOCH:
            self.timers.append((instance_id, event))
        elif kind == "createChildWorkflow":
            self._start_child(instance_id, event)
        elif kind == "completeWorkflow" and stored.started.HasField("parentInstance"):
            parent = stored.started.parentInstance
            result = {"taskScheduledId": parent.taskScheduledId, "result": body.result}
            self.post(parent.workflowInstance.instanceId, childWorkflowInstanceCompleted=result)
        return event

    def _start_child(self, parent_id, event):
        stored, child = self[parent_id], event.childWorkflowInstanceCreated
        if child.instanceId in self.instances and not self[child.instanceId].ended:
            return
        parent = pb.ParentInstanceInfo(taskScheduledId=event.eventId, appID=stored.app_id)
        parent.workflowInstance.instanceId = parent_id
        if self.names_executions:
            parent.workflowInstance.MergeFrom(stored.started.workflowInstance)
        value = json.loads(child.input.value or "null")
        app_id = event.router.targetAppID or stored.app_id
        self.start(child.instanceId, child.name, value, app_id, parent)

    def rows(self):
        for instance_id, stored in self.instances.items():
            metadata = st.DaprMetadata(
                inbox_length=len(stored.inbox),
                history_length=len(stored.history),
                generation=stored.generation,
            )
            messages = {"metadata": metadata, "customStatus": StringValue()}
            messages |= {f"history-{n:06d}": event for n, event in enumerate(stored.history)}
            messages |= {f"inbox-{n:06d}": event for n, event in enumerate(stored.inbox)}
            values = {leaf: message.SerializeToString() for leaf, message in messages.items()}
            for leaf, value in (values | stored.extra).items():
                yield key(instance_id, leaf, stored.app_id), value


class Perdure(Core):
    """Holds every app's instances, so their ids must differ. An activity returns its input."""

    def __init__(self, daprd, source, **policy):
        super().__init__(**policy)
        self.daprd, self.source, self.ran = daprd, source, Counter()
        self._policy, self._apps = self.policy, {}

    def take_over(self, *app_ids):
        """Imports these apps, or all. Returns the last tally, and the problems."""
        self.source.put(dict(self.daprd.rows()))
        self._apps |= {i: stored.app_id for i, stored in self.daprd.instances.items()}
        clock, problems = SimpleNamespace(now=lambda: self.now), {}
        for app_id in app_ids or sorted(set(self._apps.values())):
            policy = replace(self._policy, app_id=app_id)
            run = run_import(self.source.component(), self.store, policy=policy, clock=clock)
            tally, more = asyncio.run(run)
            problems |= more
        self.instances |= {instance_id: self.restored(instance_id) for instance_id in self._apps}
        return tally, problems

    def draft(self, instance_id):
        self.policy = replace(self._policy, app_id=self._apps.get(instance_id, APP))
        return super().draft(instance_id)

    def settle(self, only=None):
        """Does all that is owed, by every instance or by one."""
        for _ in range(200):
            if not any(self.step(i) for i in ([only] if only else list(self.instances))):
                return
        raise AssertionError("it never comes to rest")

    def step(self, instance_id):
        """Does one thing that the stored state owes, and returns whether there was one."""
        instance = self.instances[instance_id] = self.restored(instance_id)
        if instance is None:
            return False
        if instance.owed.messages:
            first = next(iter(instance.outbox.values()))
            self._apps.setdefault(first.instance_id, first.app_id)
            with suppress(Unavailable):
                self.deliver(instance_id)
                return True
        if instance.owed.turn:
            self.replay(self.daprd.workflows, instance_id)
        elif instance.owed.activities:
            task_key, task = next(iter(instance.owed.activities.items()))
            value = json.loads(pb.HistoryEvent.FromString(task.scheduled).taskScheduled.input.value)
            self.ran[value] += 1
            self.apply(driver.result(task_key, value), instance_id)
        elif instance.owed.alarm and instance.owed.alarm.at <= self.now:
            self.change(instance_id, alarms.elapse)
        else:
            return False
        return True

    def state(self, instance_id="w"):
        return view(self[instance_id].summary, self[instance_id].details)

    def output(self, instance_id="w"):
        state = self.state(instance_id)
        assert state.workflowStatus == pb.ORCHESTRATION_STATUS_COMPLETED, state
        return json.loads(state.output.value)
