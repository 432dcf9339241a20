"""What a workflow keeps across generations, and how its end reaches its relatives."""

from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as some

from perdure.instants import SECOND
from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core import children, commands, generations
from perdure_sidecar.core.errors import InvalidRequest
from perdure_sidecar.core.executions import MAX_QUOTED_CHARACTERS
from perdure_sidecar.core.names import check_target
from perdure_sidecar.core.policy import Policy
from perdure_sidecar.core.records import Status
from tests.core import driver as do
from tests.support.scale import sized

CONTINUE = do.finish("CONTINUED_AS_NEW")
FORCED_PURGE = st.Command(purge=st.Purge(force=True, recursive=True, abandon_children=True))


@settings(derandomize=True, deadline=None, max_examples=50)
@given(some.lists(some.tuples(some.booleans(), some.integers(-5, 5)), max_size=12))
def test_only_reuse_of_the_id_makes_another_workflow_however_the_clocks_differ(steps):
    core = do.Core()
    core.apply(do.start())
    workflows = [[core["w"].summary]]
    for reuse, seconds in steps:
        core.now += seconds * SECOND
        if reuse:
            core.apply(do.terminate())
            core.apply(do.start())
            workflows.append([])
        else:
            core.answer(CONTINUE)
        workflows[-1].append(core["w"].summary)

    instance, (*earlier, own) = core.restored("w"), workflows
    row, header = instance.summary, instance.header
    assert generations.number(header) == len(own)
    assert generations.first_created_at(header, row.created_at) == own[0].created_at
    assert generations.first_execution_of_row(row) == own[0].execution_id
    assert all(generations.is_generation(row, each.created_at) for each in own)
    others = [each for rows in earlier for each in rows]
    assert not any(generations.is_generation(row, each.created_at) for each in others)


def listed(core, command):
    search = command.tree.children
    rows = [
        st.Relative(
            instance_id=each.id,
            execution_id=each.execution_id,
            live=each.live,
            created_at=each.summary.created_at,
            origin=each.header.origin,
            parent_first_execution_id=each.header.parent_first_execution_id,
            left_children=each.header.left_children,
        )
        for each in core.instances.values()
        if each and each.summary.parent_id == command.instance_id
    ]
    rows.sort(key=lambda row: (row.created_at, row.instance_id), reverse=True)
    return [
        row
        for row in rows
        if row.created_at >= search.created_from
        and (
            not search.before_id
            or (row.created_at, row.instance_id) < (search.before_at, search.before_id)
        )
    ][: search.limit]


def deliver_one(core, instance_id, hear_back=True):
    number, message = next(iter(core[instance_id].outbox.items()))
    if message.kind != "tree":
        core.deliver(instance_id, hear_back=hear_back)
    elif hear_back:
        sent = message.command()
        reply = st.Reply(tree=listed(core, sent))
        core.change(instance_id, lambda draft: commands.settle_message(draft, number, sent, reply))


def with_messages(core):
    return [each.id for each in core.instances.values() if each and each.outbox]


STEPS = (*["child"] * 3, *["deliver"] * 4, "lose the reply", "continue", "continue", "finish")


@settings(derandomize=True, deadline=None, max_examples=sized(usual=60, full=2000))
@given(
    some.lists(
        some.tuples(some.sampled_from(STEPS), some.integers(0, 9)), min_size=15, max_size=50
    ),
    some.booleans(),
)
def test_the_outboxes_alone_carry_a_terminate_or_a_purge_to_any_tree(steps, purging):
    core = do.Core()
    core.apply(do.start())
    for number, (step, choice) in enumerate(steps):
        core.now += 1000
        if step in ("deliver", "lose the reply"):
            if senders := with_messages(core):
                deliver_one(core, senders[choice % len(senders)], step == "deliver")
            continue
        live = [each for each in core.instances.values() if each and each.live]
        instance = live[choice % len(live)]
        action = {
            "child": do.child(instance.ledger.highest_action_id + 1, f"child {number}"),
            "continue": CONTINUE,
            "finish": CONTINUE if instance.id == "w" else do.finish(),
        }[step]
        core.answer(action, instance_id=instance.id)

    with patch.object(children, "PAGE", 2):
        core.apply(FORCED_PURGE if purging else do.terminate())
    for _ in range(1000):
        if senders := with_messages(core):
            deliver_one(core, senders[-1])
    assert with_messages(core) == []
    left = {core.status(instance_id) for instance_id in core.instances}
    assert left <= ({Status.PURGED} if purging else {Status.TERMINATED, Status.COMPLETED})


def test_a_start_that_arrives_after_its_parents_forced_purge_does_nothing():
    core = do.Core()
    core.apply(do.start())
    core.answer(do.child(0, "c"))
    [start] = core["w"].outbox.values()
    core.apply(FORCED_PURGE)
    core.deliver("w")
    core.apply(core.with_receipt(start.command(), start.receipt), "c")
    assert core.status("c") == Status.PURGED


def family(**policy):
    core = do.Core(**policy)
    core.apply(do.start())
    core.answer(do.child(0, "c"))
    core.deliver("w")
    return core


def heard_by_the_parent(core):
    core.deliver("c")
    [event] = map(pb.HistoryEvent.FromString, core["w"].inbox.values())
    return event


def test_an_end_names_its_app_and_a_childs_outcome_names_the_parents():
    core = family()
    core.answer(do.finish(), instance_id="c")
    assert core["c"].history.events()[-1].router == pb.TaskRouter(sourceAppID=do.APP)
    router = heard_by_the_parent(core).router
    assert router == pb.TaskRouter(sourceAppID=do.APP, targetAppID=do.APP)


def test_a_child_that_fails_without_details_is_given_some():
    core = family()
    core.answer(do.finish("FAILED"), instance_id="c")
    details = heard_by_the_parent(core).childWorkflowInstanceFailed.failureDetails
    assert (details.errorType, "'c'" in details.errorMessage) == ("WorkflowFailed", True)


def test_a_long_reason_for_a_terminate_is_cut():
    core, command = family(), do.terminate()
    command.terminate.event.input.value = "x" * 100_000
    core.apply(command, "c")
    details = heard_by_the_parent(core).childWorkflowInstanceFailed.failureDetails
    assert details.errorMessage.endswith(f": {'x' * MAX_QUOTED_CHARACTERS}...")


def test_a_parent_is_told_of_a_child_that_expired_while_it_was_stalled():
    core = family(retention={Status.STALLED: 5})
    core.answer(do.finish("STALLED"), instance_id="c")
    core.wait(6, "c")
    details = heard_by_the_parent(core).childWorkflowInstanceFailed.failureDetails
    assert details.errorType == "WorkflowPurged"
    assert "'c' was purged because it stayed stalled" in details.errorMessage


@pytest.mark.parametrize("app_id", ["app/slash", "a b", "a:b", "a*", "a.b", "a\n", "a" * 254])
def test_an_id_that_no_app_can_have_is_refused(app_id):
    with pytest.raises(InvalidRequest, match="No app can have the ID"):
        check_target(Policy("orders"), app_id, "")
    core = do.Core()
    core.apply(do.start())
    child = do.child(1, "c")
    activity = do.activity(0)
    activity.router.targetAppID = child.router.targetAppID = app_id
    core.answer(activity, child)
    assert [b"No app can have" in raw for raw in core["w"].inbox.values()] == [True, True]
    assert not core["w"].outbox


@pytest.mark.parametrize("app_id", ["", "Pay_ments-2", "zähler", "its own"])
def test_plain_ids_and_the_sidecars_own_are_taken(app_id):
    assert check_target(Policy("its own"), app_id, "") is None
