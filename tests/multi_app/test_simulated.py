"""Workflows that span apps, in the simulated cluster."""

import asyncio

import pytest

from perdure.limits import ACTIVITY, LimitKey
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core.errors import (
    AlreadyExists,
    InvalidRequest,
    NotFinished,
    Unavailable,
    Unsupported,
)
from perdure_sidecar.core.records import Status
from perdure_sidecar.runtime import retry
from perdure_sidecar.runtime.settings import Limit
from tests.simulation import loop
from tests.simulation.clients import request
from tests.simulation.loop import until
from tests.simulation.world import World


@pytest.fixture(params=[False, True], ids=["default", "fast"])
def simulate(request):
    """Runs a test with a sidecar of `orders`. The other app's gate is set the other way."""

    def run(test, schedulers=1):
        async def main():
            world = World(schedulers=schedulers)
            orders, mailer = (
                world.app("orders").add_sidecar(fast_path=request.param),
                world.app("mailer"),
            )

            async def start_mailer(**settings):
                sidecar = mailer.add_sidecar(fast_path=not request.param, **settings)
                await world.ready()
                return sidecar

            with world.watching_logs():
                await world.ready()
                await test(world, orders, start_mailer)
            assert world.audit.violations == []

        loop.run(main)

    return run


def status(sidecar, instance_id):
    execution = sidecar.app.store.last(instance_id)
    return execution and execution.status


async def output(sidecar, instance_id, within):
    await until(lambda: status(sidecar, instance_id) == Status.COMPLETED, within)
    return sidecar.app.store.last(instance_id).output


def test_a_first_step_in_an_absent_app_waits_visibly_and_blocks_nobody(simulate):
    async def test(world, orders, start_mailer):
        async with asyncio.timeout(1):
            await orders.call("start", request("w", "chain", {"steps": 2, "app": "mailer"}), 10)
        assert (await orders.call("get", "w", False)).workflowStatus == Status.RUNNING
        await orders.call("start", request("local", "chain", {"steps": 1}))
        assert await output(orders, "local", within=1) == ["0"]

        reads = []
        await asyncio.sleep(2)
        orders.link.on_request = reads.append
        await asyncio.sleep(60)
        assert orders.metric("undelivered_messages", target_app_id="mailer") == 1
        assert reads.count("load") < 10

        await start_mailer()
        assert await output(orders, "w", within=3) == ["0", "1"]
        assert orders.metric("undelivered_messages") == 0

    simulate(test)


def test_an_activity_finishes_while_its_caller_is_down_and_obeys_its_own_apps_limit(simulate):
    async def test(world, orders, start_mailer):
        world.bodies.limits["mailer", LimitKey(ACTIVITY)] = 2
        mailer = await start_mailer(global_activity_limit=Limit(2))
        plan = {"steps": 6, "seconds": 2, "app": "mailer"}
        await orders.call("start", request("w", "fan", plan))
        await until(lambda: world.bodies.live(mailer.app), 10)
        orders.kill()
        await until(lambda: mailer.metric("undelivered_messages", target_app_id="orders") == 6, 20)
        assert await mailer.call("list_ids", None, None) == ([], None)
        orders.start()
        assert await output(orders, "w", within=15) == list(range(6))
        assert list(world.bodies.starts.values()) == [1] * 6
        await until(lambda: not mailer.app.store.rows, 400)

    simulate(test)


def test_an_instance_that_shares_the_callers_id_is_kept_apart(simulate):
    async def test(world, orders, start_mailer):
        mailer = await start_mailer(activity_limit=Limit(1))
        await mailer.call("start", request("w", "approval", 0), 10)
        await orders.call("start", request("w", "fan", {"steps": 3, "seconds": 1, "app": "mailer"}))
        await until(lambda: world.bodies.live(mailer.app), 5)
        await mailer.call("terminate", "w", None, True)
        await mailer.call("purge", "w", True, True)
        assert await output(orders, "w", within=5) == [0, 1, 2]

    simulate(test)


def test_terminating_the_caller_withdraws_what_the_absent_app_never_got(simulate):
    async def test(world, orders, start_mailer):
        await orders.call("start", request("w", "chain", {"steps": 1, "app": "mailer"}), 10)
        await orders.call("terminate", "w", None, True)
        await start_mailer()
        await asyncio.sleep(70)
        assert not world.bodies.starts
        assert not orders.app.store.unsettled()

    simulate(test)


def test_a_child_whose_parent_was_terminated_while_its_app_was_away_takes_no_turn(simulate):
    async def test(world, orders, start_mailer):
        await orders.call("start", request("w", "family", {"children": 3, "app": "mailer"}), 10)
        await orders.call("terminate", "w", None, True)
        assert await orders.call("purge", "w", True, False) == 1
        mailer = await start_mailer()
        await until(lambda: len(mailer.app.store.runs) == 3, 5)
        for [[child]] in mailer.app.store.runs.values():
            kinds = [event.WhichOneof("eventType") for event in child.history]
            assert kinds == ["executionStarted", "executionTerminated", "executionCompleted"]

    simulate(test)


@pytest.mark.parametrize("terminated_first", [False, True])
def test_a_forced_purge_clears_away_a_call_to_a_misspelt_app(simulate, terminated_first):
    async def test(world, orders, start_mailer):
        start = request("w", "tree", {"children": 1, "app": "mialer"})
        await orders.call("start", start, 10)
        if terminated_first:
            await orders.call("terminate", "w", None, True)
        assert await orders.call("purge", "w", True, True) == 1
        await until(lambda: not orders.metric("undelivered_messages"), 2)
        assert not orders.app.store.rows

    simulate(test)


def test_work_that_a_running_app_keeps_refusing_is_logged(simulate, monkeypatch):
    warnings = []
    monkeypatch.setattr(retry.log, "log", lambda level, text, *a, **_: warnings.append(text % a))

    async def test(world, orders, start_mailer):
        (await start_mailer()).set_skew(200)
        await orders.call("start", request("w", "chain", {"steps": 1, "app": "mailer"}))
        await until(lambda: warnings, 15)
        assert "clocks agree" in warnings[0]

    simulate(test)


def test_terminate_and_purge_follow_children_into_another_app(simulate):
    async def test(world, orders, start_mailer):
        mailer = await start_mailer()
        children = ["w:0001", "w:0002"]
        await orders.call("start", request("w", "tree", {"children": 2, "app": "mailer"}), 10)
        await until(lambda: all(status(mailer, i) == Status.RUNNING for i in children), 2)
        state = await mailer.call("get", children[0], False)
        assert (state.parentInstanceId.value, state.parentAppId.value) == ("w", "orders")

        await orders.call("terminate", "w", None, False)
        with pytest.raises(NotFinished, match="w:000"):
            await orders.call("purge", "w", True, False)
        with pytest.raises(AlreadyExists, match="cannot recreate"):
            await orders.call("start", request("w", "approval", 0))
        assert await orders.call("purge", "w", True, True) == 3
        assert await mailer.call("list_ids", None, None) == ([], None)

        await orders.call("start", request("w", "tree", {"children": 2, "app": "mailer"}), 10)
        await orders.call("terminate", "w", None, True)
        await until(lambda: all(status(mailer, i) == Status.TERMINATED for i in children), 2)
        assert [len(mailer.app.store.runs[i]) for i in children] == [2, 2]

    simulate(test)


def test_every_client_call_can_name_another_app(simulate):
    async def test(world, orders, start_mailer):
        async def there(method, *args):
            return await orders.call(method, *args, app="mailer")

        with pytest.raises(Unavailable, match="No sidecar of app 'mailer' is running"):
            await there("get", "w", True)
        mailer = await start_mailer()
        await asyncio.sleep(1)

        await there("start", request("w", "approval", 600), 10)
        assert await orders.call("get", "w", True) is None
        await there("suspend", "w", None)
        assert (await there("get", "w", True)).workflowStatus == Status.SUSPENDED
        await there("resume", "w", None)
        await there("raise_event", "w", "approve", '"yes"')
        assert (await there("wait_for_completion", "w", True)).output.value == '"yes"'
        again = pb.RerunWorkflowFromEventRequest(sourceInstanceID="w", eventID=1, newInstanceID="x")
        assert await there("rerun", again) == "x"
        await there("terminate", "x", None, True)
        assert status(mailer, "x") == Status.TERMINATED
        assert await there("purge", "w", True, False) == 1
        assert await mailer.call("list_ids", None, None) == (["x"], None)
        assert not orders.app.store.rows

    simulate(test)


def test_calls_across_namespaces_and_to_impossible_apps_fail_clearly(simulate):
    async def test(world, orders, start_mailer):
        with pytest.raises(Unsupported, match="from namespace 'default' into 'prod'"):
            orders.engine.workflows("mailer", "prod")
        with pytest.raises(InvalidRequest, match="No app can have the ID"):
            orders.engine.workflows("mailer.prod")

        def into_prod(response):
            for action in response.actions:
                action.router.targetAppNamespace = "prod"
            return response

        orders.worker.meddle = into_prod
        for name, plan in (("chain", {"steps": 1}), ("tree", {"children": 1})):
            await orders.call("start", request(name, name, plan | {"app": "mailer"}))
            await until(lambda name=name: status(orders, name) == Status.FAILED, 2)
            assert "Run both apps in one namespace" in orders.app.store.last(name).output

    simulate(test)


def test_a_sidecar_on_its_own_says_why_it_cannot_reach_another_app(simulate):
    async def test(world, orders, start_mailer):
        with pytest.raises(Unavailable, match="--scheduler-host-address"):
            await orders.call("get", "w", True, app="mailer")
        await orders.call("start", request("w", "chain", {"steps": 1, "app": "mailer"}), 10)
        await until(lambda: orders.metric("undelivered_messages", target_app_id="mailer") == 1, 2)
        assert status(orders, "w") == Status.RUNNING

    simulate(test, schedulers=0)
