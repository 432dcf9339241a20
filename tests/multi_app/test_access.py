"""Every route between apps meets the target's WorkflowAccessPolicy, in the simulated cluster."""

import asyncio

import pytest
from dapr.ext.workflow import PropagationScope
from dapr.ext.workflow._durabletask import task

from perdure.transport import Identity
from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb
from perdure.wire.schedules_pb2 import Definition
from perdure_sidecar.core import children
from perdure_sidecar.core.errors import Unavailable, WorkflowAccessPolicyDenied
from perdure_sidecar.core.records import Status
from perdure_sidecar.signing.signer import Signer
from tests.recovery.lab import both_paths, simulated
from tests.simulation import worker, workflows
from tests.simulation.blobs import offload
from tests.simulation.clients import request
from tests.simulation.loop import until
from tests.support.access import access, may, may_call
from tests.support.certificates import Authority

DENIED = ["WorkflowAccessPolicyDenied", "access denied by workflow access policy"]
EVERYTHING = "schedule terminate raise pause resume purge get rerun"


def guarded(ctx, plan):
    """Does its `first` step, if any, and returns how the call that follows ends."""
    if "first" in plan:
        yield workflows.step(ctx, plan["first"])
    how = {"app_id": plan.get("app"), "propagation": PropagationScope.LINEAGE}
    try:
        if "child" in plan:
            return (yield ctx.call_sub_orchestrator(plan["child"], input=plan["input"], **how))
        return (yield ctx.call_activity("echo", input=["done", plan.get("seconds", 0), ""], **how))
    except task.TaskFailedError as error:
        return [error.details.error_type, error.details.message]


async def deploy(lab, *rules, fast_path=True, **policy):
    """The caller has a policy too, which allows nothing, and which no reply has to meet."""
    worker._REGISTRY.orchestrators["guarded"] = guarded
    [orders] = await lab.deploy(fast_path=fast_path, access=access(), **policy)
    mailer = lab.world.app("mailer", **policy)
    mailer = mailer.add_sidecar(fast_path=fast_path, access=access(*rules))
    await lab.world.ready()
    return orders, mailer


async def outcome(lab, instance_id, **plan):
    await lab.start(instance_id, "guarded", {"app": "mailer"} | plan)
    return await lab.output(instance_id, within=5)


async def grant(sidecar, *rules, **options):
    sidecar.reconfigure(access=access(*rules, **options))
    await asyncio.sleep(0.01)


def statuses(sidecar):
    rows = sidecar.app.store.rows.values()
    return [row.status for row in rows if row.status != Status.PURGED]


async def settled(lab):
    await asyncio.sleep(3)
    assert [sidecar.metric("undelivered_messages") for sidecar in lab.world.sidecars] == [0, 0]


@both_paths
@simulated(schedulers=1)
async def test_a_denied_task_fails_and_an_allowed_one_gets_its_reply(lab, fast_path):
    _, mailer = await deploy(lab, may_call("other"), may("get"), fast_path=fast_path)
    child = {"child": "chain", "input": {"steps": 1}}
    assert [await outcome(lab, "a"), await outcome(lab, "b", **child)] == [DENIED, DENIED]
    assert mailer.app.store.commits == 0

    await grant(mailer, may_call("ec?o"), may("schedule", "ch*"))
    assert [await outcome(lab, "c"), await outcome(lab, "d", **child)] == ["done", ["0"]]
    for verdict in ("allowed", "denied"):
        for what in ("activity", "workflow"):
            labels = {"src_app_id": "orders", "type": what, "operation": "schedule"}
            assert mailer.metric(f"acl_action_{verdict}_total", **labels) == 1
    await settled(lab)


@simulated(schedulers=1)
async def test_each_client_call_needs_its_own_operation_on_the_stored_name(lab):
    orders, mailer = await deploy(lab)
    await mailer.call("start", request("done", "chain", {"steps": 1}))
    await mailer.call("start", request("live", "approval", 0), 5)
    await asyncio.sleep(1)
    rerun = pb.RerunWorkflowFromEventRequest(sourceInstanceID="done", eventID=1)
    for operation, name, method, *arguments in (
        ("schedule", "chain", "start", request("new", "chain", {"steps": 0}), 5),
        ("get", "approval", "get", "live", True),
        ("get", "chain", "wait_for_completion", "done", True),
        ("get", "approval", "explain", "live"),
        ("raise", "approval", "raise_event", "live", "other", None),
        ("pause", "approval", "suspend", "live", None),
        ("resume", "approval", "resume", "live", None),
        ("rerun", "chain", "rerun", rerun),
        ("terminate", "approval", "terminate", "live", None, True),
        ("purge", "approval", "purge", "live", True, False),
        ("purge", "chain", "purge", "done", False, False),
    ):
        await grant(mailer, may(EVERYTHING.replace(operation, "")), may(operation, "other"))
        commits = mailer.app.store.commits
        wording = f"policy: app 'orders' operation '{operation}' on workflow '{name}' .instance '"
        with pytest.raises(WorkflowAccessPolicyDenied, match=wording):
            await orders.call(method, *arguments, app="mailer")
        assert mailer.app.store.commits == commits
        await grant(mailer, may(operation, name))
        await orders.call(method, *arguments, app="mailer")
        await asyncio.sleep(1)


@simulated(schedulers=1)
async def test_a_workflow_that_takes_an_id_after_the_check_is_not_reached(lab):
    orders, mailer = await deploy(lab, may("get terminate", "*"))
    waiting = asyncio.create_task(orders.call("wait_for_start", "w", True, app="mailer"))
    await asyncio.sleep(0.5)
    mailer.worker.kill()
    await mailer.call("start", request("w", "not/matched", 0))
    late = st.Command(app_id="mailer", instance_id="w", terminate={}, checked_name="")
    with pytest.raises(Unavailable, match="just been started"):
        await mailer.process.call(mailer.engine.perform, late)
    await mailer.call("terminate", "w", '"private"', False)
    with pytest.raises(WorkflowAccessPolicyDenied):
        await waiting


@simulated(schedulers=1)
async def test_work_that_was_accepted_is_not_checked_again(lab):
    orders, mailer = await deploy(lab, may_call("echo"))
    await lab.start("w", "guarded", {"app": "mailer", "seconds": 40})
    await lab.bodies_running(1)
    await grant(mailer)
    orders.start()  # It no longer knows that its request arrived, and sends it again.
    assert await lab.output("w", within=45) == "done"
    assert lab.body_starts("w") == [1]


@simulated(schedulers=1)
async def test_a_denied_detached_workflow_or_scheduled_run_is_reported_and_given_up(lab):
    orders, mailer = await deploy(lab, may("schedule", "other"))
    spec = pb.WorkflowSchedule(name="s", workflowName="chain", targetAppID="mailer", repeats=1)
    spec.schedule = "@every 1s"
    await orders.process.call(orders.engine.schedules().create, Definition(spec=spec), False)

    def detach(draft):
        start = st.Start(event={"name": "fan"}, origin=children.origin_of(draft, 9))
        start.origin.detached = True
        draft.send(st.Command(app_id="mailer", instance_id="d", receipt="r", start=start))

    await lab.begin("w", "approval", 0)
    await lab.plant("w", detach)
    await lab.approve("w")
    await settled(lab)
    for name in ("chain", "fan"):
        assert any(f"operation 'schedule' on workflow '{name}'" in line for line in lab.warnings)
    assert statuses(mailer) == []


@simulated(schedulers=1)
async def test_a_recursive_terminate_or_purge_reaches_children_only_if_it_is_allowed(lab):
    orders, mailer = await deploy(lab, may("schedule"))
    await lab.start("w", "spawner", {"rounds": 2, "app": "mailer"})
    await until(lambda: statuses(mailer) == [Status.RUNNING] * 2, 5)
    await orders.call("terminate", "w", None, True)
    await settled(lab)
    assert statuses(mailer) == [Status.RUNNING] * 2
    assert sum("denied the terminate of a child" in line for line in lab.warnings) == 2

    for child in ("w/1", "w/2"):
        await mailer.call("terminate", child, None, True)
    with pytest.raises(WorkflowAccessPolicyDenied, match="descendant 'w/"):
        await orders.call("purge", "w", True, False)
    assert lab.status("w") == Status.TERMINATED

    await grant(mailer, may("schedule terminate purge"))
    assert await orders.call("purge", "w", True, False) == 3
    await lab.start("x", "spawner", {"rounds": 2, "app": "mailer"})
    await until(lambda: statuses(mailer) == [Status.RUNNING] * 2, 5)
    await orders.call("terminate", "x", None, True)
    await until(lambda: statuses(mailer) == [Status.TERMINATED] * 2, 5)

    await grant(mailer)
    assert await orders.call("purge", "x", True, True) == 1
    await settled(lab)
    assert statuses(mailer) == [Status.TERMINATED] * 2


@simulated(schedulers=1)
async def test_replies_repairs_and_trees_concern_only_the_senders_own_work(lab):
    _, mailer = await deploy(lab)
    await lab.begin("local", "chain", {"steps": 1, "seconds": 60})
    await lab.begin("parent", "tree", {"children": 1})
    await asyncio.sleep(1)
    local, parent = (lab.store.rows[each].execution_id for each in ("local", "parent"))
    child = next(each for each in lab.store.rows if each not in ("local", "parent"))
    ended = pb.HistoryEvent(childWorkflowInstanceCompleted={"taskScheduledId": 1})
    commits = lab.store.commits

    async def send(instance_id, **kind):
        command = st.Command(app_id="orders", instance_id=instance_id, **kind)
        return await mailer.process.call(mailer.engine._router.send, command)

    for reply in (
        await send("parent", notice=st.Notice(execution_id=parent, action_id=1, event=ended)),
        await send(
            "local", stall_report={"execution_id": local, "action_id": 1, "corruption": "x"}
        ),
        await send("local", resolve=st.Resolve(task_id=1, execution_id=local, error="x")),
        await send("local", retry=st.Retry()),
        await send("parent", tree=st.Tree()),
    ):
        assert reply.error == DENIED[0]
    gone = st.Purge(only_from={"app_id": "mailer"})
    for kind in {"notice": st.Notice()}, {"purge": gone}:
        await send("unused", receipt="another app's", expires_at=2**62, **kind)
    assert not (await send("parent", tree=st.Tree(children={"limit": 1}))).tree
    assert not (await send(child, tree=st.Tree(parent_id="parent"))).tree
    assert lab.store.commits == commits


@simulated(schedulers=1)
async def test_under_an_invalid_policy_a_call_waits_visibly_and_does_not_fail(lab):
    orders, mailer = await deploy(lab)
    await grant(mailer, incomplete=True)
    await lab.start("w", "guarded", {"app": "mailer"})
    await until(lambda: any("invalid WorkflowAccessPolicy" in line for line in lab.warnings), 15)
    assert orders.metric("undelivered_messages", target_app_id="mailer") == 1
    await grant(mailer, may_call("echo"))
    assert await lab.output("w", within=3) == "done"


@simulated(schedulers=1)
async def test_without_mtls_other_apps_are_denied_and_replicas_and_replies_are_not(lab):
    network, host = lab.world.network, lab.world.network.host
    network.host = lambda name, _identity: host(name)
    await asyncio.sleep(0.1)
    lab.world.schedulers[0].start()
    orders, mailer = await deploy(lab, may_call("echo"))
    assert await outcome(lab, "a") == DENIED

    mailer.reconfigure(access=None)
    replica = await lab.add_replica()
    instance_id = lab.id_on(replica)
    await orders.call("start", request(instance_id, "guarded", {"app": "mailer"}))
    assert await lab.output(instance_id, within=5) == "done"


@simulated(schedulers=1)
async def test_requires_counts_only_history_that_its_app_has_signed(lab, tmp_path):
    checked = may_call("echo", caller="mailer", requires=["activity.completed echo orders"])
    orders, mailer = await deploy(lab, may("schedule"), offload=offload())
    bank = lab.world.app("bank").add_sidecar(access=access(checked))
    await lab.world.ready()
    authority = Authority(tmp_path / "ours")

    def sign(sidecar, app_id=None, issuer=authority):
        identity = Identity("default", app_id or sidecar.app.id)
        sidecar.engine.context.signer = Signer(issuer.issue(identity), None, identity, lab.clock)

    async def through_mailer(instance_id, **plan):
        """The history that counts is the grandparent's. Both apps on the way offload its result."""
        in_mailer = {"app": "mailer", "child": "guarded", "input": {"app": "bank"}}
        return await outcome(lab, instance_id, app=None, child="guarded", input=in_mailer, **plan)

    sign(orders)
    assert await through_mailer("the target does not sign", first="x") == DENIED
    sign(bank)
    assert await through_mailer("allowed", first="x" * 5000) == "done"
    assert await through_mailer("the step was left out") == DENIED
    sign(orders, "mailer")
    assert await through_mailer("another app signed", first="x") == DENIED
    assert any("propagated history verification failed" in line for line in lab.warnings)
    sign(orders, issuer=Authority(tmp_path / "theirs"))
    assert await through_mailer("an unknown CA", first="x") == DENIED
    orders.engine.context.signer = None
    sign(mailer)
    assert await through_mailer("the source does not sign", first="x") == DENIED

    bank.kill()  # The request is stored while nothing signs, and is signed when it is sent again.
    await lab.start("sent again", "guarded", {"app": "bank", "first": "x"})
    await asyncio.sleep(2)
    sign(orders)
    bank.start(access=access(checked | {"callers": [{"appID": "orders"}]}))
    await until(lambda: bank.engine, 1)
    sign(bank)
    assert await lab.output("sent again", within=30) == "done"
