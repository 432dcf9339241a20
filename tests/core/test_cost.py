"""A step takes as many function calls, and writes as many entries, however much else is waiting.

Calls are counted because they do not depend on the machine. The benchmarks measure the time.
"""

import sys
from contextlib import contextmanager

import pytest

from perdure.instants import after
from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core import executions, layered
from perdure_sidecar.core.policy import Offload
from tests.core import driver as do
from tests.core.driver import Core

STEPS = 20


def begun(actions=(), **policy):
    core = Core(**policy)
    core.apply(do.start())
    core.answer(*actions)
    return core


def timed(count, name=None):
    return begun(do.timer(n, after(do.EPOCH, n + 1), name) for n in range(count))


def timers(count):
    core = timed(count)
    return core, lambda _: (core.wait(1), core.answer())


def waits_that_time_out(count):
    core = timed(count, "approve")
    return core, lambda _: (core.wait(1), core.answer())


def waits_that_are_answered(count):
    core = timed(count, "approve")
    return core, lambda _: (core.apply(do.event()), core.answer())


def children(count):
    core = begun(do.child(n, f"c{n}") for n in range(count))

    def step(number):
        ended = pb.ExecutionCompletedEvent(workflowStatus=pb.ORCHESTRATION_STATUS_COMPLETED)
        notice = st.Notice(execution_id=core["w"].execution_id, action_id=number)
        notice.event.CopyFrom(executions.child_outcome(core.draft("w"), number, ended))
        core.apply(st.Command(notice=notice))
        core.answer()

    return core, step


def one_at_a_time(ctx, _):
    ctx.call_activity("unawaited")
    yield ctx.wait_for_external_event("approve")
    ctx.continue_as_new(None, save_events=True)


def queued_events(count, **policy):
    core = Core(**policy)
    core.apply(do.start("one_at_a_time"))
    core.replay([one_at_a_time])
    core.apply(do.event())
    core.replay([one_at_a_time])
    core.change("w", lambda draft: [do.apply(draft, do.event(payload=n)) for n in range(count)])
    return core, lambda _: core.replay([one_at_a_time])


def queued_offloaded_events(count):
    return queued_events(count, offload=Offload("blobs", threshold=1))


@contextmanager
def counting(calls):
    sys.setprofile(lambda *_: calls.append(None))
    try:
        yield
    finally:
        sys.setprofile(None)


@pytest.mark.parametrize(
    "load",
    [
        timers,
        waits_that_time_out,
        waits_that_are_answered,
        children,
        queued_events,
        queued_offloaded_events,
    ],
)
def test_a_step_costs_the_same_with_ten_times_as_much_waiting(load, monkeypatch):
    monkeypatch.setattr(layered, "SMALL", 8)
    costs = []
    for count in (60, 600):
        core, step = load(count)
        core.writes.clear()
        with counting(calls := []):
            for number in range(STEPS):
                step(number)
        costs.append((len(calls), sum(len(each.put) + len(each.remove) for each in core.writes)))
        restored, held = core.restored("w"), core["w"]
        assert (restored.ledger, restored.backlog) == (held.ledger, held.backlog)
        assert list(restored.inbox.items()) == list(held.inbox.items())
    (few_calls, few_entries), (many_calls, many_entries) = costs
    assert many_calls < few_calls * 1.2
    assert many_entries == few_entries
