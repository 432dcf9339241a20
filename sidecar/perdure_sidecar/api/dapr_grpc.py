"""The workflow and metadata methods of the `dapr.proto.runtime.v1.Dapr` service."""

from collections.abc import Mapping

from grpc import StatusCode

from perdure.wire import dapr_api_pb2 as api
from perdure_sidecar.api.access import NOT_ALLOWED, Access
from perdure_sidecar.api.grpc_server import Context, Handler, refusing, unary
from perdure_sidecar.api.metadata import MetadataApi
from perdure_sidecar.api.trace_headers import trace_of_call
from perdure_sidecar.api.workflows import WorkflowApi


def dapr_handlers(
    workflows: WorkflowApi, metadata: MetadataApi, access: Access
) -> Mapping[str, Handler]:
    async def get(request: api.GetWorkflowRequest, _: Context) -> api.GetWorkflowResponse:
        # Unlike HTTP, this answers an unknown ID with success.
        found = await workflows.get(request)
        return found or api.GetWorkflowResponse(instance_id=request.instance_id)

    async def get_metadata(_request: api.GetMetadataRequest, _: Context) -> api.GetMetadataResponse:
        return metadata.get()

    async def set_metadata(request: api.SetMetadataRequest, _: Context) -> None:
        metadata.set(request.key, request.value)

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
        ("GetMetadata", "v1", "metadata", unary(api.GetMetadataRequest, get_metadata)),
        ("SetMetadata", "v1", "metadata", unary(api.SetMetadataRequest, set_metadata)),
        *(
            (f"{verb}Workflow{stage}", f"v1{stage.lower()}", "workflows", handler)
            for verb, handler in workflow_methods.items()
            for stage in ("Alpha1", "Beta1")
        ),
    ]
    not_allowed = refusing(StatusCode.UNIMPLEMENTED, NOT_ALLOWED)
    return {
        f"/dapr.proto.runtime.v1.Dapr/{method}": (
            handler if access.rules.allows(block, version, "grpc") else not_allowed
        )
        for method, version, block, handler in methods
    }
