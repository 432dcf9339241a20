"""Missing or changed code stalls a running workflow, and good code resumes it."""

import asyncio
from datetime import timedelta

import pytest
from dapr.ext.workflow._durabletask.task import TaskFailedError

from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core.policy import ActivityPolicy
from perdure_sidecar.core.records import Status
from tests.recovery.lab import both_paths, simulated
from tests.simulation.loop import until
from tests.simulation.workflows import FAILS, SECRET, step

STALL_IF_MISSING = {"activity_policies": (ActivityPolicy("*", on_missing="stall"),)}
ALL_HAVE_TIMEOUTS = {"activity_policies": (ActivityPolicy("*", timeout=1000),)}


def added_step(ctx, _):
    yield step(ctx, "check", name="check")
    yield step(ctx, "charge", name="charge")
    yield ctx.wait_for_external_event("approve")


def removed_step(ctx, _):
    yield ctx.wait_for_external_event("approve")
    return (yield step(ctx, "ship", name="ship"))


def raises_early(ctx, _):
    raise KeyError(SECRET)
    yield


def ends_early(ctx, _):
    yield step(ctx, "charge", name="charge")
    return "early"


def raises_at_the_end(ctx, _):
    yield step(ctx, "charge", name="charge")
    yield ctx.wait_for_external_event("approve")
    raise ValueError("out of stock")


async def waiting_order(lab, instance_id="w"):
    await lab.begin(instance_id, "order", None)
    await until(lambda: "timerCreated" in lab.kinds(instance_id), within=2)


async def redeploy(*workers, **release):
    for worker in workers:
        worker.redeploy(**release)
    await until(lambda: all(worker.connected for worker in workers), within=2)
    await asyncio.sleep(0.2)  # For the other replicas to hear of them.


@pytest.mark.parametrize(
    ("release", "reason"),
    [
        ({"code": {"order": added_step}}, pb.REPLAY_DIVERGED),
        ({"code": {"order": removed_step}}, pb.REPLAY_DIVERGED),
        ({"code": {"order": raises_early}}, pb.REPLAY_DIVERGED),
        ({"code": {"order": ends_early}}, pb.REPLAY_DIVERGED),
        ({"lacks": {"order"}}, pb.CODE_NOT_AVAILABLE),
    ],
)
@both_paths
@simulated()
async def test_a_bad_release_stores_nothing_and_a_rollback_undoes_it(
    lab, fast_path, release, reason
):
    [sidecar] = await lab.deploy(fast_path=fast_path)
    await waiting_order(lab)
    before = lab.kinds("w")
    await redeploy(sidecar.worker, **release)
    await lab.approve("w")

    stall = await lab.stall("w")
    await asyncio.sleep(100)
    assert stall.reason == reason
    assert SECRET not in stall.description
    assert lab.kinds("w") == [*before, "executionStalled"]
    await redeploy(sidecar.worker)
    assert await lab.output("w", within=2) == "ship"
    assert lab.body_starts("w") == [1, 1]


@both_paths
@simulated()
async def test_an_ordinary_exception_still_fails_the_workflow(lab, fast_path):
    [sidecar] = await lab.deploy(fast_path=fast_path)
    await waiting_order(lab)
    await redeploy(sidecar.worker, code={"order": raises_at_the_end})
    await lab.approve("w")
    await lab.reaches("w", Status.FAILED, within=2)


@simulated()
async def test_an_ordinary_exception_fails_a_workflow_whose_replay_is_slow(lab):
    [sidecar] = await lab.deploy()
    await waiting_order(lab)
    workers = [sidecar.worker, sidecar.add_worker()]
    await redeploy(*workers, code={"order": raises_at_the_end})
    for worker in workers:
        worker.turn_seconds = 25
    await lab.approve("w")
    await lab.reaches("w", Status.FAILED, within=300)


@pytest.mark.parametrize(("checks", "status"), [("a", Status.FAILED), ("b", Status.STALLED)])
@simulated()
async def test_a_failure_that_lists_no_patches_is_judged_by_the_patches_of_its_replay(
    lab, checks, status
):
    """The Python SDK answers so when the input to `continue_as_new` cannot be serialized."""

    def checking(patch):
        def meddle(response):
            if not any(action.HasField("completeWorkflow") for action in response.actions):
                response.version.patches.append(patch)
            return response

        return meddle

    [sidecar] = await lab.deploy()
    sidecar.worker.meddle = checking("a")
    await waiting_order(lab)
    await redeploy(sidecar.worker, code={"order": raises_at_the_end})
    sidecar.worker.meddle = checking(checks)
    await lab.approve("w")
    await lab.reaches("w", status, within=2)


@pytest.mark.parametrize(
    ("is_old_sdk", "went_on", "status"),
    [(True, False, Status.FAILED), (True, True, Status.STALLED), (False, False, Status.STALLED)],
)
@simulated()
async def test_a_retry_timeout_that_an_old_sdk_measures_in_real_time_fails_the_workflow(
    lab, is_old_sdk, went_on, status
):
    def in_time(ctx, _):
        try:
            yield step(ctx, FAILS)
        except TaskFailedError:
            if went_on:
                yield ctx.create_timer(timedelta(seconds=0))
                yield step(ctx, "refund")
            yield ctx.create_timer(timedelta(seconds=10))

    def too_late(ctx, _):
        yield step(ctx, FAILS)

    def without_origins(response):
        for action in response.actions:
            if is_old_sdk and action.HasField("createTimer"):
                action.createTimer.ClearField("origin")
        return response

    [sidecar] = await lab.deploy()
    sidecar.worker.meddle, sidecar.worker.code = without_origins, {"order": in_time}
    await lab.begin("w", "order", None)
    await asyncio.sleep(5)
    sidecar.worker.code = {"order": too_late}
    await lab.reaches("w", status, within=10)


@pytest.mark.parametrize("lacks", ["echo", "attempt"])
@simulated(schedulers=1)
async def test_work_that_waits_for_the_worker_with_its_code_holds_up_no_other(lab, lacks):
    owner, other = await lab.deploy(2, policy={"activities_per_worker": 1} | ALL_HAVE_TIMEOUTS)
    await redeploy(owner.worker, lacks={lacks})
    other.worker.deaf = True
    picky = [lab.id_on(owner, f"picky{number}-") for number in range(2 if lacks == "echo" else 102)]
    for instance_id in picky:
        await lab.start(instance_id, "attempt", {"name": "echo", "seconds": 0})
    await asyncio.sleep(1)

    await lab.start(instance_id := lab.id_on(owner), "fan", {"name": "other", "steps": 1})
    assert await lab.output(instance_id, within=1) == [0]
    other.worker.deaf = False
    assert set(await lab.outputs(picky, within=30)) == {"done"}


@pytest.mark.parametrize("release", [{"code": {"order": added_step}}, {"lacks": {"order"}}])
@simulated()
async def test_on_replay_error_fail_ends_it_as_daprd_does(lab, release):
    [sidecar] = await lab.deploy(policy={"on_replay_error": "fail"})
    await waiting_order(lab)
    await redeploy(sidecar.worker, **release)
    await lab.approve("w")
    await lab.reaches("w", Status.FAILED, within=2)


@both_paths
@simulated()
async def test_a_stall_describes_its_present_cause(lab, fast_path):
    [sidecar] = await lab.deploy(fast_path=fast_path)
    await waiting_order(lab)
    await redeploy(sidecar.worker, code={"order": added_step})
    await lab.approve("w")
    first = await lab.stall("w")
    await redeploy(sidecar.worker, code={"order": raises_early})
    await asyncio.sleep(1)

    second = await lab.stall("w")
    assert "check" in first.description
    assert "KeyError" in second.description
    assert second.since == first.since


@simulated()
async def test_a_generation_that_has_had_no_turn_stalls_like_any_running_workflow(lab):
    [sidecar] = await lab.deploy()
    await lab.begin("w", "collector", [])

    def drop_the_code_afterwards(response):
        sidecar.worker.lacks.add("collector")
        return response

    await asyncio.sleep(1)
    sidecar.worker.meddle = drop_the_code_afterwards
    await lab.call("raise_event", "w", "item", '"a"')
    assert (await lab.stall("w")).reason == pb.CODE_NOT_AVAILABLE
    sidecar.worker.meddle = lambda response: response
    await redeploy(sidecar.worker)
    await lab.call("raise_event", "w", "item", '"last"')
    assert await lab.output("w", within=2) == ["a"]


@pytest.mark.parametrize("lacks", ["chain", "echo"])
@pytest.mark.parametrize("where", ["same sidecar", "another replica"])
@both_paths
@simulated(schedulers=1)
async def test_work_goes_to_the_one_worker_that_has_the_code(lab, fast_path, where, lacks):
    sidecars = await lab.deploy(1 if where == "same sidecar" else 3, fast_path=fast_path)
    if where == "same sidecar":
        sidecars[0].add_worker()
    await redeploy(*(sidecar.worker for sidecar in sidecars[:2]), lacks={lacks})

    ids = [f"w{number}" for number in range(20)]
    await asyncio.gather(*(lab.start(i, "chain", {"steps": 2}) for i in ids))
    assert await lab.outputs(ids, within=5) == [["0", "1"]] * 20
    assert {count for i in ids for count in lab.body_starts(i)} == {1}


@pytest.mark.parametrize("lacks", ["chain", "echo"])
@both_paths
@simulated(schedulers=1)
async def test_a_new_instance_fails_once_every_worker_has_said_that_it_lacks_the_code(
    lab, fast_path, lacks
):
    workers = [sidecar.worker for sidecar in await lab.deploy(3, fast_path=fast_path)]
    await redeploy(*workers, lacks={lacks})
    await lab.start("w", "chain", {"steps": 1})

    await lab.reaches("w", Status.FAILED, within=3)
    assert all(lacks in [item.name for item in worker.received] for worker in workers)


@simulated(schedulers=1)
async def test_a_new_instance_does_not_fail_while_a_replica_cannot_be_asked(lab):
    owner, other = await lab.deploy(2)
    await redeploy(owner.worker, lacks={"chain"})
    instance_id = lab.id_on(owner)
    lab.world.network.drop(owner.name, other.name)
    await asyncio.sleep(15)
    await lab.start(instance_id, "chain", {"steps": 1})
    await asyncio.sleep(30)

    assert lab.status(instance_id) == Status.PENDING
    lab.world.network.heal()
    assert await lab.output(instance_id, within=30) == ["0"]


@both_paths
@simulated(schedulers=1)
async def test_good_code_on_another_replica_ends_a_stall(lab, fast_path):
    owner, other = await lab.deploy(2, fast_path=fast_path)
    await waiting_order(lab, instance_id := lab.id_on(owner))
    await redeploy(owner.worker, other.worker, code={"order": added_step})
    await lab.approve(instance_id)
    assert (await lab.stall(instance_id)).reason == pb.REPLAY_DIVERGED

    await redeploy(other.worker)
    assert await lab.output(instance_id, within=2) == "ship"


@pytest.mark.parametrize("replicas", [1, 3])
@both_paths
@simulated(schedulers=1)
async def test_on_missing_stall_keeps_the_activity_until_a_worker_has_it(lab, fast_path, replicas):
    sidecars = await lab.deploy(replicas, policy=STALL_IF_MISSING, fast_path=fast_path)
    await redeploy(*(sidecar.worker for sidecar in sidecars), lacks={"echo"})
    await lab.start(instance_id := lab.id_on(sidecars[0]), "chain", {"steps": 1, "seconds": 30})

    stall = await lab.stall(instance_id)
    assert stall.reason == pb.CODE_NOT_AVAILABLE
    assert f"resolve {instance_id} --task 1" in stall.remedy
    commits = lab.store.commits
    await asyncio.sleep(200)
    assert lab.store.commits == commits

    await lab.approve(instance_id)  # A turn for something else does not hide the stall.
    await redeploy(sidecars[0].worker, lacks={"echo"})  # Nor does other code that lacks it.
    await asyncio.sleep(5)
    assert await lab.stall(instance_id) == stall
    await redeploy(sidecars[-1].worker)
    await lab.reaches(instance_id, Status.RUNNING, within=3)
    assert await lab.output(instance_id, within=35) == ["0"]
    assert lab.body_starts(instance_id) == [1]


@both_paths
@simulated()
async def test_an_activity_that_nothing_waits_for_still_runs_after_the_rollback(lab, fast_path):
    [sidecar] = await lab.deploy(policy=STALL_IF_MISSING, fast_path=fast_path)
    await redeploy(sidecar.worker, lacks={"echo"})
    await lab.start("w", "impatient", 0)
    await lab.stall("w")
    await lab.approve("w")
    await lab.output("w", within=2)
    await redeploy(sidecar.worker, lacks={"echo"})
    await until(lambda: any("no workflow waits for" in line for line in lab.warnings), within=2)

    await redeploy(sidecar.worker)
    await until(lambda: not lab.store.rows["w"].needs_worker, within=2)
    assert lab.body_starts("w") == [1]


@simulated(schedulers=1)
async def test_an_activity_that_another_app_lacks_stalls_its_caller(lab):
    await lab.deploy()
    callee = lab.world.app("mailer", **STALL_IF_MISSING).add_sidecar()
    await lab.world.ready()
    await redeploy(callee.worker, lacks={"echo"})
    await lab.start("w", "chain", {"steps": 1, "app": "mailer"})

    stall = await lab.stall("w", within=10)
    await lab.approve("w")
    await asyncio.sleep(5)
    assert (await lab.stall("w"), stall.reason) == (stall, pb.CODE_NOT_AVAILABLE)
    await redeploy(callee.worker)
    assert await lab.output("w", within=5) == ["0"]
