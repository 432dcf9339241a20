"""The order of history, whatever the delays: the core against a plain list of what happened."""

import json
from datetime import timedelta

from dapr.ext.workflow._durabletask import task
from hypothesis import given, settings
from hypothesis import strategies as some

from perdure.instants import SECOND, after, from_timestamp
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core import order, outcomes, tasks, turn
from perdure_sidecar.core.ledger import NEVER_SECONDS, TaskKey
from perdure_sidecar.core.rerun import history_to_rerun
from perdure_sidecar.core.turn import Verdict
from tests.core import driver as do
from tests.core.driver import Core

TASKS = 6
STEPS = ("event", "event", "accept", "accept", "store", "remind", "send", "answer", "reload")
stories = some.lists(some.tuples(some.sampled_from(STEPS), some.integers(0, 3)), max_size=40)
due_times = some.lists(some.integers(0, 30), max_size=4, unique=True)


def told(core):
    """The results, events and timers in history."""
    labels = []
    for event in core["w"].history.events():
        match event.WhichOneof("eventType"):
            case "eventRaised":
                labels.append(json.loads(event.eventRaised.input.value))
            case "taskCompleted":
                labels.append(f"task {event.taskCompleted.taskScheduledId}")
            case "timerFired":
                labels.append(f"timer {event.timerFired.timerId}")
    return labels


class Owner:
    """Does to one instance what a sidecar does, each step at a moment of the test's choosing."""

    def __init__(self, due):
        core = self.core = Core()
        core.apply(do.start())
        timers = {TASKS + n: after(core.now, seconds + 0.5) for n, seconds in enumerate(due)}
        core.answer(*map(do.activity, range(TASKS)), *(do.timer(*pair) for pair in timers.items()))
        self.happened = [(at, f"timer {timer_id}") for timer_id, at in timers.items()]
        self._running = list(core["w"].ledger.activities)
        self._sent = None

    def run(self, story):
        core = self.core
        for name, seconds in story:
            core.now += seconds * SECOND + 10
            getattr(self, name)()
        core.wait(60)
        while core["w"].inbox or core.accepted:
            self.send()
            self.answer()

    def event(self):
        self.happened.append((self.core.now, label := f"event {len(self.happened)}"))
        self.core.apply(do.event(payload=label))

    def accept(self):
        if self._running:
            key = self._running.pop()
            self.core.accepted[key] = result = do.result(key).result
            result.accepted_at = self.core.now
            self.happened.append((self.core.now, f"task {key.task_id}"))

    def store(self):
        """The newest first, as may happen when commits fail and are retried."""
        if self.core.accepted:
            _, result = self.core.accepted.popitem()
            self.core.change("w", lambda draft: tasks.record_result(draft, result))

    def remind(self):
        self.core.wait(0)

    def reload(self):
        self.core.instances["w"] = self.core.restored("w")

    def send(self):
        """The oldest outcome is offered only when it is alone, as if its commit were on its way."""
        core, folded = self.core, {}
        for key, result in list(core.accepted.items())[len(core.accepted) > 1 :]:
            awaited = core["w"].ledger.activities[key]
            event = outcomes.outcome_event(awaited, result.response, result.accepted_at)
            if order.may_fold(core["w"], raw := event.SerializeToString()):
                folded[key] = raw
        self._sent = core.prepare(folded=folded)

    def answer(self):
        core, sent, self._sent = self.core, self._sent, None
        if sent:
            core.answer(to=sent)
            awaited = core["w"].ledger.activities
            core.accepted = {key: it for key, it in core.accepted.items() if key in awaited}


@settings(derandomize=True, deadline=None, max_examples=200)
@given(due_times, stories, some.sampled_from([1, 2, 1000]))
def test_history_is_in_the_order_in_which_things_happened(due, story, most):
    usual, order.MAX_EVENTS_PER_TURN = order.MAX_EVENTS_PER_TURN, most
    try:
        (owner := Owner(due)).run(story)
    finally:
        order.MAX_EVENTS_PER_TURN = usual
    assert told(owner.core) == [label for _, label in sorted(owner.happened)]


@settings(derandomize=True, deadline=None, max_examples=60)
@given(some.lists(some.tuples(some.integers(-100, 100), some.booleans()), max_size=20))
def test_the_clock_of_an_instance_never_runs_backwards(steps):
    core = Core()
    core.apply(do.start())
    for number, (skew, takes_turn) in enumerate(steps):
        core.now = after(do.EPOCH, skew)
        core.apply(do.event(payload=number))
        if takes_turn:
            core.answer()
    core.answer()
    assert told(core) == list(range(len(steps)))
    for kind in ("workflowStarted", "eventRaised"):
        events = [event for event in core["w"].history.events() if event.HasField(kind)]
        times = [from_timestamp(event.timestamp) for event in events]
        assert times == sorted(times)


def restart_on_go(ctx, restarted):
    if not restarted:
        yield ctx.wait_for_external_event("go")
        ctx.continue_as_new(True, save_events=True)
    else:
        yield ctx.wait_for_external_event("never")


@settings(derandomize=True, deadline=None, max_examples=40)
@given(some.text("abA", max_size=8), some.text("abA", max_size=4))
def test_unread_events_keep_their_order_across_continue_as_new(before, during):
    core = Core()
    core.apply(do.start("restart_on_go"))
    core.replay([restart_on_go])
    for number, name in enumerate(before, 1):
        core.apply(do.event(name, number))
    core.apply(do.event("go"))
    sent = core.prepare()
    for number, name in enumerate(during, len(before) + 1):
        core.apply(do.event(name, number))
    core.replay([restart_on_go], to=sent)
    while core["w"].inbox:
        core.replay([restart_on_go])
    assert told(core) == list(range(1, len(before + during) + 1))


def test_the_time_that_a_worker_puts_on_a_carried_over_event_does_not_move_the_clock():
    core, ending = waiting(), do.finish("CONTINUED_AS_NEW")
    made_up = ending.completeWorkflow.carryoverEvents.add()
    made_up.eventRaised.name, made_up.timestamp.seconds = "new", NEVER_SECONDS
    core.answer(ending)
    core.answer(do.timer(0, core.now))
    assert core.prepare().dispatched_at == core.now


def waiting(*names):
    core = Core()
    core.apply(do.start())
    core.answer(*(do.timer(n, after(core.now, 3), name) for n, name in enumerate(names)))
    return core


def test_the_timeout_of_a_wait_that_its_event_has_ended_is_never_delivered():
    core = waiting("approve", "other")
    core.apply(do.event(payload="in time"))
    core.wait(5)
    while core["w"].inbox:
        core.answer()
    assert told(core) == ["in time", "timer 1"]
    assert core.restored("w").ledger == core["w"].ledger


def test_nor_is_it_if_it_fires_during_the_turn_that_brings_the_event():
    core = waiting("approve")
    core.apply(do.event(payload="in time"))
    sent = core.prepare()
    core.wait(5)
    assert core.answer(to=sent) is Verdict.COMMITTED
    assert (told(core), core["w"].owed.turn) == (["in time"], False)


def test_a_timer_that_a_slow_turn_creates_goes_between_what_came_during_that_turn():
    core = waiting()
    core.apply(do.event(payload="sent"))
    sent = core.prepare()
    for label in ("at 2 s", "at 4 s"):
        core.wait(2)
        core.apply(do.event(payload=label))
    core.answer(do.timer(0, after(do.EPOCH, 3)), do.timer(1, after(do.EPOCH, -60)), to=sent)
    core.answer()
    assert told(core) == ["sent", "timer 1", "at 2 s", "timer 0", "at 4 s"]


def test_a_childs_result_counts_from_its_arrival_and_not_from_the_childs_clock():
    core = waiting("unused")
    core.answer(do.child(1, "c"))
    core.deliver("w")
    core.answer(do.finish(), instance_id="c")
    core.now = after(core.now, 5)
    core.deliver("c")
    core.answer()
    assert core.kinds()[-2:] == ["timerFired", "childWorkflowInstanceCompleted"]


def test_a_turn_is_bounded_in_bytes_and_takes_at_least_one_event():
    core = waiting()
    for size in (2_000_000, *[100_000] * 10):
        core.apply(do.event(payload="x" * size))
    counts = []
    while core["w"].inbox:
        sent = core.prepare()
        assert sent.leaves_more == (len(sent.inbox) < len(core["w"].inbox))
        counts.append(len(sent.inbox))
        core.answer(to=sent)
    assert counts == [1, 4, 3, 3]


def test_a_turn_folds_a_bounded_number_of_outcomes_and_takes_nothing_that_came_after_the_rest():
    core, count = waiting(), order.MAX_FOLDED_PER_TURN + 1
    core.answer(*map(do.activity, range(count)))
    folded = {
        key: outcomes.outcome_event(
            it, do.result(key).result.response, core.now
        ).SerializeToString()
        for key, it in core["w"].ledger.activities.items()
    }
    core.wait(1)
    core.apply(do.event())
    sent = core.prepare(folded=folded)
    assert (len(sent.folded), sent.inbox, sent.leaves_more) == (count - 1, (), True)
    assert len(turn.new_events(core["w"], turn.without_news(sent))) == 1


def step_or_timeout(ctx, _):
    step = ctx.call_activity("work")
    ctx.wait_for_external_event("never")
    winner = yield task.when_any([step, ctx.create_timer(timedelta(seconds=6))])
    return winner is step


def rerun(core, source, event_id, new_id):
    request = pb.RerunWorkflowFromEventRequest(eventID=event_id)
    command = do.start()
    command.start.history.extend(history_to_rerun(core[source], request, new_id))
    core.apply(command, new_id)


def test_a_rerun_moves_the_timers_that_were_created_together_with_its_starting_point():
    core = Core()
    core.apply(do.start("step_or_timeout"))
    core.replay([step_or_timeout])
    core.apply(do.terminate())
    for source, copy, event_id in [("w", "a", 1), ("a", "b", 1), ("w", "c", 3)]:
        core.wait(100)
        rerun(core, source, event_id, copy)
        assert core[copy].owed.alarm.at == after(core.now, 6)
        core.apply(do.result(TaskKey(core[copy].execution_id, 1)), copy)
        core.replay([step_or_timeout], copy)
        assert core[copy].history.events()[-1].executionCompleted.result.value == "true"
    endless = next(e for e in core["c"].history.events() if e.timerCreated.externalEvent.name)
    assert endless.timerCreated.fireAt.seconds == NEVER_SECONDS


def test_every_turn_names_its_version_and_only_its_new_patches():
    core = Core()
    core.apply(do.start())
    for patches in ([], ["p"], ["p"]):
        core.answer(version=pb.WorkflowVersion(name="v1", patches=patches))
    turns = [e.workflowStarted for e in core["w"].history.events() if e.HasField("workflowStarted")]
    recorded = [(each.version.name, list(each.version.patches)) for each in turns]
    assert recorded == [("v1", []), ("v1", ["p"]), ("v1", [])]
