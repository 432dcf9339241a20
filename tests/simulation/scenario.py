"""One seed: a deployment, a workload and faults, then healing, then the final checks."""

import asyncio
from dataclasses import replace
from random import Random
from typing import NamedTuple

from perdure.limits import ACTIVITY, WORKFLOW, LimitKey, effective_limit
from perdure_sidecar.core.records import TERMINAL, Status
from perdure_sidecar.runtime.metrics import ACTIVITY_RECOVERIES, WAKE_RECOVERIES
from perdure_sidecar.runtime.settings import Limit, Periods
from tests.simulation import bad_workers, blobs, by_name, faults, loop, rates
from tests.simulation.clients import SCRIPTS, Client
from tests.simulation.schedules import STYLES, ScheduleKeeper
from tests.simulation.workflows import SECRET
from tests.simulation.world import World

CLIENTS = 16
STORM_SECONDS = 20
HEALING_SECONDS = 240
"""Enough for the longest workflow, a stale claim and a sweep, one after another."""


class Shape(NamedTuple):
    sidecars: int
    schedulers: int
    gate: str
    weather: str
    retention: float | None
    cache_bytes: int
    limit: int | None
    """On all activities. The others follow from it."""
    two_apps: bool
    offload_from: int | None
    """The threshold. At 1 every payload is a blob, and at 20 results and events are not."""
    timeouts: bool
    sweep_interval: float = 60
    """At 1, the longer timers and retentions begin as distant alarms."""
    max_running: int | None = None
    """With it, a crowd of workflows waits for slots, and another workflow times out."""
    rate: tuple | None = None
    """The count and the period of the rates. Workflows and activities then have priorities too."""
    schedules: tuple = ()
    """What is done to each of the schedules that run beside the clients."""
    signing: bool = False
    kinds: tuple = ()
    """The faults of a storm, if they are not left to the seed."""

    @classmethod
    def of(cls, seed):
        rng = Random(seed)
        sidecars, schedulers = rng.choice(((1, 0), (2, 1), (3, 2), (3, 3), (3, 3)))
        return cls(
            sidecars,
            schedulers,
            gate=rng.choice(("on", "off", "mixed")),
            weather=rng.choice(("calm", "rollout", *["bad workers"] * 3, *["storm"] * 8)),
            retention=rng.choice((None, 0, 3)),
            cache_bytes=rng.choice((64 << 20, 64 << 20, 0)),
            limit=rng.choice((None, None, 2, 7)),
            two_apps=bool(schedulers) and rng.random() < 0.4,
            offload_from=rng.choice((None, None, None, 1, 1, 20)),
            timeouts=rng.random() < 0.5,
            sweep_interval=rng.choice((60, 60, 1)),
            max_running=Random(f"maxRunning {seed}").choice((None, None, None, 1, 3)),
            rate=Random(f"rate {seed}").choice((None, None, None, (1, 0.2), (4, 1), (10, 2))),
            signing=seed % 4 == 1,
            schedules=tuple(Random(f"schedules {seed}").sample(STYLES, seed % 3)),
        )


class Report(NamedTuple):
    shape: Shape
    violations: list
    trace: int
    commits: int


def simulate(seed, shape=None):
    return loop.run(lambda: _simulate(seed, shape or Shape.of(seed)))


async def _simulate(seed, shape):
    world = World(seed, shape.schedulers)
    world.gate, world.expected_runs, world.abandoned = shape.gate, {}, []
    world.weather, world.audit.order.enabled = shape.weather, True
    with world.watching_logs():
        _deploy(world, shape)
        try:
            await world.ready()
            await _storm_and_heal(world, shape)
            _check_afterwards(world, shape)
        except* Exception as errors:
            stores = [app.store for app in world.apps.values()]
            left = [row[:-1] for store in stores for row in _unfinished(store, shape)]
            world.audit.check(False, f"no progress ({errors.exceptions[0]!r}): {left}")
        commits = sum(app.store.commits for app in world.apps.values())
        return Report(shape, list(world.audit.violations), world.audit.trace, commits)


def _deploy(world, shape):
    retention = {} if shape.retention is None else dict.fromkeys(TERMINAL, shape.retention)
    sizes = {"orders": shape.sidecars} | ({"mailer": 2} if shape.two_apps else {})
    for app_id, sidecars in sizes.items():
        offload = shape.offload_from and blobs.offload(shape.offload_from)
        policies = bad_workers.policies(shape.timeouts)
        app = world.app(app_id, retention, offload=offload, activity_policies=policies)
        app.signs = shape.signing
        if shape.max_running:
            entries = (*app.policy.workflow_policies, *by_name.policies(shape.max_running))
            app.policy = replace(app.policy, workflow_policies=entries)
            by_name.audit_max_running(app, shape.max_running)
        if shape.rate:
            rates.impose(app, *shape.rate)
        limits = _limits(world, app, shape) if shape.limit else {}
        for i in range(sidecars):
            fast_path = {"on": True, "off": False, "mixed": i % 2 == 0}[shape.gate]
            periods = Periods(sweep_interval=shape.sweep_interval)
            app.add_sidecar(
                fast_path=fast_path, cache_bytes=shape.cache_bytes, periods=periods, **limits
            )
    world.bodies.strict = shape.weather in ("calm", "rollout")
    world.bodies.outcomes_are_final = shape.weather == "bad workers"
    if shape.weather != "calm":
        world.doubled_answers = 0.1
        world.astray_answers = world.rng.choice((0, 0.3))


def _limits(world, app, shape):
    limits = {
        LimitKey(ACTIVITY): shape.limit * 2,
        LimitKey(ACTIVITY, "mail"): shape.limit,
        LimitKey(WORKFLOW): shape.limit,
        LimitKey(WORKFLOW, "chain"): 1,
    }
    for key, limit in limits.items():
        world.bodies.limits[app.id, key] = effective_limit(limit, shape.schedulers or 1)
    return {
        "global_activity_limit": Limit(shape.limit * 2, {"mail": shape.limit}),
        "global_workflow_limit": Limit(shape.limit, {"chain": 1}),
    }


async def _storm_and_heal(world, shape):
    rng = world.fork()

    async def client(number):
        await asyncio.sleep(rng.uniform(0, STORM_SECONDS * 0.75))
        callee = world.apps.get("mailer") if rng.random() < 0.6 else None
        await Client(world.apps["orders"], f"w{number}", callee).run(rng.choice(SCRIPTS))

    orders, mailer = world.apps["orders"], world.apps.get("mailer")
    keepers = [ScheduleKeeper(orders, s, rng.choice((None, mailer))) for s in shape.schedules]
    async with asyncio.timeout(None) as deadline:
        async with asyncio.TaskGroup() as clients:
            for number in range(CLIENTS):
                clients.create_task(client(number))
            if shape.max_running:
                for script in by_name.clients(world.apps["orders"], STORM_SECONDS * 0.75):
                    clients.create_task(script)
            for keeper in keepers:
                clients.create_task(keeper.run())
            if shape.weather == "rollout":
                await faults.Faults(world).cause(faults.ROUTINE, STORM_SECONDS, 1)
            elif shape.weather == "bad workers":
                kinds = shape.kinds or rng.sample(bad_workers.OF_WORKERS, rng.randint(1, 4))
                await faults.Faults(world).cause(kinds, STORM_SECONDS, 3)
            elif shape.weather == "storm":
                kinds = faults.OF_A_CLUSTER if shape.schedulers else faults.OF_ONE_SIDECAR
                # A few kinds at a time reach states that all of them together would trample.
                kinds = rng.sample(kinds, rng.randint(1, len(kinds)))
                kinds += rng.sample(bad_workers.OF_WORKERS, rng.choice((0, 0, 1, 2)))
                if shape.offload_from:
                    kinds += rng.sample(faults.OF_BLOBS, rng.randint(0, len(faults.OF_BLOBS)))
                kinds = shape.kinds or kinds
                world.rates.network_is_bad = any(k in faults.OF_THE_NETWORK for k in kinds)
                world.bodies.leases_can_lapse = any(kind in faults.CUT_OFF for kind in kinds)
                await faults.Faults(world).cause(kinds, STORM_SECONDS, rng.choice((0.5, 2)))
            deadline.reschedule(asyncio.get_running_loop().time() + HEALING_SECONDS)
            operator = asyncio.create_task(bad_workers.retry_crash_stalls(world))
        while any(_unfinished(app.store, shape) for app in world.apps.values()):
            for app, instance_id in world.abandoned:
                await Client(app, instance_id).terminate_if_live()
            await asyncio.sleep(0.5)
        operator.cancel()
        for keeper in keepers:
            keeper.check_afterwards()
        if shape.offload_from:
            await _outlast_orphans(world)


async def _outlast_orphans(world):
    for target in (app.store.target for app in world.apps.values()):
        while target.blobs.keys() - target.referenced():
            target.written_at.update(dict.fromkeys(target.blobs, 0))  # Quicker than waiting.
            await asyncio.sleep(1)


def _unfinished(store, shape):
    retained = [row for row in store.rows.values() if row.status != Status.PURGED]
    return store.unsettled() or (retained if shape.retention is not None else [])


def _check_afterwards(world, shape):
    check = world.audit.check
    for (store, instance_id), count in world.expected_runs.items():
        runs = len(store.runs.get(instance_id, ()))
        check(runs == count, f"{instance_id} was started {runs} times, and not {count}")
    for app, instance_id in world.abandoned:
        check(len(app.store.runs.get(instance_id, ())) <= 1, f"{instance_id} was started twice")
    for app in world.apps.values():
        for execution in app.store.executions.values():
            failed = execution.status == Status.FAILED
            check(not failed, f"{execution.instance_id} failed: {execution.output}")
            timed_out = {
                e.taskFailed.taskScheduledId for e in execution.history if e.HasField("taskFailed")
            }
            unrun = [
                number
                for kind, number in sorted(execution.asked)
                if kind == "task"
                and number not in timed_out
                and not world.bodies.starts[execution.instance_id, execution.execution_id, number]
            ]
            excused = execution.status == Status.TERMINATED
            check(excused or not unrun, f"{execution.instance_id}: tasks {unrun} never ran")
        if shape.weather == "calm":
            check(not app.metric("payload_sweeper_deleted_total"), "a blob was left to the sweeper")
            for name, statuses in (("wake", WAKE_RECOVERIES), ("activity", ACTIVITY_RECOVERIES)):
                for status in statuses:
                    count = app.metric(f"local_{name}_count", status=status)
                    check(not count, f"{status} was counted with nothing wrong")
    check(SECRET not in repr(vars(world.etcd)), "a payload entered etcd")
