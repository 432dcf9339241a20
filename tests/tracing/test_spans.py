"""The spans that commits give, on the core alone."""

from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as some

from perdure.instants import SECOND
from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core import spans
from perdure_sidecar.core.ledger import TaskKey
from perdure_sidecar.core.outcomes import outcome_event
from perdure_sidecar.core.policy import Policy
from perdure_sidecar.core.rerun import history_to_rerun
from perdure_sidecar.core.tasks import activity_request
from perdure_sidecar.tracing import recorder
from tests.core import driver as do

TRACE, CALLER = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


class Traced(do.Core):
    def __init__(self, sampling=1.0):
        super().__init__(trace_sampling=sampling)
        self.spans, self.client_calls = [], []
        self.recorder = recorder.Recorder(self._emit, lambda: self.now)

    def _emit(self, span):
        by_client = span.kind == "CLIENT" and "durabletask.task.task_id" not in span.attributes
        (self.client_calls if by_client else self.spans).append(span)

    def commit(self, draft):
        super().commit(draft)
        if draft.changed:
            self.recorder.committed(draft.base, self[draft.id])

    def begin(self, *actions, instance_id="w", **context):
        command = do.start()
        if context:
            command.start.event.parentTraceContext.CopyFrom(pb.TraceContext(**context))
        self.apply(command, instance_id)
        self.answer(*actions, instance_id=instance_id)

    def resolve(self, action_id, instance_id="w", **options):
        self.apply(do.result((self[instance_id].execution_id, action_id), **options), instance_id)

    def given_to_worker(self, instance_id="w"):
        instance = self[instance_id]
        key = list(instance.ledger.activities)[-1]
        return activity_request(instance, key, self.policy).parentTraceContext

    def timeline(self):
        return [
            (span.name, (span.start - do.EPOCH) // SECOND, (span.end - do.EPOCH) // SECOND)
            for span in self.spans
        ]


@pytest.fixture(autouse=True)
def _nothing_is_swallowed(caplog):
    yield
    assert caplog.get_records("call") == []


def test_spans_have_the_times_and_errors_of_their_events():
    core = Traced()
    core.begin(do.activity(1), do.timer(2, do.EPOCH + 5 * SECOND))
    core.wait(2)
    core.resolve(1, failed=True)
    core.apply(do.event("approve"))
    core.wait(3)
    core.wait(4)
    core.answer(do.finish("FAILED"))
    assert core.timeline() == [
        ("activity||work", 0, 2),
        ("timer", 0, 5),
        ("orchestration||flow", 0, 9),
    ]
    activity, timer, workflow = core.spans
    assert [span.error for span in core.spans] == ["Broken", None, "failed"]
    [call] = core.client_calls
    assert (call.name, call.parent_id, call.end) == ("create_orchestration||flow", None, do.EPOCH)
    assert [s.parent_id for s in core.spans] == [workflow.ref.span_id] * 2 + [call.ref.span_id]
    assert activity.attributes["durabletask.task.instance_id"] == "w"
    assert timer.attributes["durabletask.fire_at"] == "2027-01-15T08:00:05Z"
    assert workflow.attributes["durabletask.runtime_status"] == "FAILED"
    assert [note.attributes for note in workflow.notes] == [{"name": "approve"}]


@pytest.mark.parametrize(
    ("context", "joined"),
    [
        ({"traceParent": f"00-{TRACE}-{CALLER}-01"}, True),
        ({"traceParent": f"01-{TRACE}-{CALLER}-03-later"}, True),
        ({"traceParent": TRACE, "spanID": CALLER}, True),
        ({"traceParent": TRACE}, False),
        ({"traceParent": f"00-{TRACE}-{'0' * 16}-01"}, False),
        ({"traceParent": f"ff-{TRACE}-{CALLER}-01"}, False),
        ({"traceParent": f"00-{TRACE}-{CALLER}-01-more"}, False),
    ],
)
def test_a_caller_s_trace_is_joined_if_it_is_well_formed(context, joined):
    core = Traced()
    core.begin(do.finish(), **context)
    [call], [span] = core.client_calls, core.spans
    assert (call.ref.trace_id == TRACE, call.parent_id) == (joined, CALLER if joined else None)
    assert (span.ref.trace_id, span.parent_id) == (call.ref.trace_id, call.ref.span_id)


@pytest.mark.parametrize(("flags", "sampling", "count"), [("00", 1, 0), ("01", 1e-12, 2)])
def test_the_caller_s_decision_wins_over_the_rate(flags, sampling, count):
    core = Traced(sampling)
    core.begin(do.activity(1), traceParent=f"00-{TRACE}-{CALLER}-{flags}")
    assert core.given_to_worker().traceParent.endswith(flags)
    core.apply(do.terminate())
    assert (len(core.spans), len(core.client_calls)) == (count, count // 2)


def test_a_share_of_traces_is_recorded_and_each_of_them_whole():
    core = Traced(0.25)
    for number in range(200):
        core.begin(do.child(1, f"c{number}"), do.finish(), instance_id=f"w{number}")
        core.deliver(f"w{number}")
        core.answer(do.finish(), instance_id=f"c{number}")
    traces = {span.ref.trace_id for span in core.spans}
    assert 35 < len(traces) < 65
    assert len(core.spans) == 3 * len(traces)


def test_with_tracing_off_a_context_passes_through_untouched():
    core = Traced(0)
    core.begin(do.activity(1), traceParent=TRACE, spanID=CALLER)
    assert core.given_to_worker() == pb.TraceContext(traceParent=TRACE, spanID=CALLER)
    core.begin(do.activity(1), instance_id="plain")
    assert core.given_to_worker("plain") == pb.TraceContext()


def test_work_for_another_app_stays_in_the_trace():
    orders, payments = Traced(), Traced(1e-12)
    payments.policy = Policy("payments", trace_sampling=1e-12)
    actions = do.activity(1), do.child(2, "c")
    for action in actions:
        action.router.targetAppID = "payments"
    orders.begin(*actions)
    for message in orders["w"].outbox.values():
        payments.apply(orders.with_receipt(message.command(), message.receipt), message.instance_id)
    handed = spans.parse(payments.given_to_worker().traceParent)
    payments.apply(do.result((orders["w"].execution_id, 1)))
    payments.answer(do.finish(), instance_id="c")
    for instance_id in "wc":
        [notice] = payments[instance_id].outbox.values()
        orders.apply(notice.command())
    orders.answer(do.finish())

    (activity, call, workflow), [child] = orders.spans, payments.spans
    assert (activity.ref, activity.attributes["perdure.target_app_id"]) == (handed, "payments")
    assert (child.ref.trace_id, child.parent_id) == (workflow.ref.trace_id, call.ref.span_id)
    assert not any("perdure.unfinished" in span.attributes for span in orders.spans)


def test_continue_as_new_closes_its_spans_and_begins_a_linked_trace():
    core = Traced()
    core.begin(*map(do.activity, (1, 2, 3)), traceParent=f"00-{TRACE}-{CALLER}-01")
    core.resolve(1, failed=True)
    key = TaskKey(core["w"].execution_id, 2)
    held = outcome_event(core["w"].ledger.activities[key], pb.ActivityResponse(taskId=2), core.now)
    last = core.prepare(folded={key: held.SerializeToString()})
    core.answer(do.finish("CONTINUED_AS_NEW"), to=last)
    core.answer(do.finish())

    *activities, old, new = core.spans
    assert [(span.error, "perdure.unfinished" in span.attributes) for span in activities] == [
        *(("Broken", False), (None, False), (None, True))
    ]
    assert old.attributes["durabletask.runtime_status"] == "CONTINUED_AS_NEW"
    assert (old.ref.trace_id, old.links, new.parent_id) == (TRACE, [new.ref], None)
    assert (new.ref.trace_id != TRACE, len(core.client_calls)) == (True, 1)


def test_every_other_way_of_ending_gives_one_span():
    core = Traced()
    core.change("unborn", lambda d: [do.apply(d, c) for c in (do.start(), do.terminate())])
    core.apply(do.start(), "pending")
    core.apply(do.terminate(), "pending")
    core.apply(do.purge(), "pending")
    core.begin()
    core.apply(do.purge(force=True))
    statuses = [span.attributes["durabletask.runtime_status"] for span in core.spans]
    assert statuses == ["TERMINATED", "TERMINATED", "PURGED"]


def test_a_rerun_has_spans_only_for_what_it_runs():
    core = Traced()
    core.begin(do.activity(1))
    for action_id, then in ((1, do.activity(2)), (2, do.finish())):
        core.resolve(action_id)
        core.answer(then)
    request = pb.RerunWorkflowFromEventRequest(sourceInstanceID="w", eventID=2)
    core.apply(st.Command(start=st.Start(history=history_to_rerun(core["w"], request, "r"))), "r")
    core.resolve(2, "r")
    core.answer(do.finish(), instance_id="r")
    *_, source, activity, rerun = core.spans
    assert len({span.ref for span in core.spans}) == len(core.spans) == 5
    assert (activity.parent_id, rerun.parent_id) == (rerun.ref.span_id, source.ref.span_id)
    assert len(core.client_calls) == 1


def test_each_event_is_read_once_however_long_history_grows(monkeypatch):
    read, parse = [], recorder.parse_chunks
    monkeypatch.setattr(recorder, "parse_chunks", lambda c: read.extend(parse(c)) or parse(c))
    core = Traced()
    core.begin(*map(do.activity, range(50)))
    for action_id in range(50):
        core.resolve(action_id)
        core.answer()
    assert (len(core.spans), len(read)) == (50, core["w"].history.length)


STEPS = ("activity", "timer", "resolve", "wait", "turn", "renew", "terminate")


@settings(derandomize=True, deadline=None, max_examples=60)
@given(some.lists(some.tuples(some.sampled_from("ab"), some.sampled_from(STEPS)), min_size=10))
def test_any_run_gives_the_same_connected_spans_whatever_is_forgotten(steps):
    def run(core):
        handed = []
        for number, (name, step) in enumerate([*steps, ("a", "terminate"), ("b", "terminate")]):
            if not (core[name] and core[name].live):
                core.begin(instance_id=name)
            actions = {
                "activity": [do.activity(number)],
                "timer": [do.timer(number, core.now + SECOND)],
                "turn": [],
                "renew": [do.finish("CONTINUED_AS_NEW")],
            }
            if step in actions:
                core.answer(*actions[step], instance_id=name)
            elif step == "wait":
                core.wait(1, name)
            elif step == "terminate":
                core.apply(do.terminate(), name)
            elif key := next(iter(core[name].ledger.activities), None):
                core.apply(do.result(key), name)
            if step == "activity":
                handed.append(spans.parse(core.given_to_worker(name).traceParent))
        return core.client_calls + core.spans, handed

    found, handed = run(Traced())
    with patch.object(recorder, "MAX_REMEMBERED", 0):
        assert run(Traced()) == (found, handed)
    ids = {(span.ref.trace_id, span.ref.span_id) for span in found}
    assert len(ids) == len(found)
    assert all((s.ref.trace_id, s.parent_id) in ids for s in found if s.parent_id)
    assert sorted(s.ref for s in found if s.name == "activity||work") == sorted(handed)


def test_a_failure_to_trace_fails_no_commit_and_is_logged_at_a_bounded_rate(caplog):
    core = Traced()
    core.recorder = recorder.Recorder(lambda _: 1 / 0, lambda: core.now)
    for number, (seconds, lines) in enumerate([(0, 1), (1, 1), (3600, 2)]):
        core.now += seconds * SECOND
        core.begin(do.finish(), instance_id=f"w{number}")
        assert caplog.text.count("could not be traced") == lines
    caplog.clear()
