"""Whatever happens to a few related instances, memory and store tell the same story."""

from copy import deepcopy
from random import Random

from hypothesis import given, settings
from hypothesis import strategies as some

from perdure.instants import after
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core import alarms, commands, outcomes, sdks, tasks, turn
from perdure_sidecar.core.errors import WorkflowError
from perdure_sidecar.core.owed import takes_turns
from perdure_sidecar.core.records import Status
from perdure_sidecar.core.rerun import history_to_rerun
from tests.core import driver as do

IDS = ("a", "b", "c")
STEPS = (
    *("start", "event", "suspend", "resume", "resume", "terminate", "purge", "rerun", "elapse"),
    *("result", "result", "deliver", "deliver", "deliver", "dispatch", "dispatch"),
    *["turn"] * 6,
)
ENDINGS = (*[None] * 8, "COMPLETED", "FAILED", "CONTINUED_AS_NEW", "CONTINUED_AS_NEW", "STALLED")

# Hypothesis chooses, and shrinks, the steps. Each step draws its own details from a seed.
steps = some.tuples(some.sampled_from(STEPS), some.integers(0, 1000))
commits = some.tuples(some.sampled_from(("a", *IDS)), some.lists(steps, min_size=1, max_size=3))
stories = some.lists(commits, min_size=30, max_size=80)
retentions = some.sampled_from([{}, {Status.COMPLETED: 0, Status.TERMINATED: 5}])


class Story:
    def __init__(self, retention):
        self.core = do.Core(retention=retention)
        self._dispatched = {}
        self.core.apply(do.start(), "a")

    def commit(self, instance_id, batch):
        """The steps of a batch share one draft, as changes that queue together do."""
        draft = self.core.draft(instance_id)
        for name, seed in batch:
            was_live = draft.live
            getattr(self, name, self._command)(draft, Random(seed), name)
            if was_live and not draft.live:
                break
        self.core.commit(draft)

    def _command(self, draft, rng, name):
        command = {
            "start": lambda: do.start(at=rng.choice((None, None, after(draft.now, 3)))),
            "event": lambda: do.event(rng.choice("xXy")),
            "purge": lambda: do.purge(force=rng.random() < 0.3),
        }.get(name, getattr(do, name))()
        if rng.random() < 0.3:
            self.core.with_receipt(command, f"receipt {rng.randrange(20)}")
        do.apply(draft, command)

    def rerun(self, draft, rng, _):
        request = pb.RerunWorkflowFromEventRequest(eventID=rng.randrange(4))
        try:
            history = history_to_rerun(self.core[rng.choice(IDS)], request, draft.id)
        except WorkflowError:
            return
        command = do.start()
        command.start.history.extend(history)
        do.apply(draft, command)

    def elapse(self, draft, rng, _):
        draft.now = self.core.now = after(draft.now, rng.choice((1, 5, 400)))
        alarms.elapse(draft)

    def result(self, draft, rng, _):
        key = rng.choice([*draft.ledger.activities, ("earlier", 0)])
        do.apply(draft, do.result(key, failed=rng.random() < 0.2))

    def deliver(self, draft, rng, _):
        if draft.base is None or not draft.base.outbox:
            return
        number, message = next(iter(draft.base.outbox.items()))
        if message.instance_id != draft.id:
            sent = self.core.with_receipt(message.command(), message.receipt)
            reply = self.core.apply(sent, message.instance_id)
            if rng.random() < 0.8:
                commands.settle_message(draft, number, message.command(), reply)

    def dispatch(self, draft, rng, _):
        """Other steps may come between this and the turn's answer."""
        instance = draft.base
        if instance and takes_turns(instance):
            folded = {
                key: outcomes.outcome_event(
                    task, do.result(key).result.response, draft.now
                ).SerializeToString()
                for key, task in instance.ledger.activities.items()
                if task.outbox_number is None and rng.random() < 0.3
            }
            self._dispatched[draft.id] = turn.prepare(
                instance, folded, draft.now, draft.policy, sdks.PYTHON.receive_limit
            )

    def turn(self, draft, rng, name):
        if draft.id not in self._dispatched:
            self.dispatch(draft, rng, name)
        if prepared := self._dispatched.pop(draft.id, None):
            first = draft.ledger.highest_action_id + rng.choice((1, 1, 1, 1, 0))
            actions = [self._action(draft, rng, max(0, first) + i) for i in range(rng.randrange(4))]
            if ending := rng.choice(ENDINGS):
                actions.append(do.finish(ending))
            response = pb.WorkflowResponse(actions=actions)
            response.version.patches.extend([*draft.ledger.patches, "p"][: rng.randrange(8)])
            if rng.random() < 0.5:
                response.customStatus.value = rng.choice(("", "busy"))
            do.conclude(draft, prepared, response)

    def _action(self, draft, rng, action_id):
        at = after(draft.now, rng.choice((0, 4, 100)))
        return rng.choice(
            (
                do.activity(action_id),
                do.activity(action_id, scope=pb.HISTORY_PROPAGATION_SCOPE_LINEAGE),
                do.activity(action_id, app="elsewhere"),
                do.timer(action_id, at),
                do.timer(action_id, at, rng.choice("xy")),
                do.child(action_id, rng.choice([i for i in IDS if i != draft.id])),
                do.child(action_id, rng.choice(IDS[1:]), detached=True),
            )
        )


def meaning(instance, policy):
    """Everything that a later decision or effect can depend on, in the order that it matters."""
    if instance is None:
        return None
    ledger, owes = instance.ledger, instance.owed
    return {
        "summary": instance.summary,
        "header": instance.header,
        "history": (instance.history.since(0), instance.history.length, instance.history.size),
        "damage": instance.damage,
        "inbox": list(instance.inbox.items()),
        "backlog": instance.backlog,
        "outbox": list(instance.outbox.items()),
        "details": dict(instance.details),
        "receipts": dict(instance.receipts),
        "activities": [
            (key, task.outbox_number, tasks.activity_request(instance, key, policy))
            for key, task in ledger.activities.items()
        ],
        "timers": (ledger.timers, ledger.event_waits, ledger.first_timer()),
        "children": (ledger.children, ledger.open_children),
        "code": (ledger.patches, ledger.highest_action_id),
        "owed": (owes.turn, owes.alarm, owes.needs_worker),
    }


@settings(derandomize=True, deadline=None, max_examples=100)
@given(stories, retentions)
def test_restoring_what_was_written_gives_what_is_in_memory(commits, retention):
    story = Story(retention)
    core = story.core
    for instance_id, batch in commits:
        story.commit(instance_id, batch)
        for each in IDS:
            assert meaning(core.restored(each), core.policy) == meaning(core[each], core.policy)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(stories, retentions)
def test_a_draft_never_changes_the_state_that_it_began_from(commits, retention):
    """That state stays in the cache when the commit fails."""
    story = Story(retention)
    core = story.core
    for instance_id, batch in commits:
        before = core[instance_id]
        expected = deepcopy(meaning(before, core.policy))
        story.commit(instance_id, batch)
        assert meaning(before, core.policy) == expected


@settings(derandomize=True, deadline=None, max_examples=60)
@given(stories, retentions)
def test_the_indexed_columns_show_all_that_is_owed_and_no_fence_is_used_twice(commits, retention):
    story = Story(retention)
    core = story.core
    for instance_id, batch in commits:
        story.commit(instance_id, batch)
        for instance in filter(None, map(core.restored, IDS)):
            row, ledger = instance.summary, instance.ledger
            can_turn = row.status in (Status.RUNNING, Status.PENDING)
            if ledger.activities or (instance.inbox and can_turn and row.due_at is None):
                assert row.needs_worker
            times = [timer.fire_at for timer in ledger.timers.values()]
            times += [core.now] if instance.outbox else []
            if times:
                assert row.due_at <= max(min(times), core.now)
    fences = [(write.instance_id, write.summary.fence) for write in core.writes if write.summary]
    assert len(set(fences)) == len(fences)
