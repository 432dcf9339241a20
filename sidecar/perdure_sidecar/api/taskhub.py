"""`TaskHubSidecarService`: what the workflow SDKs' workers and clients call."""

import logging
from collections.abc import Awaitable, Mapping

from google.protobuf.empty_pb2 import Empty

from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.api.backend import NOT_READY, Backend
from perdure_sidecar.api.grpc.calls import Call
from perdure_sidecar.api.grpc.methods import Method, answer, streaming, unary
from perdure_sidecar.api.grpc.router import TASK_HUB
from perdure_sidecar.api.long_polls import LongPolls
from perdure_sidecar.api.relay.daprd import Daprd
from perdure_sidecar.api.trace_headers import trace_of_call
from perdure_sidecar.api.watchdog import watchdog
from perdure_sidecar.core.errors import InvalidRequest, Unavailable
from perdure_sidecar.core.requests import history_for
from perdure_sidecar.core.sdks import traits_of
from perdure_sidecar.runtime.commands.client import WorkflowClient
from perdure_sidecar.runtime.dispatch.workers import WorkerProfile

log = logging.getLogger(__name__)

SEND_TIMEOUT = 10.0
"""Seconds. A worker that reads nothing for this long loses its stream, and others get its items."""
MAX_START_WAIT = 10.0
"""Seconds that a start, already durable, waits for its first turn."""


class TaskHub:
    """The gRPC service that the workflow SDKs' workers and clients call.

    It translates each call into a call on the engine, and keeps no workflow state. A worker is
    disconnected when its stream ends for any reason, so its work goes to other workers.
    """

    def __init__(self, backend: Backend, polls: LongPolls, daprd: Daprd | None) -> None:
        self._daprd = daprd
        self._backend = backend
        self._polls = polls

    def handlers(self) -> Mapping[str, Method]:
        complete_turn = answer(pb.WorkflowResponse, self._complete)
        methods = {
            "Hello": unary(Empty, self._hello),
            "GetWorkItems": streaming(pb.GetWorkItemsRequest, self._work_items),
            "CompleteWorkflowTask": complete_turn,
            "CompleteOrchestratorTask": complete_turn,
            "CompleteActivityTask": answer(pb.ActivityResponse, self._complete),
            "StartInstance": unary(pb.CreateInstanceRequest, self._start),
            "GetInstance": unary(pb.GetInstanceRequest, self._get),
            "WaitForInstanceStart": unary(pb.GetInstanceRequest, self._wait_for_start),
            "WaitForInstanceCompletion": unary(pb.GetInstanceRequest, self._wait_for_completion),
            "RaiseEvent": unary(pb.RaiseEventRequest, self._raise_event),
            "TerminateInstance": unary(pb.TerminateRequest, self._terminate),
            "SuspendInstance": unary(pb.SuspendRequest, self._suspend),
            "ResumeInstance": unary(pb.ResumeRequest, self._resume),
            "PurgeInstances": unary(pb.PurgeInstancesRequest, self._purge),
            "RerunWorkflowFromEvent": unary(pb.RerunWorkflowFromEventRequest, self._rerun),
            "GetInstanceHistory": unary(pb.GetInstanceHistoryRequest, self._history),
            "ListInstanceIDs": unary(pb.ListInstanceIDsRequest, self._list),
        }
        return {TASK_HUB + name: handler for name, handler in methods.items()}

    # Workers

    async def _hello(self, _request: Empty, _call: Call) -> None:
        # A Python worker that is greeted and then refused a stream reconnects in a tight loop.
        if not self._backend.ready:
            raise Unavailable(NOT_READY)

    async def _work_items(self, request: pb.GetWorkItemsRequest, call: Call) -> None:
        capabilities = frozenset(request.capabilities)
        profile = WorkerProfile(call.peer(), call.header("user-agent"), capabilities)
        await call.send_headers()  # .NET 1.16 gives up on a call whose headers take 100 s.
        if self._daprd:
            await self._daprd.started.wait()
        worker = self._backend.engine.connect_worker(profile)
        try:
            async with watchdog(SEND_TIMEOUT) as sending:
                while (item := await worker.next_item()) is not None:
                    with sending:
                        await call.write(item)
                    del item  # It may be large, and the next may be long in coming.
        except TimeoutError:
            log.warning("dropping a worker that stopped reading", extra={"peer": profile.peer})
            raise Unavailable(
                f"The worker read nothing from its stream for {SEND_TIMEOUT:g} s. Connect again."
            ) from None
        finally:
            worker.close()
        if not worker.traits.quits_if_first_stream_fails:
            raise Unavailable("The sidecar has ended the worker's stream. Connect again.")

    def _complete(
        self, response: pb.WorkflowResponse | pb.ActivityResponse, call: Call
    ) -> Awaitable[None] | None:
        # Only an answer without a token is matched by its connection, and asking is not free.
        peer = "" if response.completionToken else call.peer()
        return self._backend.engine.take_answer(response, peer)

    # Clients

    def _workflows(self, router: pb.TaskRouter) -> WorkflowClient:
        return self._backend.engine.workflows(router.targetAppID, router.targetAppNamespace)

    async def _start(
        self, request: pb.CreateInstanceRequest, call: Call
    ) -> pb.CreateInstanceResponse:
        if not request.parentTraceContext.traceParent and (trace := trace_of_call(call)):
            request.parentTraceContext.CopyFrom(trace)
        instance_id = await self._workflows(request.router).start(request, _start_wait(call))
        return pb.CreateInstanceResponse(instanceId=instance_id)

    async def _get(self, request: pb.GetInstanceRequest, _: Call) -> pb.GetInstanceResponse:
        workflows = self._workflows(request.router)
        state = await workflows.get(request.instanceId, request.getInputsAndOutputs)
        return pb.GetInstanceResponse(exists=state is not None, workflowState=state)

    async def _wait_for_start(
        self, request: pb.GetInstanceRequest, call: Call
    ) -> pb.GetInstanceResponse:
        workflows = self._workflows(request.router)
        await call.send_headers()
        async with self._polls.open():
            state = await workflows.wait_for_start(request.instanceId, request.getInputsAndOutputs)
        return pb.GetInstanceResponse(exists=state is not None, workflowState=state)

    async def _wait_for_completion(
        self, request: pb.GetInstanceRequest, call: Call
    ) -> pb.GetInstanceResponse:
        workflows = self._workflows(request.router)
        await call.send_headers()
        async with self._polls.open():
            state = await workflows.wait_for_completion(
                request.instanceId, request.getInputsAndOutputs
            )
        return pb.GetInstanceResponse(exists=state is not None, workflowState=state)

    async def _raise_event(self, request: pb.RaiseEventRequest, _: Call) -> None:
        payload = request.input.value if request.HasField("input") else None
        await self._workflows(request.router).raise_event(request.instanceId, request.name, payload)

    async def _terminate(self, request: pb.TerminateRequest, _: Call) -> None:
        output = request.output.value if request.HasField("output") else None
        workflows = self._workflows(request.router)
        await workflows.terminate(request.instanceId, output, request.recursive)

    async def _suspend(self, request: pb.SuspendRequest, _: Call) -> None:
        reason = request.reason.value or None
        await self._workflows(request.router).suspend(request.instanceId, reason)

    async def _resume(self, request: pb.ResumeRequest, _: Call) -> None:
        reason = request.reason.value or None
        await self._workflows(request.router).resume(request.instanceId, reason)

    async def _purge(self, request: pb.PurgeInstancesRequest, _: Call) -> pb.PurgeInstancesResponse:
        workflows = self._workflows(request.router)
        if request.HasField("purgeInstanceFilter"):
            count = await workflows.purge_matching(
                request.purgeInstanceFilter, request.recursive, request.force
            )
        elif request.HasField("instanceId"):
            count = await workflows.purge(request.instanceId, request.recursive, request.force)
        else:
            raise InvalidRequest("The purge names nothing. Give an instance ID or a filter.")
        return pb.PurgeInstancesResponse(deletedInstanceCount=count)

    async def _rerun(
        self, request: pb.RerunWorkflowFromEventRequest, _: Call
    ) -> pb.RerunWorkflowFromEventResponse:
        instance_id = await self._workflows(request.router).rerun(request)
        return pb.RerunWorkflowFromEventResponse(newInstanceID=instance_id)

    async def _history(
        self, request: pb.GetInstanceHistoryRequest, call: Call
    ) -> pb.GetInstanceHistoryResponse:
        history = await self._backend.engine.workflows().history(request.instanceId)
        return history_for(traits_of(call.header("user-agent")), history)

    async def _list(
        self, request: pb.ListInstanceIDsRequest, _: Call
    ) -> pb.ListInstanceIDsResponse:
        page_size = request.pageSize if request.HasField("pageSize") else None
        workflows = self._backend.engine.workflows()
        ids, token = await workflows.list_ids(
            page_size, request.continuationToken or None, request.instanceIdPrefix
        )
        return pb.ListInstanceIDsResponse(instanceIds=ids, continuationToken=token)


def _start_wait(call: Call) -> float:
    """Leaves time to reply: a caller whose deadline passes cannot tell that its start is stored."""
    remaining = call.time_remaining()
    return MAX_START_WAIT if remaining is None else min(MAX_START_WAIT, 0.8 * remaining)
