"""A caller stays responsible for an activity in another app until it has the outcome."""

import asyncio

import pytest

from perdure_sidecar.core import commands
from perdure_sidecar.runtime.outbox import accepted
from perdure_sidecar.runtime.outbox.accepted import CHECK_INTERVAL
from perdure_sidecar.runtime.settings import Periods
from tests.recovery.lab import TAKEOVER, both_paths, simulated
from tests.simulation.audit import AuditedStore
from tests.simulation.loop import until


async def calling(lab, fast_path, seconds, steps=1):
    periods = Periods(reaper_idle_ttl=2, reaper_scan_interval=1, sweep_interval=6)
    [caller] = await lab.deploy(fast_path=fast_path, periods=periods)
    callee = lab.world.app("mailer").add_sidecar(fast_path=fast_path)
    await lab.world.ready()
    await lab.start("w", "fan", {"steps": steps, "seconds": seconds, "app": "mailer"})
    await lab.bodies_running(steps)
    return caller, callee


async def replace_with_an_empty_store(callee):
    callee.worker.kill()
    callee.kill()
    app = callee.app
    app.store = AuditedStore("another store", app.world.audit)
    successor = app.add_sidecar(fast_path=callee.settings.fast_path)
    await until(lambda: successor.up and successor.worker.connected, TAKEOVER)


@both_paths
@pytest.mark.parametrize("caller_is", ["unloaded", "restarted"])
@simulated(schedulers=1)
async def test_it_runs_again_soon_after_the_callee_loses_its_store(lab, fast_path, caller_is):
    caller, callee = await calling(lab, fast_path, seconds=15, steps=2)
    if caller_is == "unloaded":
        await until(lambda: caller.engine._cache.peek("w") is None, 10)
    else:
        await caller.stop()
        caller.start()
        await lab.balanced()
        await asyncio.sleep(1)

    await replace_with_an_empty_store(callee)
    await until(lambda: lab.body_starts("w") == [2, 2], CHECK_INTERVAL + 2)
    assert await lab.output("w", within=16) == [0, 1]
    await until(lambda: not lab.store.unsettled(), 1)


@both_paths
@simulated(schedulers=1)
async def test_a_durable_callee_runs_it_once_though_its_caller_restarts(lab, fast_path):
    caller, callee = await calling(lab, fast_path, seconds=15)
    caller.kill()
    caller.start()
    assert await lab.output("w", within=16) == [0]
    assert lab.body_starts("w") == [1]
    await until(lambda: not callee.app.store.unsettled(), 2)


@both_paths
@simulated(schedulers=1)
async def test_while_all_is_well_it_costs_no_write_and_one_call_for_the_whole_app(
    lab, fast_path, monkeypatch
):
    caller, callee = await calling(lab, fast_path, seconds=22, steps=10)
    await asyncio.sleep(3)
    kinds, apply = [], commands.apply

    def noted(draft, command, *rest):
        kinds.append(command.WhichOneof("kind"))
        return apply(draft, command, *rest)

    monkeypatch.setattr(commands, "apply", noted)
    commits = lab.store.commits, callee.app.store.commits
    await asyncio.sleep(16)
    assert (lab.store.commits, callee.app.store.commits) == commits
    assert set(kinds) == {"notice"}
    assert len(kinds) <= 16 / CHECK_INTERVAL
    assert caller.metric("undelivered_messages") == 0

    await lab.output("w", within=10)
    await asyncio.sleep(2 * CHECK_INTERVAL)
    kinds.clear()
    await asyncio.sleep(2 * CHECK_INTERVAL)
    assert kinds == []


@both_paths
@pytest.mark.parametrize("replaced", [False, True], ids=["kept", "replaced"])
@simulated(schedulers=1)
async def test_a_callee_that_does_not_name_its_store_is_asked_again(
    lab, fast_path, replaced, monkeypatch
):
    apply = commands.apply

    def as_an_earlier_release(*arguments):
        reply = apply(*arguments)
        reply.ClearField("store_id")
        return reply

    monkeypatch.setattr(commands, "apply", as_an_earlier_release)
    monkeypatch.setattr(accepted, "RESEND_INTERVAL", 5)
    _, callee = await calling(lab, fast_path, seconds=12)
    if replaced:
        await replace_with_an_empty_store(callee)
        await until(lambda: lab.body_starts("w") == [2], 5 + CHECK_INTERVAL)
    assert await lab.output("w", within=13) == [0]
    assert lab.body_starts("w") == [1 + replaced]


@both_paths
@simulated(schedulers=1)
async def test_it_does_not_run_again_for_a_caller_that_was_terminated(lab, fast_path):
    _, callee = await calling(lab, fast_path, seconds=100)
    await lab.call("terminate", "w", None, True)
    await replace_with_an_empty_store(callee)
    await asyncio.sleep(10)
    assert lab.body_starts("w") == [1]
