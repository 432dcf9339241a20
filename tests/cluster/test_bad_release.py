"""A bad release is rolled out to three replicas under load, and then rolled back."""

from collections import Counter, deque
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

BATCH = sized(usual=8, full=120)
"""How many workflows are started during each step of the rollout and of the rollback."""
CLIENTS = sized(usual=2, full=8)


class Load:
    """Starts workflows in batches, so that a slow machine gets no more of them than a fast one."""

    def __init__(self, hub):
        self.started = []
        self._hub = hub
        self._waiting = deque()

    @contextmanager
    def batch(self):
        """The block begins when work is under way. Each start also wakes an earlier workflow."""
        with ThreadPoolExecutor(CLIENTS) as clients:
            starts = [clients.submit(self._start, ("order", "letter")[n % 2]) for n in range(BATCH)]
            starts[BATCH // 3].result()
            yield
            for each in starts:
                each.result()

    def wake_the_rest(self):
        for instance_id in self._waiting:
            self._hub.raise_event(instance_id, "go")

    def _start(self, name):
        instance_id = self._hub.start(name)
        self.started.append(instance_id)
        self._waiting.append(instance_id)
        if len(self._waiting) > BATCH:
            self._hub.raise_event(self._waiting.popleft(), "go")


def recorded(hub, ids):
    return {
        (instance_id, done.taskScheduledId)
        for instance_id in list(ids)
        for done in only(hub.history(instance_id), "taskCompleted")
    }


@pytest.mark.timeout(sized(usual=180, full=600))
@pytest.mark.parametrize("fast_path", sized(usual=[True], full=[False, True]))
def test_a_rollback_undoes_a_bad_release(replica, tmp_path, fast_path):
    policies = {"activityPolicies": [{"name": "*", "onMissing": "stall"}]}
    app = ClusterDeployment(replica(fast_path=fast_path, workflow=policies) for _ in range(3))
    start_together(app.sidecars)
    cli, checkpoints = Commands(app.sidecars[1]), []

    def stalled():
        return {row["instanceID"]: row for row in cli.json("list", "-s", "STALLED")}

    def roll_out(release):
        checkpoints.append((recorded(hub, started), len(runs(tmp_path))))
        for worker in workers:
            with load.batch():
                worker.deploy(release)
                app.await_workers(3)

    def start_and_hold(name, steps):
        hub.records(instance_id := hub.start(name), "taskCompleted", steps)
        started.append(instance_id)
        return instance_id

    with ExitStack() as stack:
        hub = stack.enter_context(Hub(app.address))
        workers = [stack.enter_context(WorkerProcess(s, tmp_path, "good")) for s in app.sidecars]
        app.await_workers(3)
        load = Load(hub)
        started = load.started
        # However the load is timed, the workflows that are held meet each of the release's faults.
        with load.batch():
            old_order, old_letter = start_and_hold("order", 2), start_and_hold("letter", 1)
        roll_out("bad")
        with load.batch():
            new_order, another = (start_and_hold("order", 3) for _ in range(2))
            for each, reason in (old_order, "REPLAY_DIVERGED"), (old_letter, "CODE_NOT_AVAILABLE"):
                hub.raise_event(each, "go")
                assert hub.reaches(each, "STALLED").failureDetails.errorType == reason
        at_worst = Counter(row["stallReason"] for row in stalled().values())
        roll_out("good")
        for each in (new_order, another):
            hub.raise_event(each, "go")
        load.wake_the_rest()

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
        listed = cli("list", "-s", "STALLED").stderr

        # Both of the choices that the remedy gives do work.
        cli(*cli.advised("terminate", new_order))
        hub.raise_event(copy := cli("rerun", new_order, "-e", 1).stdout.strip(), "go")
        assert hub.output(copy) == "ship"
        workers[0].deploy("bad")
        for instance_id in left.keys() - {new_order}:
            assert hub.output(instance_id) == "ship"

    assert statuses == {"COMPLETED": len(started) - len(left), "STALLED": len(left)}
    assert {new_order, another} <= left.keys()
    assert all("roll back" in row["stallRemedy"] for row in left.values())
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
    print(listed)
