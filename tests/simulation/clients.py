"""What clients do, and what each may expect once the faults have healed."""

import asyncio
import json
from contextlib import suppress

from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core.errors import NoSuchInstance, Unavailable, Unsupported, WorkflowError
from perdure_sidecar.core.records import TERMINAL, Status
from tests.simulation.bugs import Bug
from tests.simulation.loop import Gone, until
from tests.simulation.workflows import TIMED, TIMEOUT

DEADLINE = 25
FOR_EVER = 600
UNKNOWN = (Bug, Gone, Unavailable, Unsupported, TimeoutError)
"""`Unsupported` is the answer while an instance is in the format of a newer release."""


def request(instance_id, name, plan):
    start = pb.CreateInstanceRequest(instanceId=instance_id, name=name)
    start.input.value = json.dumps(plan)
    return start


class Client:
    """Runs one workflow through whichever sidecars are up, retrying as an app would."""

    def __init__(self, app, instance_id, callee=None):
        self._app = app
        self._world = app.world
        self._rng = app.world.fork()
        self._store = app.store
        self.id = instance_id
        self._callee = callee
        """The app that hosts this workflow's activities and children, if it is another."""

    async def run(self, script):
        await getattr(self, script)()

    async def chain(self):
        steps = self._rng.randint(1, 6)
        await self._start("chain", {"steps": steps, "seconds": self._duration()})
        if self._rng.random() < 0.5:
            await self._persist("suspend", self.id, "why")
            await asyncio.sleep(self._rng.uniform(0, 2))
            await self._persist("resume", self.id, None)
        await self._expect([str(i) for i in range(steps)])

    async def fan(self):
        steps = self._rng.choice((2, 12, 30))
        name, seconds = self._rng.choice(("echo", "mail")), min(self._duration(), 24 / steps)
        await self._start("fan", {"steps": steps, "seconds": seconds, "name": name})
        await self._expect(list(range(steps)))

    async def sleeper(self):
        await self._start("sleeper", self._rng.choice((0, 1, 5, 15)))
        await self._expect("after")

    async def timeout(self):
        await self._start("approval", self._rng.uniform(1, 10))
        await self._expect("timed out")

    async def collector(self):
        """Each attempt has its own payload, so a double can only be the runtime's doing."""
        await self._start("collector", [])
        acknowledged = []
        for number in range(1, 100):
            try:
                await self._once("raise_event", self.id, "item", str(number))
            except UNKNOWN:
                await asyncio.sleep(1)
                continue
            except NoSuchInstance:  # It failed, and its output says why.
                break
            stored = str(number) in self._store.events.get(self.id, ())
            self._check(stored, f"event {number} was acknowledged before it was stored")
            acknowledged.append(number)
            await asyncio.sleep(self._rng.choice((0, 0, 0.1, 1)))
            if len(acknowledged) == 6:
                break
        await self._persist("raise_event", self.id, "item", '"last"')
        seen = (await self._ended()).output
        self._check(
            isinstance(seen, list)
            and len(set(seen)) == len(seen)
            and [number for number in seen if number in acknowledged] == acknowledged,
            f"it saw {seen}, and {acknowledged} were acknowledged",
        )

    async def family(self):
        children = self._rng.randint(1, 4)
        await self._start("family", {"children": children})
        labels = [f"c{i}-" for i in range(children)] + ["first-", "second-"]
        await self._expect([[f"{label}0"] for label in labels])
        store = (self._callee or self._app).store
        await until(lambda: store.last(f"{self.id}/detached"), FOR_EVER)
        expected = {f"{self.id}:{i + 1:04x}": 1 for i in range(children)}
        expected |= {f"{self.id}/fixed": 2, f"{self.id}/detached": 1}
        self._world.expected_runs |= {(store, i): count for i, count in expected.items()}

    async def tree(self):
        await self._start("tree", {"children": 3})
        await asyncio.sleep(self._rng.choice((0, 0.02, 0.1, 3)))
        await self._persist("terminate", self.id, None, True)
        status = self._store.last(self.id).status
        self._check(status == Status.TERMINATED, f"it is {status.name} after a terminate")

    async def race(self):
        """The audit of the order judges who won."""
        rng = self._rng
        plan = {runner: rng.uniform(0, 5) for runner in ("activity", "child", "timer")}
        await self._start("race", plan | {"events": ["a", "b"]})
        suspended = rng.random() < 0.2
        if suspended:
            await self._persist("suspend", self.id, "why")
        for name in "ab":
            await asyncio.sleep(rng.uniform(0, 3))
            await self._persist("raise_event", self.id, name, "1")
        if suspended:
            await self._persist("resume", self.id, None)
        output = (await self._ended()).output
        self._check(sorted(output) == sorted([*plan, "a", "b"]), f"it ended with {output!r}")

    async def hurried(self):
        seconds = self._rng.choice((0.3, 1.5, TIMEOUT + 2))
        await self._start("hurried", {"seconds": seconds})
        output = (await self._ended()).output
        if not self._app.policy.for_activity(TIMED).timeout:
            expected = ["result"]
        elif self._world.weather == "calm":
            expected = ["timed out" if seconds > TIMEOUT else "result"]
        else:  # A fault can hold a result up, or lose a deadline that has yet to be stored.
            expected = ["result", "timed out"]
        self._check(output in expected, f"it ended with {output!r} after {seconds} s of work")

    async def retry(self):
        with suppress(*UNKNOWN, WorkflowError):
            await self._once("retry", self.id)

    async def generations(self):
        """A child that the terminate or the purge missed would keep the store from settling."""
        await self._start("spawner", {"rounds": 3})
        await asyncio.sleep(self._rng.choice((0.02, 0.1, 0.3, 3)))
        # A forced purge does not wait for an absent app that has not answered a start.
        if self._callee or self._rng.random() < 0.5:
            await self._persist("terminate", self.id, None, True)
            return
        while (row := self._store.rows.get(self.id)) and row.status != Status.PURGED:
            try:
                await self._once("purge", self.id, True, True)
            except (*UNKNOWN, NoSuchInstance):
                await asyncio.sleep(0.5)

    def _duration(self):
        return self._rng.choice((0, 0, 0, 0.3, 2, 8))

    def _check(self, holds, what):
        self._world.audit.check(holds, f"{self.id}: {what}")

    async def _once(self, method, *args):
        # Some calls go through the other app, unless a rollout may have left this one absent.
        apps = [self._app, *filter(None, [not self._world.bodies.strict and self._callee])]
        sidecars = [sidecar for app in apps for sidecar in app.sidecars if sidecar.up]
        if not sidecars:
            raise Gone
        sidecar = self._rng.choice(sidecars)
        try:
            async with asyncio.timeout(DEADLINE):
                return await sidecar.call(method, *args, app=self._app.id)
        except UNKNOWN as error:
            excused = not self._world.bodies.strict or not sidecar.up or isinstance(error, Gone)
            self._check(excused or method.startswith("wait"), f"{method} failed: {error!r}")
            raise

    async def _persist(self, method, *args):
        while True:
            try:
                return await self._once(method, *args)
            except NoSuchInstance:
                retired = self._store.last(self.id).status in TERMINAL
                return self._check(retired, f"{method} did not find it")
            except UNKNOWN:
                await asyncio.sleep(0.5)

    async def _start(self, name, plan):
        if self._callee and isinstance(plan, dict):
            plan["app"] = self._callee.id
        while True:
            await until(lambda: any(sidecar.up for sidecar in self._app.sidecars), FOR_EVER)
            try:
                await self._once("start", request(self.id, name, plan), self._rng.choice((0, 10)))
                break
            except UNKNOWN:
                # It may yet land. A new id keeps that apart from a double start by the runtime.
                self._world.abandoned.append((self._app, self.id))
                self.id += "+"
                await asyncio.sleep(1)
        self._check(self._store.last(self.id), "its start was acknowledged before it was stored")
        self._world.expected_runs[self._store, self.id] = 1

    async def terminate_if_live(self):
        execution = self._store.last(self.id)
        if execution and execution.status not in TERMINAL:
            await self._persist("terminate", self.id, None, True)

    async def _ended(self):
        if not self._app.policy.retention:  # Or it could be gone before the wait begins.
            state = await self._persist("wait_for_completion", self.id, True)
            self._check(state.workflowStatus == self._store.last(self.id).status, "a wait lied")
        await until(lambda: self._store.last(self.id).status in TERMINAL, FOR_EVER)
        return self._store.last(self.id)

    async def _expect(self, output):
        execution = await self._ended()
        self._check(
            (execution.status, execution.output) == (Status.COMPLETED, output),
            f"it ended {execution.status.name} with {execution.output!r}, and not with {output!r}",
        )


SCRIPTS = (
    "generations",
    "chain",
    "fan",
    "sleeper",
    "timeout",
    "collector",
    "family",
    "tree",
    "race",
    "hurried",
)
