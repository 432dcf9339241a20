"""Steady work for one app while its sidecars are replaced, and the audit of that work.

No call is repeated and none may fail, so whatever is missing or doubled is Perdure's doing.
"""

import itertools
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from datetime import timedelta

from tests.compatibility.workers import sdk_worker
from tests.support.cluster import await_even_placement
from tests.support.deployment import Deployment
from tests.support.hub import Hub, kinds, only
from tests.support.waiting import eventually

CALLERS = 2
LEDGERS = [f"ledger-{number}" for number in range(6)]
"""Workflows that live through every replacement, so that both versions write their histories."""


def add_one(ctx, number):
    return (yield ctx.call_activity("increment", input=number))


def order(ctx, number):
    number = yield ctx.call_activity("increment", input=number)
    yield ctx.create_timer(timedelta(milliseconds=300))
    number += yield ctx.wait_for_external_event("add")
    child_id = f"{ctx.instance_id}-child"
    return (yield ctx.call_child_workflow("add_one", input=number, instance_id=child_id))


def ledger(ctx, _):
    entries = []
    while (number := (yield ctx.wait_for_external_event("entry"))) != "end":
        yield ctx.create_timer(timedelta(milliseconds=300))
        entries.append((yield ctx.call_activity("increment", input=number)))
    return entries


class Load(ExitStack):
    """Gives each sidecar a worker, and takes turns among the sidecars for every call."""

    def __init__(self, sidecars):
        super().__init__()
        self.sidecars = sidecars
        self._lock = threading.Lock()
        self._withdrawn, self._open_calls = None, Counter()
        self._hubs = {each: self.enter_context(Hub(each.grpc_address)) for each in sidecars}
        self._rotation = itertools.cycle(sidecars)
        self._numbers = itertools.count(1)
        self._stopping = threading.Event()
        self._started, self._finished, self._entries, self._runs = [], [], [], []
        self._callers = []

    def start(self):
        for sidecar in self.sidecars:
            activities = {"increment": self._increment}
            self.enter_context(sdk_worker(sidecar, (add_one, order, ledger), activities))
        await_even_placement(self.sidecars)
        for instance_id in LEDGERS:
            self._call("start", "ledger", None, instance_id)
        threads = self.enter_context(ThreadPoolExecutor(CALLERS))
        self.callback(self._stopping.set)
        self._callers = [threads.submit(self._place_orders) for _ in range(CALLERS)]

    @contextmanager
    def without(self, sidecar):
        """Sends the calls to the other sidecars, until this one has its worker back."""
        with self._lock:
            self._withdrawn = sidecar
        eventually(lambda: not self._open_calls[sidecar])
        yield
        Deployment([sidecar]).await_workers(1)
        self._withdrawn = None

    def add_ledger_entry(self):
        self._entries.append(number := len(self._entries) + 1)
        for instance_id in LEDGERS:
            self._call("raise_event", instance_id, "entry", number)

    def await_progress(self):
        """Waits until orders that start from now on have finished."""
        earlier = set(self._started)

        def progressed():
            return len(set(self._finished) - earlier) >= CALLERS

        eventually(lambda: progressed() or any(caller.done() for caller in self._callers))
        for caller in self._callers:
            if caller.done():
                caller.result()

    def finish_and_audit(self):
        self._stopping.set()
        for caller in self._callers:
            caller.result()
        hub = self._hubs[self.sidecars[0]]
        for instance_id in LEDGERS:
            hub.raise_event(instance_id, "entry", "end")
        for instance_id in LEDGERS:
            assert hub.output(instance_id) == [n + 1 for n in self._entries], instance_id

        # For each instance: its activities, timers, events and children.
        steps = dict.fromkeys(self._started, (1, 1, 1, 1))
        steps |= {f"{instance_id}-child": (1, 0, 0, 0) for instance_id in self._started}
        count = len(self._entries)
        steps |= dict.fromkeys(LEDGERS, (count, count, count + 1, 0))
        assert sorted(hub.ids()) == sorted(steps)
        runs = Counter(self._runs)
        for instance_id, (activities, timers, events, children) in steps.items():
            history = hub.history(instance_id)
            expected = {
                "executionStarted": 1,
                "taskScheduled": activities,
                "taskCompleted": activities,
                "timerFired": timers,
                "eventRaised": events,
                "childWorkflowInstanceCreated": children,
                "childWorkflowInstanceCompleted": children,
                "executionCompleted": 1,
            }
            assert {kind: kinds(history).count(kind) for kind in expected} == expected, instance_id
            for outcome in only(history, "taskCompleted"):
                assert runs[instance_id, outcome.taskScheduledId] == 1, instance_id

    def _increment(self, ctx, number):
        self._runs.append((ctx.workflow_id, ctx.task_id))
        time.sleep(0.1)  # So that a replacement finds activities running.
        return number + 1

    def _place_orders(self):
        while not self._stopping.is_set():
            self._place_order(next(self._numbers))

    def _place_order(self, number):
        self._started.append(instance_id := f"order-{number}")
        self._call("start", "order", number, instance_id)
        self._call("raise_event", instance_id, "add", 10)
        assert self._call("output", instance_id) == number + 12, instance_id
        self._finished.append(instance_id)

    def _call(self, method, *arguments):
        with self._lock:
            sidecar = next(each for each in self._rotation if each is not self._withdrawn)
            self._open_calls[sidecar] += 1
        try:
            return getattr(self._hubs[sidecar], method)(*arguments)
        finally:
            with self._lock:
                self._open_calls[sidecar] -= 1
