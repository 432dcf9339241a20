"""The clients and the audit of `maxRunning` and of a workflow's `timeout`."""

import asyncio

from perdure.instants import SECOND, from_timestamp
from perdure_sidecar.core.policy import MaxRunning, WorkflowPolicy
from perdure_sidecar.core.records import TERMINAL, Status
from tests.simulation.clients import Client

LIMITED = "limited"
OVERDUE = "overdue"
CROWD = 8
TIMEOUT = 4


def policies(max_running):
    if not max_running:
        return ()
    return (
        WorkflowPolicy(f"{LIMITED}*", max_running=MaxRunning(f"{LIMITED}*", max_running)),
        WorkflowPolicy(OVERDUE, timeout=TIMEOUT),
    )


def audit_max_running(app, limit):
    """Counts, at every commit, the workflows that have had a turn and have not ended."""
    store, commit = app.store, app.store.commit

    async def audited(write):
        await commit(write)
        if write.summary and write.summary.name == LIMITED:
            running = [
                row.instance_id
                for row in store.rows.values()
                if row.name == LIMITED
                and row.status not in TERMINAL
                and any(execution.history for execution in store.runs[row.instance_id][-1])
            ]
            app.world.audit.check(len(running) <= limit, f"over maxRunning {limit}: {running}")

    store.commit = audited


def clients(app, seconds):
    """They begin together, at some time within `seconds`, so that most of them have to wait."""
    delay = app.world.rng.uniform(0, seconds)
    crowd = [PolicyClient(app, f"limited{i}").limited(delay) for i in range(CROWD)]
    return [*crowd, PolicyClient(app, OVERDUE).overdue(delay)]


class PolicyClient(Client):
    async def limited(self, delay):
        await asyncio.sleep(delay + self._rng.uniform(0, 2))
        plan = {"rounds": self._rng.randint(0, 1), "seconds": self._rng.choice((0, 0.3, 2))}
        await self._start(LIMITED, plan)
        match self._rng.choice(("terminate", "suspend", "wait", "wait")):
            case "terminate":
                await asyncio.sleep(self._rng.uniform(0, 2))
                await self._persist("terminate", self.id, None, True)
                return
            case "suspend":
                await self._persist("suspend", self.id, "why")
                await asyncio.sleep(self._rng.uniform(0, 2))
                await self._persist("resume", self.id, None)
        await self._expect("done")

    async def overdue(self, delay):
        """A child that the timeout missed would keep the store from settling."""
        await asyncio.sleep(delay)
        await self._start(OVERDUE, {"children": 2})
        execution = await self._ended()
        self._check(execution.status == Status.TERMINATED, f"it is {execution.status.name}")
        times = [
            (e.WhichOneof("eventType"), from_timestamp(e.timestamp)) for e in execution.history
        ]
        deadline = dict(times)["executionStarted"] + TIMEOUT * SECOND
        self._check(dict(times)["executionTerminated"] >= deadline, "it timed out early")
        # A clock may be set back between the sending of a turn and its commit.
        order = self._world.audit.order
        latest = deadline + (order.ahead + order.behind) * SECOND
        late = [at for kind, at in times if kind == "workflowStarted" and at > latest]
        self._check(not late, "it took a turn after its timeout")
