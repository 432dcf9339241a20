"""A worker that behaves as the Python SDK does, around that SDK's own workflow executor."""

import asyncio
import json
import logging
from typing import NamedTuple

from dapr.ext.workflow._durabletask.internal import protos as sdk
from dapr.ext.workflow._durabletask.worker import _OrchestrationExecutor, _Registry

from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core.errors import WorkflowError
from perdure_sidecar.runtime.dispatch.workers import WorkerProfile
from tests.simulation import workflows
from tests.simulation.blobs import keys_in
from tests.simulation.bugs import Bug
from tests.simulation.loop import Gone, Process

_QUIET = logging.Logger("worker", logging.CRITICAL)
_REGISTRY = _Registry()
for _workflow in workflows.ALL:
    _REGISTRY.add_orchestrator(_workflow)


class Item(NamedTuple):
    """A work item, as `dies_on` and `received` show it."""

    kind: str
    """Either "workflow" or "activity"."""
    name: str
    instance_id: str
    request: object


class Worker:
    def __init__(
        self, world, sidecar, peer="worker", *, lacks=(), code=None, dies_on=None, deaf=False
    ):
        self._world = world
        self._sidecar = sidecar
        self.peer = peer
        self._stream = None
        self._cache = {}
        self._unread = []
        self._deaf = deaf
        self.lacks = set(lacks)
        """The names of workflows and activities that it has not registered."""
        self.code = code or {}
        """By workflow name, a function that takes the place of the usual one."""
        self.dies_on = dies_on
        """Says of an `Item` whether it kills the process, which is then started again."""
        self.turn_seconds = 0
        """How much longer than usual its turns take."""
        self.crashes = 0
        self.received = []
        self._start()
        self.meddle = lambda response: response
        """Lets a test change a turn's answer, or return None to lose it."""

    @property
    def sidecar(self):
        return self._sidecar

    @property
    def connected(self):
        return self._stream is not None and self._stream.open

    @property
    def deaf(self):
        """Its stream stays open and is not read. It reads what has piled up once it hears again."""
        return self._deaf

    @deaf.setter
    def deaf(self, deaf):
        self._deaf, unread, self._unread = deaf, self._unread, []
        for stream, raw in unread:
            if stream.open:
                self.process.soon(self.receive, stream, raw)

    def kill(self):
        self.process.kill()
        self.drop_stream()

    def redeploy(self, *, lacks=(), code=None, dies_on=None):
        """Replaces the process with one that has this code. By default that is good code."""
        self.lacks, self.code, self.dies_on = set(lacks), code or {}, dies_on
        self._deaf = False
        self._restart()

    def _start(self, delay=0):
        self.process = Process(f"{self.peer} of {self._sidecar.name}")
        self.process.spawn(self._stay_connected(delay))

    def _restart(self):
        self.kill()
        self._start(self._world.rng.uniform(0.1, 0.5))

    async def _begin(self, item):
        """Does not return if the item kills the process."""
        self.received.append(item)
        if self.dies_on and self.dies_on(item):
            await asyncio.sleep(self._world.rng.uniform(0.001, 0.05))
            self.crashes += 1
            self._restart()
            await asyncio.Event().wait()

    def _registry(self):
        if not (self.lacks or self.code):
            return _REGISTRY
        registry = _Registry()
        for name, function in (_REGISTRY.orchestrators | self.code).items():
            if name not in self.lacks:
                registry.add_named_orchestrator(name, function)
        return registry

    def drop_stream(self):
        if self._stream:
            self._stream.close()

    async def _stay_connected(self, delay):
        if delay:
            await asyncio.sleep(delay)
        while True:
            self._cache = {}
            self._stream = stream = _Stream(self._sidecar, self)
            await stream.closed.wait()
            await asyncio.sleep(self._world.rng.uniform(0.1, 0.5))

    def receive(self, stream, raw):
        if self._deaf:
            self._unread.append((stream, raw))
            return
        self._world.audit.check(not keys_in(raw), "a worker was sent an envelope")
        item = sdk.WorkItem.FromString(raw)
        if item.HasField("workflowRequest"):
            self.process.spawn(self._take_turn(stream, item.workflowRequest, item.completionToken))
        elif item.HasField("activityRequest"):
            self.process.spawn(self._run(stream, item.activityRequest, item.completionToken))

    async def _take_turn(self, stream, request, token):
        try:
            past = await self._past(request)
        except (Bug, Gone, WorkflowError):
            self.drop_stream()
            return
        self._cache[request.instanceId] = past
        name = max(event.executionStarted.name for event in (*past, *request.newEvents))
        await self._begin(Item("workflow", name, request.instanceId, request))
        result = _OrchestrationExecutor(self._registry(), _QUIET).execute(
            request.instanceId, [_as_python(event) for event in past], request.newEvents
        )
        response = pb.WorkflowResponse(instanceId=request.instanceId, completionToken=token)
        for action in result.actions:
            response.actions.append(_as_go(request.instanceId, action))
            if action.HasField("completeWorkflow"):
                self._cache.pop(request.instanceId, None)
        with self._world.bodies.taking_turn(self._sidecar, request.instanceId, name, stream):
            await asyncio.sleep(self.turn_seconds + self._world.rng.uniform(0.001, 0.02))
        if response := self.meddle(response):
            await self._answer("turn_answered", response)

    async def _past(self, request):
        past = list(request.pastEvents)
        if request.HasField("cachedHistory"):
            cached = self._cache.get(request.instanceId, [])
            if len(cached) != request.cachedHistory.eventCount:
                fetched = await self._sidecar.call("history", request.instanceId)
                return list(sdk.GetInstanceHistoryResponse.FromString(_bytes(fetched)).events)
            past = cached + past
        history = self._sidecar.app.store.executions[request.executionId.value].history
        stored = [event for event in history if not event.HasField("executionStalled")]
        self._world.audit.check(
            list(map(_bytes, past)) == list(map(_bytes, stored[: len(past)])),
            f"{request.instanceId}: a worker replayed a history that was never committed",
        )
        return past

    async def _run(self, stream, request, token):
        instance_id = request.workflowInstance.instanceId
        response = pb.ActivityResponse(
            instanceId=instance_id, taskId=request.taskId, completionToken=token
        )
        item = Item("activity", request.name, instance_id, request)
        if request.name in self.lacks:
            self.received.append(item)
            failure = response.failureDetails
            failure.errorType = "ActivityNotRegisteredError"
            failure.errorMessage = f"Activity function named '{request.name}' was not registered!"
            await asyncio.sleep(self._world.rng.uniform(0.001, 0.005))
        else:
            label, seconds, _ = json.loads(request.input.value)
            with self._world.bodies.running(self._sidecar, request, stream):
                await self._begin(item)
                await asyncio.sleep(seconds + self._world.rng.uniform(0.001, 0.05))
            if label == workflows.FAILS:
                response.failureDetails.errorType = "ValueError"
            else:
                response.result.value = json.dumps(label)
        await self._answer("activity_answered", response)

    async def _answer(self, method, response):
        """Sent once, on whichever connection is current, and perhaps through a load balancer."""
        world = self._world
        while not self.connected:  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        for _ in range(2 if world.rng.random() < world.doubled_answers else 1):
            sidecar = self._sidecar
            if world.rng.random() < world.astray_answers:
                sidecar = world.rng.choice([s for s in sidecar.app.sidecars if s.up] or [sidecar])
            try:
                await sidecar.process.call(getattr(sidecar.engine, method), response, self.peer)
            except Bug:
                pass  # The call failed with INTERNAL, and the SDK only logs that.
            except Gone:
                self.drop_stream()  # It shared a connection with the call that failed.


class _Stream:
    """`GetWorkItems`: the part that runs in the sidecar."""

    def __init__(self, sidecar, worker):
        self.closed = asyncio.Event()
        self.open = False
        self.sidecar_process = process = sidecar.process
        self._task = None
        if sidecar.up:
            sidecar.streams.append(self)
            self._task = process.spawn(self._serve(sidecar.engine, worker))
        else:
            self.close()

    def close(self):
        self.open = False
        self.closed.set()
        if self._task:
            self.sidecar_process.soon(self._task.cancel)

    async def _serve(self, engine, worker):
        deltas = frozenset({pb.WORKER_CAPABILITY_STATEFUL_HISTORY})
        try:
            connection = engine.connect_worker(WorkerProfile(worker.peer, "simulated", deltas))
        except WorkflowError:
            self.close()
            return
        self.open = not self.closed.is_set()
        try:
            while item := await connection.next_item():
                if self.open:
                    worker.sidecar.world.rates.sent(worker.sidecar, item)
                    worker.process.soon(worker.receive, self, item)
        finally:
            connection.close()
            self.close()


def _bytes(message):
    return message.SerializeToString(deterministic=True)


def _as_go(instance_id, action):
    ours = pb.WorkflowAction.FromString(_bytes(action))
    if action.scheduleTask.name == workflows.DETACH:
        spawn = ours.createDetachedWorkflow
        spawn.instanceId, spawn.name = f"{instance_id}/detached", "chain"
        spawn.input.value = action.scheduleTask.input.value
    return ours


def _as_python(event):
    if not event.HasField("detachedWorkflowInstanceCreated"):
        return event
    scheduled = sdk.TaskScheduledEvent(name=workflows.DETACH)
    return sdk.HistoryEvent(eventId=event.eventId, taskScheduled=scheduled)
