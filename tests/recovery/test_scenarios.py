"""Faults that have hit durable workflows in production, each on a cluster and on both paths."""

import asyncio
from contextlib import suppress
from itertools import cycle

import pytest

from perdure_sidecar.core.errors import Unavailable
from perdure_sidecar.core.records import TERMINAL, Section, Status
from perdure_sidecar.runtime.settings import Limit
from tests.recovery.lab import TAKEOVER, both_paths, now, simulated
from tests.recovery.meddling import HeldTurns, after_commit, writes_to
from tests.simulation.clients import request
from tests.simulation.loop import Gone, until


def labels(steps):
    return [str(i) for i in range(steps)]


@pytest.mark.slow
@both_paths
@simulated(schedulers=3)
async def test_scheduler_dies_between_commit_and_wake_up(lab, fast_path):
    sidecars = await lab.deploy(2, fast_path=fast_path, retention=10)

    async def start(order, delay):
        await asyncio.sleep(delay)
        while True:
            via = await until(lambda: [sidecar for sidecar in sidecars if sidecar.up], within=30)
            with suppress(Gone, Unavailable):
                return await via[0].call("start", request(order, "sleeper", 2))
            order += "+"  # The start that failed may have been stored.

    starts = asyncio.gather(*(start(f"w{i}", i * 0.4) for i in range(60)))
    for number, scheduler in zip(range(6), cycle(lab.world.schedulers)):
        victims = [scheduler, *([sidecars[number % 2]] if number % 3 == 1 else [])]
        killed = after_commit(lab.store, lambda _: True, lambda v=victims: [n.kill() for n in v])
        await killed.wait()
        await asyncio.sleep(3)
        for victim in victims:
            victim.start()
        await asyncio.sleep(1)
    acknowledged = await starts

    assert await lab.outputs(acknowledged, within=TAKEOVER + 3) == ["after"] * 60
    await until(lambda: {lab.status(i) for i in lab.store.runs} == {Status.PURGED}, within=11)
    assert {len(runs) for runs in lab.store.runs.values()} == {1}


@both_paths
@pytest.mark.parametrize("victim", ["parent's", "child's"])
@simulated(schedulers=1)
async def test_crash_while_creating_a_child(lab, fast_path, victim):
    """With no retention, a child on a live host has run and gone before its start is repeated."""
    ours, theirs = await lab.deploy(2, fast_path=fast_path, retention=0)
    parent, child = lab.id_on(ours, "parent"), lab.id_on(theirs, "child")
    dying = ours if victim == "parent's" else theirs
    killed = after_commit(lab.store, lambda write: write.instance_id == child, dying.kill)
    await lab.start(parent, "parent", {"child_id": child, "steps": 1})
    await killed.wait()
    assert (await lab.snapshot(parent)).entries[Section.OUTBOX]

    assert await lab.output(parent, within=TAKEOVER) == ["0"]
    await asyncio.sleep(5)
    assert (len(lab.store.runs[child]), lab.body_starts(child)) == (1, [1])
    assert lab.store.unsettled() == []


@both_paths
@simulated(schedulers=1)
async def test_two_owners_of_one_instance(lab, fast_path):
    frozen, other = await lab.deploy(2, fast_path=fast_path)
    order = await lab.begin(lab.id_on(frozen), "chain", {"steps": 4, "seconds": 3})
    held = HeldTurns(frozen)
    await held.caught()
    stale_writes, thaw, commit = [], asyncio.Event(), lab.store.commit

    async def commit_after_the_thaw(write):
        lab.store.commit = commit
        frozen.process.pause()
        await thaw.wait()
        [outcome] = await asyncio.gather(commit(write), return_exceptions=True)
        stale_writes.append(type(outcome).__name__)
        raise outcome

    lab.store.commit = commit_after_the_thaw
    await held.release()
    await until(lambda: other.engine.context.owns(order), within=TAKEOVER)
    await until(lambda: "taskCompleted" in lab.kinds(order), within=4)
    thaw.set()
    frozen.process.resume()

    assert await lab.output(order, within=10) == labels(4)
    assert stale_writes == ["Conflict"]
    assert lab.kinds(order).count("taskCompleted") == 4


@both_paths
@pytest.mark.parametrize("outage", [0, 2, 8])
@simulated(schedulers=1)
async def test_reconnect_during_an_activity(lab, fast_path, outage):
    """The longest outage outlasts the lease, so the instance moves away and back each time."""
    host, _ = await lab.deploy(2, fast_path=fast_path)
    lab.world.bodies.strict = True
    seconds, network = max(30, 6 * (outage + 3)), lab.world.network
    order = await lab.begin(lab.id_on(host), "chain", {"steps": 1, "seconds": seconds})
    due = now() + seconds
    for _ in range(5):
        await asyncio.sleep(3)
        network.refuse(host.name, lab.world.schedulers[0].name)
        await asyncio.sleep(outage)
        network.heal()

    assert await lab.output(order, within=due + 1 - now()) == ["0"]
    assert lab.body_starts(order) == [1]


@both_paths
@simulated(schedulers=1)
async def test_rolling_restart_with_repeated_results(lab, fast_path):
    sidecars = await lab.deploy(3, fast_path=fast_path)
    world = lab.world
    world.bodies.strict, world.doubled_answers, world.astray_answers = True, 0.5, 0.3
    orders = [await lab.begin(f"w{i}", "chain", {"steps": 20, "seconds": 0.5}) for i in range(9)]
    for sidecar in sidecars:
        await asyncio.sleep(1)
        assert not any(lab.status(order) in TERMINAL for order in orders)
        await sidecar.stop()
        sidecar.start()
        await lab.balanced()

    assert await lab.outputs(orders, within=12) == [labels(20)] * 9
    assert [lab.body_starts(order) for order in orders] == [[1] * 20] * 9
    commits = lab.store.commits
    await asyncio.sleep(25)
    assert lab.store.commits == commits


@both_paths
@simulated(schedulers=1)
async def test_slow_activity_on_a_quiet_stream(lab, fast_path):
    """One runs beside its owner and one on the other replica."""
    owner, _ = await lab.deploy(2, fast_path=fast_path, activity_limit=Limit(1))
    order = await lab.begin(lab.id_on(owner), "fan", {"steps": 2, "seconds": 320})
    assert await lab.output(order, within=321) == [0, 1]
    assert (lab.body_starts(order), lab.recoveries()) == ([1, 1], {})
    await lab.start("next", "chain", {"steps": 1})
    assert await lab.output("next", within=0.5) == ["0"]


@both_paths
@simulated(schedulers=1)
async def test_terminating_a_busy_tree_with_a_childs_host_down(lab, fast_path):
    ours, _, down = await lab.deploy(3, fast_path=fast_path)
    durations = [2 + i * 0.02 for i in range(25)] + [3600] * 25
    root = await lab.begin(lab.id_on(ours), "busy_tree", durations)
    children = [f"{root}:{i + 1:04x}" for i in range(50)]
    await until(lambda: sum(lab.status(c) == Status.COMPLETED for c in children) >= 5, within=4)
    stranded = [child for child in children[25:] if lab.app.owner_of(child) is down]
    down.kill()

    await asyncio.wait_for(lab.call("terminate", root, None, True), 0.5)
    assert lab.status(root) == Status.TERMINATED
    await asyncio.sleep(1)
    assert [c for c in children[25:] if lab.status(c) == Status.RUNNING] == stranded != []
    await until(lambda: not lab.store.unsettled(), TAKEOVER, lab.store.unsettled)
    assert {lab.status(child) for child in children[25:]} == {Status.TERMINATED}
    assert {lab.status(child) for child in children[:25]} <= {Status.TERMINATED, Status.COMPLETED}


@pytest.mark.slow
@both_paths
@pytest.mark.parametrize("save", ["scheduling", "gathering"])
@simulated()
@pytest.mark.sampled
async def test_fan_out_of_a_thousand_with_a_crash_during_a_save(lab, fast_path, save):
    [sidecar] = await lab.deploy(fast_path=fast_path)

    def is_the_save(write):
        wanted = "taskScheduled" if save == "scheduling" else "taskCompleted"
        return writes_to(write, Section.HISTORY) and wanted in lab.kinds("w")

    killed = after_commit(lab.store, is_the_save, sidecar.kill)
    await lab.start("w", "fan", {"steps": 1000})
    await killed.wait()
    assert lab.kinds("w").count("taskScheduled") == 1000
    execution = lab.store.last("w")
    recorded = [i for i in range(1000) if lab.store.has_outcome(execution.execution_id, i + 1)]
    sidecar.start()

    assert await lab.output("w", within=5) == list(range(1000))
    starts = lab.body_starts("w")
    assert bool(recorded) == (save == "gathering")
    assert [i for i in recorded if starts[i] != 1] == []
    assert await lab.call("purge", "w", True, False) == 1
    await asyncio.sleep(3)
    assert (await lab.snapshot("w"), await lab.reminders.stored()) == (None, [])


@both_paths
@pytest.mark.parametrize("cut", ["refuse", "drop"])
@simulated(schedulers=2)
async def test_control_plane_goes_away(lab, fast_path, cut):
    first, second = await lab.deploy(2, fast_path=fast_path)
    sleepers = [await lab.begin(f"timer{i}", "approval", 15) for i in range(4)]
    waiting = await lab.begin(lab.id_on(second), "approval", 0)
    for sidecar in (first, second):
        for scheduler in lab.world.schedulers:
            getattr(lab.world.network, cut)(sidecar.name, scheduler.name)
    back = now() + 60

    started = []
    for _ in range(5):
        async with asyncio.timeout(1):
            for owner in (first, second):
                plan = request(lab.id_on(owner, "during"), "chain", {"steps": 2})
                started.append(await first.call("start", plan))
            assert await first.call("get", waiting, False)
        await asyncio.sleep(8)
    await asyncio.wait_for(first.call("raise_event", waiting, "approve", '"yes"'), 1)
    if fast_path:
        await lab.outputs([*started, waiting], within=1)
    await asyncio.sleep(back - now())
    lab.world.network.heal()

    outputs = await lab.outputs([*sleepers, waiting, *started], within=5)
    assert outputs == ["timed out"] * 4 + ["yes"] + [labels(2)] * 10
    await asyncio.sleep(back + 5 - now())
    for sidecar in (first, second):
        assert (sidecar.up, len(sidecar.jobs.connected_addresses)) == (True, 2)
    await lab.start("after", "sleeper", 1)
    assert await lab.output("after", within=2) == "after"


@both_paths
@pytest.mark.parametrize("workflows", [1, 4])
@simulated(schedulers=1)
async def test_busy_replica_next_to_idle_ones(lab, fast_path, workflows):
    busy, *_ = await lab.deploy(4, fast_path=fast_path, activity_limit=Limit(1))
    plan = {"steps": 4 // workflows, "seconds": 30}
    orders = [await lab.begin(lab.id_on(busy), "fan", plan) for _ in range(workflows)]
    await lab.bodies_running(4, within=1)
    assert [sidecar.engine._dispatcher.activities.out for sidecar in lab.app.sidecars] == [1] * 4
    assert await lab.outputs(orders, within=31) == [list(range(4 // workflows))] * workflows


@both_paths
@simulated(schedulers=2)
async def test_etcd_wiped_under_sleeping_timers(lab, fast_path):
    """They are due during the recovery, within the sweep's horizon, and beyond it."""
    await lab.deploy(2, fast_path=fast_path, retention=20)
    began, naps = now(), {"soon": 8, "later": 40, "beyond": 140}
    await lab.begin("ended", "chain", {"steps": 0})
    for order, seconds in naps.items():
        await lab.begin(order, "sleeper", seconds)
    await asyncio.sleep(5)
    assert (await lab.reminders.stored()).count("timer") == 2
    lab.world.etcd.wipe()

    async def sleeps_and_is_retained(order, seconds, delay):
        await lab.outputs([order], within=began + seconds + delay - now())
        ended = now() if seconds else began
        await lab.reaches(order, Status.PURGED, within=21)
        assert now() - ended == pytest.approx(20, abs=0.5)

    await asyncio.gather(
        sleeps_and_is_retained("ended", 0, 0),
        sleeps_and_is_retained("soon", 8, TAKEOVER),
        sleeps_and_is_retained("later", 40, 1),
        sleeps_and_is_retained("beyond", 140, 1),
    )
    assert [lab.body_starts(order) for order in naps] == [[1, 1]] * 3


@both_paths
@simulated(schedulers=1)
async def test_replica_added_during_a_60_second_activity(lab, fast_path):
    await lab.deploy(2, fast_path=fast_path)
    lab.world.bodies.strict = True
    orders = [await lab.begin(f"w{i}", "chain", {"steps": 1, "seconds": 60}) for i in range(12)]
    due = now() + 60
    await asyncio.sleep(5)
    newcomer = await lab.add_replica()
    assert newcomer in map(lab.app.owner_of, orders)

    assert await lab.outputs(orders, within=due + 1 - now()) == [["0"]] * 12
    assert [lab.body_starts(order) for order in orders] == [[1]] * 12
    assert lab.drives("claim_evicted") == 0


@both_paths
@simulated(schedulers=1)
async def test_id_reused_inside_the_retention_window_leaves_no_cleanup_job(lab, fast_path):
    await lab.deploy(fast_path=fast_path, retention=10)
    await lab.begin("w", "chain", {"steps": 0})
    await asyncio.sleep(5)
    await lab.begin("w", "chain", {"steps": 1, "seconds": 30})
    await asyncio.sleep(1)
    assert "retention" not in await lab.reminders.stored()
    assert await lab.output("w", within=30) == ["0"]
    ended = now()
    await lab.reaches("w", Status.PURGED, within=10.5)
    assert now() - ended == pytest.approx(10, abs=0.2)
    assert lab.reminders.fires("retention") == 1


@both_paths
@simulated()
async def test_timeouts_of_a_chat_loop_do_not_pile_up_in_the_scheduler(lab, fast_path):
    await lab.deploy(fast_path=fast_path)
    await lab.begin("w", "chat", 5)
    for _ in range(40):
        await asyncio.sleep(1)
        assert (await lab.reminders.stored()).count("timer") == 1
        await lab.approve("w")
    assert await lab.output("w", within=5.5) == 40
    await asyncio.sleep(1)
    assert (lab.reminders.fires("timer"), await lab.reminders.stored()) == (1, [])
