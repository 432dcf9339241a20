"""What is done to the cluster. Each phase starts and ends with every process running."""

import re
import time
from contextlib import ExitStack, suppress

from perdure.placement import ALL_SHARDS, SHARD_COUNT
from tests.chaos.faults import deal, replica_faults, server_faults
from tests.chaos.replicas import each
from tests.support.waiting import eventually

RESUME_TARGET = 10
CLAIM_TARGET = 50
GIVE_UP = 120
"""Seconds."""


def faults(run):
    """In each round, one replica of every app and one server suffer at the same time."""
    rng, rounds = run.rng("faults"), run.options.rounds
    plans = [deal(replica_faults(app.replicas[0], rng), rounds, rng) for app in run.apps]
    for number, name in enumerate(deal(server_faults(run.cluster, rng), rounds, rng)):
        seconds, story = rng.uniform(1, 8), [name]
        with ExitStack() as stack:
            for app, plan in zip(run.apps, plans, strict=True):
                replica = rng.choice(app.replicas)
                story.append(f"{app.path}/{replica.name}: {plan[number]}")
                stack.enter_context(replica_faults(replica, rng)[plan[number]]())
            # The last to break is the first to heal, and a sidecar cannot start without it.
            stack.enter_context(server_faults(run.cluster, rng)[name]())
            run.say(f"for {seconds:.1f} s: {'; '.join(story)}")
            time.sleep(seconds)
    for app in run.apps:
        app.settle()


def sidecar_kill(run):
    for app in run.apps:
        victim = run.rng(f"sidecar-kill {app.path}").choice(app.replicas)
        seconds = _time_to_resume(app, victim.kill)
        run.figure(app, "work resumes after a sidecar's kill -9", seconds, RESUME_TARGET)
        app.start()


def scheduler_kill(run):
    for app in run.apps:
        victim = max(run.cluster.schedulers, key=_took_charge_at)
        seconds = _time_to_resume(app, victim.kill)
        run.figure(
            app, "work resumes after the leading scheduler's kill -9", seconds, RESUME_TARGET
        )
        victim.start()
        app.settle()


def rolling_restart(run):
    for load in run.loads:
        load.drain()
    earlier = [len(load.calls) for load in run.loads]
    statuses = []

    def restart_sidecars(app):
        for replica in app.replicas:
            statuses.append(app.stop(replica))
            replica.start()

    for scheduler in run.cluster.schedulers:
        statuses.append(scheduler.stop())
        scheduler.start()
    each(restart_sidecars, run.apps)
    run.check(None, f"every process stops with status 0: {statuses}", not any(statuses))
    for load, skipped in zip(run.loads, earlier, strict=True):
        load.app.settle()
        load.drain()
        calls = load.calls[skipped:]
        failures = [failure for failure in calls if failure]
        text = f"a rolling restart fails {len(failures)} of {len(calls)} calls"
        run.check(load.app, text, calls and not failures, failures)


def new_replica(run):
    seconds = run.options.activity_seconds

    def observe(app):
        ids, claimed, _ = _add_a_replica_during_activities(run, app, "long", seconds)
        with app.client() as client:
            for instance_id in ids:
                client.wait_for_workflow_completion(instance_id, timeout_in_seconds=seconds + 60)
        bodies = app.bodies()
        doubled = [f"{i}: {bodies[i]}" for i in ids if len(bodies[i]) != 1]
        text = (
            f"a replica added during {len(ids)} activities of {seconds} s takes over "
            f"{len(claimed)}, and starts {len(doubled)} again"
        )
        run.check(app, text, not doubled, doubled)

    each(observe, run.apps)


def claim(run):
    def observe(app):
        _, claimed, release = _add_a_replica_during_activities(run, app, "claimed", 2 * GIVE_UP)
        bodies = app.bodies()
        host = bodies[claimed[0]][0].host
        orphans = [i for i in claimed if bodies[i][0].host == host]
        killed_at = time.time()
        next(replica for replica in app.replicas if replica.name == host).kill()
        seconds = _last_start(app, orphans, 1) - killed_at
        run.figure(
            app, "a claimed activity resumes after its host's kill -9", seconds, CLAIM_TARGET
        )
        release.touch()
        app.start()

    each(observe, run.apps)


PHASES = {
    phase.__name__.replace("_", "-"): phase
    for phase in (sidecar_kill, scheduler_kill, rolling_restart, new_replica, claim, faults)
}


def _took_charge_at(scheduler):
    return max(re.findall(r'time=(\S+) .*"in charge of placement"', scheduler.logs), default="")


def _time_to_resume(app, kill):
    """Every shard has a timer due just after the kill, and an activity that follows it."""
    lead = 9  # Seconds to start them all in. A slow machine gets another try, with more.
    while True:
        ids, due = app.ids_on(ALL_SHARDS, "alarm"), time.time() + lead
        _start_all(app, "alarm", due, ids)
        if (spare := due - time.time()) > 1:
            break
        _last_start(app, ids, 0)
        lead += 3 - spare
    time.sleep(spare - 0.1)
    killed_at = time.time()
    kill()
    return _last_start(app, ids, 0) - killed_at


def _start_all(app, workflow, value, ids):
    with app.client() as client:
        each(lambda i: client.start(workflow, value, instance_id=i), ids, threads=32)


def _last_start(app, ids, nth):
    """When the last of these instances had its activity started for that time, from 0."""

    def latest():
        bodies = app.bodies()
        return all(len(bodies[i]) > nth for i in ids) and max(bodies[i][nth].at for i in ids)

    with suppress(AssertionError):
        return eventually(latest, timeout=GIVE_UP)
    return float("inf")


def _add_a_replica_during_activities(run, app, prefix, seconds):
    """Returns the instances, those whose owner changed, and the file that ends their bodies."""
    newcomer, release = app.replicas[-1], app.directory / f"release-{prefix}"
    app.stop(newcomer)
    app.settle()
    ids = app.ids_on(range(0, SHARD_COUNT, 16), f"{prefix}-{app.path}")
    _start_all(app, "long_job", [seconds, str(release)], ids)
    _last_start(app, ids, 0)
    app.start()
    query = "SELECT convert_from(instance_id, 'UTF8') FROM perdure_claims WHERE NOT completed"
    claimed = sorted(set(ids) & set(run.cluster.postgres.sql(query).split()))
    assert claimed, "No running activity changed owner."
    return ids, claimed, release
