"""A sidecar with nothing to do: on an empty store, and on one full of sleeping workflows."""

import asyncio
import time
import uuid
from statistics import median

from benchmarks import raw_app
from benchmarks.bench import seconds_to_ready
from benchmarks.results import Check, Result
from benchmarks.usage import own_cpu_seconds, peak_mib
from perdure.clock import SystemClock
from perdure.instants import after, to_timestamp
from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core import commands, sdks, turn
from perdure_sidecar.core.draft import Draft
from perdure_sidecar.core.policy import Policy
from perdure_sidecar.core.sizes import Size
from perdure_sidecar.runtime.settings import Periods
from perdure_sidecar.stores.opening import open_store
from tests.support.waiting import TIMEOUT_SECONDS

DAY = 86_400
WRITES_AT_ONCE = 1000


def idle(bench):
    """An idle sidecar"""
    sidecar = bench.sidecar(fast_path=True)
    ready = _restarts(bench, sidecar)
    cpu, memory = asyncio.run(_watch(sidecar, 2))
    return Result(
        {"Idle": {"% of a core": cpu, "peak MiB": memory, "ready in s": median(ready)}},
        [Check("Peak MiB", [memory], "under", 90), Check("Seconds to ready", ready, "at most", 2)],
    )


def sleeping(bench):
    """Workflows that sleep on timers"""
    sidecar, count = bench.sidecar(fast_path=True), bench.scaled(100_000)
    last = asyncio.run(_fill(sidecar, count))
    ready = _restarts(bench, sidecar)
    # Long enough to include a sweep.
    seconds = (Periods().sweep_interval + 2) * min(1, bench.scale)
    cpu, memory = asyncio.run(_watch(sidecar, seconds))
    asyncio.run(_wake(sidecar, last))
    figures = {"% of a core": cpu, "peak MiB": memory, "ready in s": median(ready)}
    return Result(
        {f"{count:,} asleep": figures},
        [
            Check("% of a core", [cpu], "under", 2),
            Check("Peak MiB", [memory], "under", 150),
            Check("Seconds to ready after a kill", ready, "at most", 3),
        ],
    )


def _restarts(bench, sidecar):
    sidecar.start()
    return [seconds_to_ready(sidecar) for _ in range(bench.rounds)]


async def _watch(sidecar, seconds):
    async with raw_app.worker(sidecar):
        used, began = own_cpu_seconds(sidecar.pid), time.perf_counter()
        await asyncio.sleep(seconds)
        share = (own_cpu_seconds(sidecar.pid) - used) / (time.perf_counter() - began)
    return share * 100, peak_mib(sidecar.pid)


async def _wake(sidecar, instance_id):
    """Shows that the sidecar was serving the store that was filled."""
    async with asyncio.timeout(TIMEOUT_SECONDS), raw_app.worker(sidecar) as worker:
        await worker.call("RaiseEvent", pb.RaiseEventRequest(instanceId=instance_id, name="wake"))
        if not await worker.completes(instance_id):
            raise RuntimeError("A sleeping workflow did not wake.")


async def _fill(sidecar, count):
    """Through the core and the store, which is many times quicker than gRPC. Returns an id."""
    policy, now = Policy(sidecar.app_id), SystemClock().now()
    store = await open_store(
        None, {}, data_dir=sidecar.data_dir, namespace=policy.namespace, app_id=policy.app_id
    )
    try:
        for first in range(0, count, WRITES_AT_ONCE):
            numbers = range(first, min(count, first + WRITES_AT_ONCE))
            writes = [asleep(policy, now, DAY + 30 * DAY * n / count) for n in numbers]
            await asyncio.gather(*map(store.commit, writes))
    finally:
        await store.close()
    return writes[-1].instance_id


def take_first_turn(draft, action):
    """Starts a workflow, and records a first turn with this one action."""
    commands.apply(draft, st.Command(start={"event": {"name": "sleeper"}}))
    started = draft.event()
    started.workflowStarted.SetInParent()
    first = turn.Turn(
        draft.execution_id,
        0,
        draft.now,
        tuple(draft.inbox),
        {},
        Size(0, 0),
        sdks.UNKNOWN.receive_limit,
        None,
        None,
        news=tuple(draft.inbox),
        reaches=draft.now,
        leaves_more=False,
        started=started.SerializeToString(),
    )
    turn.finish(draft, first, pb.WorkflowResponse(actions=[action]))


def asleep(policy, now, seconds):
    """The write that stores a workflow whose first turn made one timer."""
    draft = Draft(str(uuid.uuid4()), None, now=now, policy=policy, new_id=lambda: str(uuid.uuid4()))
    timer = {"id": 1, "createTimer": {"fireAt": to_timestamp(after(now, seconds))}}
    take_first_turn(draft, timer)
    _, write = draft.seal()
    if write.summary.needs_worker or write.summary.due_at is None:
        raise RuntimeError("The workflow that was made for the store is not asleep.")
    return write
