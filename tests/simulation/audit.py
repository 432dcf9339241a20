"""Reads every commit as the store applies it, and checks what must always be true.

It shares no code with the runtime's own reading of an instance.
"""

import asyncio
import json
import re
import zlib
from dataclasses import dataclass, field

from perdure.instants import from_timestamp
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core.records import TERMINAL, Section, Status
from perdure_sidecar.stores.memory import MemoryStore
from tests.simulation.blobs import AuditedTarget, keys_in
from tests.simulation.order import Order

_ASKS = {
    "taskScheduled": "task",
    "timerCreated": "timer",
    "childWorkflowInstanceCreated": "child",
    "detachedWorkflowInstanceCreated": "detached",
}
_ANSWERS = {
    "taskCompleted": ("task", "taskScheduledId"),
    "taskFailed": ("task", "taskScheduledId"),
    "timerFired": ("timer", "timerId"),
    "childWorkflowInstanceCompleted": ("child", "taskScheduledId"),
    "childWorkflowInstanceFailed": ("child", "taskScheduledId"),
}


@dataclass
class Execution:
    instance_id: str
    execution_id: str
    history: list = field(default_factory=list)
    asked: set = field(default_factory=set)
    answered: set = field(default_factory=set)
    stored_answers: set = field(default_factory=set)
    """In history or in the inbox."""
    status: Status = Status.PENDING
    output: object = None


class Audit:
    def __init__(self):
        self.violations = []
        self.trace = 0
        """A checksum of everything that happened, to show that a seed replays."""
        self.order = Order(self)

    def check(self, holds, what):
        if not holds:
            self.violations.append(f"at {asyncio.get_running_loop().time():.3f} s: {what}")

    def note(self, *facts):
        line = repr((asyncio.get_running_loop().time(), facts))
        self.trace = zlib.crc32(line.encode(), self.trace)


class AuditedStore(MemoryStore):
    def __init__(self, identity, audit):
        super().__init__(identity)
        self._audit = audit
        self.rows = {}
        self.executions = {}
        self.runs = {}
        """By instance id, a list of executions for each time that it was started."""
        self.events = {}
        """By instance id, the payload of every event that was ever stored."""
        self.commits = 0
        self._inbox = {}
        self.target = AuditedTarget(audit, self.referenced_blobs)

    def last(self, instance_id):
        runs = self.runs.get(instance_id)
        return runs[-1][-1] if runs else None

    def is_intact(self, instance_id):
        return self._summaries[instance_id] == self.rows[instance_id]

    def has_outcome(self, execution_id, task_id):
        execution = self.executions.get(execution_id)
        return execution is not None and ("task", task_id) in execution.stored_answers

    def referenced_blobs(self):
        sections = (section for entries in self._entries.values() for section in entries.values())
        return set(keys_in(b"".join(data for section in sections for data in section.values())))

    def unsettled(self):
        """Rows that still owe something, other than their own expiry."""
        return [
            row
            for row in self.rows.values()
            if (row.status not in TERMINAL and row.status != Status.PURGED)
            or row.needs_worker
            or self._entries[row.instance_id].get(Section.OUTBOX)
        ]

    async def commit(self, write):
        await super().commit(write)
        self.commits += 1
        self._audit.note(write.instance_id, write.summary and write.summary.fence)
        before = self.rows.pop(write.instance_id, None)
        self._check((before and before.fence) == write.expected, write, "a write passed its fence")
        for key in (key for _, _, data in write.put for key in keys_in(data)):
            self._check(key in self.target.blobs, write, f"the blob {key} is missing at its commit")
            owner = re.sub("_(..)", lambda escaped: chr(int(escaped[1], 16)), key.split("/")[-3])
            self._check(owner == write.instance_id, write, f"it depends on another's blob, {key}")
        if write.summary:
            self.rows[write.instance_id] = write.summary
        if write.summary and write.summary.status != Status.PURGED:
            self._follow(self._execution_of(write, before), write)

    def _check(self, holds, write, what):
        self._audit.check(holds, f"{write.instance_id}: {what}")

    def _execution_of(self, write, before):
        row = write.summary
        if row.execution_id not in self.executions:
            execution = self.executions[row.execution_id] = Execution(*row[:2])
            runs = self.runs.setdefault(row.instance_id, [])
            if before is None or before.status in TERMINAL or before.status == Status.PURGED:
                runs.append([])
            runs[-1].append(execution)
        return self.executions[row.execution_id]

    def _follow(self, execution, write):
        self._audit.order.committed(execution, write)
        removed = {self._inbox.pop((write.instance_id, key), None) for key in write.remove}
        for section, number, data in write.put:
            if section == Section.INBOX:
                self._inbox[write.instance_id, (section, number)] = data
                event = self.target.restored(pb.HistoryEvent.FromString(data))
                self._stored(execution, event, write, again=data in removed)
                self._audit.order.stored(execution, event)
            elif section == Section.HISTORY:
                self._check(number == len(execution.history), write, "history has a gap or overlap")
                self._check(execution.status not in TERMINAL, write, "history grew after its end")
                for event in pb.WorkflowRequest.FromString(data).pastEvents:
                    self._append(execution, self.target.restored(event), write)
        execution.status = write.summary.status

    def _stored(self, execution, event, write, again):
        kind = event.WhichOneof("eventType")
        if kind == "eventRaised":
            self.events.setdefault(execution.instance_id, set()).add(event.eventRaised.input.value)
        elif kind in _ANSWERS:
            step = _step(event, kind)
            self._check(again or step not in execution.stored_answers, write, f"{step} twice")
            execution.stored_answers.add(step)

    def _append(self, execution, event, write):
        execution.history.append(event)
        self._audit.order.appended(execution, event)
        self._stored(execution, event, write, again=True)
        kind = event.WhichOneof("eventType")
        if kind in _ASKS:
            step = _ASKS[kind], event.eventId
            self._check(step not in execution.asked, write, f"{step} was scheduled twice")
            execution.asked.add(step)
        elif kind in _ANSWERS:
            step = _step(event, kind)
            self._check(step in execution.asked, write, f"{step} was never scheduled")
            self._check(step not in execution.answered, write, f"{step} has two outcomes")
            execution.answered.add(step)
        if kind == "timerFired":
            early = from_timestamp(event.timestamp) < from_timestamp(event.timerFired.fireAt)
            self._check(not early, write, "a timer fired early")
        elif kind == "executionCompleted":
            ended = event.executionCompleted
            execution.output = json.loads(ended.result.value or "null")
            if ended.HasField("failureDetails"):
                execution.output = ended.failureDetails.errorMessage


def _step(event, kind):
    step, id_field = _ANSWERS[kind]
    return step, getattr(getattr(event, kind), id_field)
