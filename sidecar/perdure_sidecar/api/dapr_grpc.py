"""The workflow, metadata and shutdown methods of the `dapr.proto.runtime.v1.Dapr` service."""

from collections.abc import Mapping
from functools import partial

from google.protobuf.empty_pb2 import Empty

from perdure.wire import dapr_api_pb2 as api
from perdure_sidecar.api.access import NOT_ALLOWED, Access
from perdure_sidecar.api.grpc.calls import Call
from perdure_sidecar.api.grpc.methods import Method, refusing, unary
from perdure_sidecar.api.grpc_codes import Code
from perdure_sidecar.api.metadata import MetadataApi
from perdure_sidecar.api.relay.daprd import Daprd
from perdure_sidecar.api.relay.grpc_calls import SERVICE
from perdure_sidecar.api.shutdown import ShutDown
from perdure_sidecar.api.trace_headers import trace_of_call
from perdure_sidecar.api.workflows import WorkflowApi


def dapr_handlers(
    workflows: WorkflowApi,
    metadata: MetadataApi,
    access: Access,
    shut_down: ShutDown,
    daprd: Daprd | None,
) -> Mapping[str, Method]:
    async def get(request: api.GetWorkflowRequest, _: Call) -> api.GetWorkflowResponse:
        # Unlike HTTP, this answers an unknown ID with success.
        found = await workflows.get(request)
        return found or api.GetWorkflowResponse(instance_id=request.instance_id)

    async def get_metadata(_request: api.GetMetadataRequest, _: Call) -> api.GetMetadataResponse:
        return metadata.get()

    async def set_metadata(request: api.SetMetadataRequest, _: Call) -> None:
        metadata.set(request.key, request.value)

    async def shutdown(_request: Empty, call: Call) -> None:
        await shut_down("grpc", dict(call.metadata()))

    if daprd:
        merge = partial(daprd.with_workflows, metadata.workflows)
        metadata_methods = {"GetMetadata": daprd.grpc.handler(SERVICE + "GetMetadata", merge)}
    else:
        metadata_methods = {
            "GetMetadata": unary(api.GetMetadataRequest, get_metadata),
            "SetMetadata": unary(api.SetMetadataRequest, set_metadata),
        }
    workflow_methods = {
        "Start": unary(api.StartWorkflowRequest, lambda r, c: workflows.start(r, trace_of_call(c))),
        "Get": unary(api.GetWorkflowRequest, get),
        "RaiseEvent": unary(api.RaiseEventWorkflowRequest, lambda r, _: workflows.raise_event(r)),
        "Pause": unary(api.PauseWorkflowRequest, lambda r, _: workflows.pause(r)),
        "Resume": unary(api.ResumeWorkflowRequest, lambda r, _: workflows.resume(r)),
        "Terminate": unary(api.TerminateWorkflowRequest, lambda r, _: workflows.terminate(r)),
        "Purge": unary(api.PurgeWorkflowRequest, lambda r, _: workflows.purge(r)),
    }
    methods = [
        ("Shutdown", "v1", "shutdown", unary(Empty, shutdown)),
        *((method, "v1", "metadata", handler) for method, handler in metadata_methods.items()),
        *(
            (f"{verb}Workflow{stage}", f"v1{stage.lower()}", "workflows", handler)
            for verb, handler in workflow_methods.items()
            for stage in ("Alpha1", "Beta1")
        ),
    ]
    not_allowed = refusing(Code.UNIMPLEMENTED, NOT_ALLOWED)
    return {
        SERVICE + method: (handler if access.rules.allows(block, version, "grpc") else not_allowed)
        for method, version, block, handler in methods
    }
