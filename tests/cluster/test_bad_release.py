"""A bad release is rolled out to three replicas under load, and then rolled back."""

import itertools
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest

from tests.support.cluster import start_together
from tests.support.deployment import ClusterDeployment
from tests.support.hub import Hub, only
from tests.support.operating import Commands
from tests.support.releases import WorkerProcess, runs
from tests.support.scale import sized
from tests.support.waiting import eventually

PER_PHASE = sized(usual=6, full=200)
"""How many workflows the load starts, at least, between two steps of the release."""
CLIENTS = sized(usual=2, full=8)
LAG = sized(usual=2, full=20)
"""How many more workflows a client starts before it raises the event that one waits for."""
NAMES = ("order", "letter")


@contextmanager
def load(hub):
    """Yields the IDs that it has started. Each workflow has had its event by the end."""
    started, ending = [], threading.Event()

    def client():
        waiting = []
        for name in itertools.takewhile(lambda _: not ending.is_set(), itertools.cycle(NAMES)):
            waiting.append(hub.start(name))
            started.append(waiting[-1])
            if len(waiting) > LAG:
                hub.raise_event(waiting.pop(0), "go")
        for instance_id in waiting:
            hub.raise_event(instance_id, "go")

    with ThreadPoolExecutor(CLIENTS) as threads:
        clients = [threads.submit(client) for _ in range(CLIENTS)]
        try:
            yield started
        finally:
            ending.set()
            for each in clients:
                each.result()


def recorded(hub, ids):
    return {
        (instance_id, done.taskScheduledId)
        for instance_id in list(ids)
        for done in only(hub.history(instance_id), "taskCompleted")
    }


@pytest.mark.parametrize("fast_path", sized(usual=[True], full=[False, True]))
def test_a_rollback_undoes_a_bad_release(replica, tmp_path, fast_path):
    policies = {"activityPolicies": [{"name": "*", "onMissing": "stall"}]}
    app = ClusterDeployment(replica(fast_path=fast_path, workflow=policies) for _ in range(3))
    start_together(app.sidecars)
    cli, checkpoints = Commands(app.sidecars[1]), []

    def stalled():
        return {row["instanceID"]: row for row in cli.json("list", "-s", "STALLED")}

    def bear_load():
        enough = len(started) + PER_PHASE
        eventually(lambda: len(started) >= enough)

    def roll_out(release):
        checkpoints.append((recorded(hub, started), len(runs(tmp_path))))
        for worker in workers:
            worker.deploy(release)
            app.await_workers(3)
            bear_load()

    def start_and_hold(name, steps):
        hub.records(instance_id := hub.start(name), "taskCompleted", steps)
        started.append(instance_id)
        return instance_id

    with ExitStack() as stack:
        hub = stack.enter_context(Hub(app.address))
        workers = [stack.enter_context(WorkerProcess(s, tmp_path, "good")) for s in app.sidecars]
        app.await_workers(3)
        with load(hub) as started:
            # However the load is timed, these three meet each of the release's faults.
            old_order, old_letter = start_and_hold("order", 2), start_and_hold("letter", 1)
            bear_load()
            roll_out("bad")
            new_order = start_and_hold("order", 3)
            for each, reason in (old_order, "REPLAY_DIVERGED"), (old_letter, "CODE_NOT_AVAILABLE"):
                hub.raise_event(each, "go")
                assert hub.reaches(each, "STALLED").failureDetails.errorType == reason
            bear_load()
            at_worst = Counter(row["stallReason"] for row in stalled().values())
            roll_out("good")
            hub.raise_event(new_order, "go")

        def has_a_changed_step(instance_id):
            return "screen" in [s.name for s in only(hub.history(instance_id), "taskScheduled")]

        def has_settled():
            rows = cli.json("list", "-s", "PENDING,RUNNING,STALLED")
            unsettled = [
                row
                for row in rows
                if row["runtimeStatus"] != "STALLED" or not has_a_changed_step(row["instanceID"])
            ]
            assert not unsettled, cli("explain", unsettled[0]["instanceID"]).stdout
            return True

        eventually(has_settled)

    statuses, left = Counter(row["runtimeStatus"] for row in cli.json("list")), stalled()
    assert statuses == {"COMPLETED": len(started) - len(left), "STALLED": len(left)}
    assert new_order in left
    assert all("roll back" in row["stallRemedy"] for row in left.values())
    assert f"terminate {new_order}`" in left[new_order]["stallRemedy"]
    bodies = [run[:2] for run in runs(tmp_path)]
    for outcomes, bodies_so_far in checkpoints:
        assert outcomes & set(bodies[:bodies_so_far]) == outcomes != set()
        assert outcomes & set(bodies[bodies_so_far:]) == set()
    latest = {}
    for instance_id, task_id in bodies:  # A step begins only once the one before is recorded.
        assert task_id >= latest.get(instance_id, 0), instance_id
        latest[instance_id] = task_id
    repeats = len(bodies) - len(set(bodies))
    print(f"Stalled by the release: {at_worst}. After the rollback: {statuses}.")
    print(f"{len(bodies)} activity bodies ran, and {repeats} repeated one whose worker was killed.")
    print(cli("list", "-s", "STALLED", "--limit", 0).stderr)
