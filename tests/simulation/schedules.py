"""Clients that keep a schedule through the faults, and the audit of the runs that it started."""

import asyncio
import json
from contextlib import suppress
from datetime import UTC, datetime

from perdure.instants import SECOND, to_timestamp
from perdure.wire import schedules_pb2 as sc
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core.errors import AlreadyExists, InvalidRequest, NotFound
from tests.simulation.clients import DEADLINE, UNKNOWN
from tests.simulation.loop import EPOCH, Gone
from tests.simulation.workflows import SECRET

STYLES = ("overwritten", "triggered", "recreated", "skipping")
PERIOD = 3
TIMES = 6


def definition(name, expression, workflow="chain", plan=None, skip_overlap=False, **fields):
    spec = pb.WorkflowSchedule(name=name, workflowName=workflow, schedule=expression, **fields)
    spec.input.value = json.dumps({"steps": 0, "label": SECRET} if plan is None else plan)
    return sc.Definition(spec=spec, skip_overlap=skip_overlap)


async def call(sidecar, method, *args):
    """A method of `ScheduleClient`."""

    async def serve():
        if not sidecar.up:
            raise Gone(sidecar.name)
        return await getattr(sidecar.engine.schedules(), method)(*args)

    return await sidecar.process.call(serve)


def runs_of(store, name):
    """By due time, how often each run was started. It reads the times from the runs' IDs."""
    stamps = {i.split("_")[2]: len(r) for i, r in store.runs.items() if i.startswith(f"{name}_")}
    return {
        int(datetime.strptime(stamp, "%Y%m%dT%H%M%SZ").replace(tzinfo=UTC).timestamp()) * SECOND: n
        for stamp, n in stamps.items()
        if len(stamp) == len("20270115T080000Z")
    }


class ScheduleKeeper:
    """Creates a schedule with a few known due times, meddles with it, and waits for it to end."""

    def __init__(self, app, style, callee=None):
        self._app, self._world, self._rng = app, app.world, app.world.fork()
        self._store, self._name = (callee or app).store, style
        now = EPOCH // SECOND + int(asyncio.get_running_loop().time())
        first = (now // PERIOD + 2) * PERIOD
        self._times = [(first + PERIOD * i) * SECOND for i in range(TIMES)]
        self._definition = definition(
            style,
            self._rng.choice((f"@every {PERIOD}s", f"CRON_TZ=Asia/Tokyo */{PERIOD} * * * * *")),
            plan={"steps": 1, "seconds": 4} if style == "skipping" else None,
            skip_overlap=style == "skipping",
            dueTime=to_timestamp(self._times[0]),
            expirationTime=to_timestamp(self._times[-1]),
            targetAppID=callee and callee.id,
        )

    async def run(self):
        try:
            with suppress(AlreadyExists):
                await self._persist("create", self._definition, False)
        except InvalidRequest:  # It has expired, though an earlier attempt may have created it.
            pass
        for _ in range(3):
            await asyncio.sleep(self._rng.uniform(0, 2 * PERIOD))
            with suppress(InvalidRequest, NotFound):
                await self._meddle()
        with suppress(NotFound):
            found = await self._persist("get", self._name)
            while found.state != "COMPLETED" or found.undelivered:
                await asyncio.sleep(1)
                found = await self._persist("get", self._name)
            self._audit(found.progress)
            await self._persist("delete", self._name)

    def check_afterwards(self):
        for at, count in runs_of(self._store, self._name).items():
            self._check(at in self._times, f"{at} is none of its due times")
            self._check(count == 1, f"a due time started {count} runs")

    async def _meddle(self):
        if self._name == "recreated":
            await self._persist("delete", self._name)
        if self._name in ("overwritten", "recreated"):
            await self._persist("create", self._definition, True)
        elif self._name == "triggered":
            self._world.expected_runs[self._store, await self._persist("trigger", self._name)] = 1

    def _audit(self, progress):
        started = runs_of(self._store, self._name)
        # A schedule that was created a minute late has no earlier times.
        late = progress.created_at >= self._times[0] + 60 * SECOND
        if self._name == "skipping" and not late:
            accounted = len(started) + progress.missed + progress.overlapped
            self._check(accounted == TIMES, f"{accounted} of {TIMES} times were run or counted")
        elif self._name != "recreated" and not late:
            unrun = [at for at in self._times if at not in started]
            self._check(not unrun, f"the due times {unrun} started no run")
        self._check(not progress.refused, f"a start was refused: {progress.problem}")

    async def _persist(self, method, *args):
        while True:
            with suppress(*UNKNOWN):
                async with asyncio.timeout(DEADLINE):
                    return await call(self._rng.choice(self._app.sidecars), method, *args)
            await asyncio.sleep(self._rng.uniform(0.1, 1))

    def _check(self, holds, what):
        self._world.audit.check(holds, f"schedule {self._name}: {what}")
