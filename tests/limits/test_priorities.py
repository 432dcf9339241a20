"""Priorities in the simulation, as the order in which workers receive work."""

import asyncio

import pytest

from perdure.limits import WORKFLOW
from perdure_sidecar.runtime.dispatch.queue import MOST_PASSED
from perdure_sidecar.runtime.dispatch.workers import TURN_WINDOW
from perdure_sidecar.runtime.settings import Limit
from tests.limits.policies import activity, deploy, edit, fan, received, workflow
from tests.recovery.lab import both_paths, simulated
from tests.simulation.loop import until
from tests.support.scale import sized

BULK, URGENT = activity("bulk", priority=5), activity("urgent", priority=1)


def names(sidecar, since=0):
    return [item.name for item in received(sidecar)[since:]]


async def queued(lab, priority, number, kind="activity"):
    def waiting():
        return lab.app.metric("priority_waiting", kind=kind, priority=str(priority))

    await until(lambda: waiting() >= number, 30, waiting)


async def goes_next(lab, sidecar):
    await fan(lab, lab.id_on(sidecar), "urgent", 1)
    await queued(lab, 1, 1)
    before = len(received(sidecar))
    await until(lambda: len(received(sidecar)) > before, 10)
    return names(sidecar, before)[0] == "urgent"


@both_paths
@simulated()
async def test_urgent_work_gets_the_next_slot_and_the_backlog_still_advances(lab, fast_path):
    [sidecar] = await deploy(lab, BULK, URGENT, window=2, fast_path=fast_path)
    backlog = sized(usual=200, full=10_000)
    for i in range(backlog // 50 + 1):
        await fan(lab, f"bulk-{i}", "bulk", 50, seconds=3)
    await queued(lab, 5, backlog)
    assert await goes_next(lab, sidecar)

    await fan(lab, "flood", "urgent", 60, seconds=0.1)
    await queued(lab, 1, 50)
    before = len(received(sidecar))
    await until(lambda: len(received(sidecar)) >= before + 40, 30)
    assert names(sidecar, before)[:40].count("bulk") == 40 // (MOST_PASSED + 1)


@pytest.mark.parametrize(
    ("entries", "settings"),
    [
        ((), {"activity_limit": Limit(1)}),
        ((), {"global_activity_limit": Limit(1)}),
        ((activity("*", 1, per=2),), {}),
    ],
    ids=["local limit", "global limit", "rate"],
)
@simulated(schedulers=1)
async def test_it_orders_whatever_the_work_waits_for(lab, entries, settings):
    [sidecar] = await deploy(lab, BULK, URGENT, *entries, **settings)
    await fan(lab, "bulk", "bulk", 10, seconds=2)
    await until(lambda: received(sidecar), 10)
    assert await goes_next(lab, sidecar)


@simulated()
async def test_no_priority_starves_under_more_urgent_ones(lab):
    entries = [activity(f"p{n}", priority=n) for n in (1, 3, 5)]
    [sidecar] = await deploy(lab, *entries, window=1)
    for name in ("p5", "p3", "p1"):
        await fan(lab, name, name, 40, seconds=1)
    await until(lambda: len(received(sidecar)) > 34, 40)
    assert [names(sidecar, 1)[:33].count(name) for name in ("p1", "p3", "p5")] == [27, 3, 3]


@simulated()
async def test_unrelated_traffic_neither_promotes_nor_starves_work_behind_a_rate(lab):
    entries = (activity("[bu]*", 2), BULK, URGENT, activity("echo", priority=2))
    [sidecar] = await deploy(lab, *entries)
    await asyncio.sleep(1)
    for name, steps in (("bulk", 10), ("urgent", 30)):
        await fan(lab, name, name, steps)
    await lab.start("other", "chain", {"steps": 80, "seconds": 0.05})
    await asyncio.sleep(10.5)
    limited = [name for name in names(sidecar) if name != "echo"]
    assert limited[2:22].count("bulk") == 2


@simulated(schedulers=1)
async def test_urgent_work_is_delegated_first(lab):
    owner, host = await deploy(lab, BULK, URGENT, sidecars=2, window=1)
    await fan(lab, lab.id_on(owner), "bulk", 1, seconds=100)
    await lab.bodies_running(1)
    await fan(lab, lab.id_on(owner), "bulk", 10, seconds=1)
    await lab.bodies_running(2)
    await fan(lab, lab.id_on(owner), "urgent", 1)
    await until(lambda: len(received(host)) > 1, 2)
    assert names(host)[:2] == ["bulk", "urgent"]


@both_paths
@simulated()
async def test_turns_go_by_priority_and_a_worker_has_only_a_window_of_them(lab, fast_path):
    [sidecar] = await deploy(lab, workflow("fan", priority=1), fast_path=fast_path)
    sidecar.worker.turn_seconds = 2
    for i in range(3 * TURN_WINDOW):
        await lab.start(f"w{i}", "chain", {"steps": 0})
    await fan(lab, "urgent", "echo", 0)
    await queued(lab, 1, 1, WORKFLOW)
    explained = await lab.call("explain", f"w{TURN_WINDOW}")
    assert "number 2 in this sidecar's queue at priority 3" in explained.waits[0].detail
    await lab.output("urgent", within=4.5)
    assert received(sidecar, WORKFLOW)[TURN_WINDOW].instance_id == "urgent"


@pytest.mark.parametrize(
    ("entries", "expected"),
    [((), 1), ((workflow("chain", priority=4),), 4), ((activity("echo", priority=2),), 2)],
    ids=["inherited", "the child's own", "the activity's own"],
)
@simulated()
async def test_children_and_activities_inherit_a_priority_also_after_a_restart(
    lab, entries, expected
):
    [sidecar] = await deploy(lab, workflow("family", priority=1), *entries, window=1)
    await fan(lab, "blocker", "mail", 1, seconds=1000)
    await lab.bodies_running(1)
    await lab.start("parent", "family", {"children": 3})
    await queued(lab, expected, 3)
    await lab.call("terminate", "blocker", None, False)
    sidecar.start(activity_limit=Limit(0))
    await lab.balanced()
    await queued(lab, expected, 3)


@simulated()
async def test_an_edit_reorders_what_is_queued_and_explain_estimates_the_wait(lab):
    [sidecar] = await deploy(lab, BULK, window=1)
    await fan(lab, "ahead", "echo", 30, seconds=1)
    await fan(lab, "w", "bulk", 1)
    await asyncio.sleep(5.5)
    [wait] = (await lab.call("explain", "w")).waits
    assert "number 25 in this sidecar's queue at priority 5, and should start in" in wait.detail
    assert (wait.until - lab.clock.now()) / 1e6 == pytest.approx(25, abs=3)
    await edit(lab, activity("bulk", priority=1))
    await lab.output("w", within=1)
    await edit(lab)
    await lab.output("ahead", within=2)
    assert sidecar.metric("priority_waiting") == 0


@simulated()
async def test_the_pace_of_other_activities_gives_no_estimate_behind_a_full_limit(lab):
    await deploy(lab, BULK, window=8, activity_limit=Limit(1))
    await fan(lab, "quick", "echo", 10)
    await lab.output("quick", within=10)
    await fan(lab, "stuck", "bulk", 1, seconds=1000)
    await lab.bodies_running(1)
    await fan(lab, "w", "bulk", 1)
    await queued(lab, 5, 1)
    [wait] = (await lab.call("explain", "w")).waits
    assert "number 1 in this sidecar's queue at priority 5." in wait.detail
    assert not wait.until
