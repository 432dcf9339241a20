"""Dapr's workflow API, which HTTP and the `Dapr` gRPC service both expose."""

from collections.abc import Iterator
from contextlib import contextmanager
from random import Random

from perdure.randomness import new_id
from perdure.wire import dapr_api_pb2 as api
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.api.backend import Backend
from perdure_sidecar.api.errors import ApiError, codes_of
from perdure_sidecar.core.errors import NoSuchInstance, WorkflowError
from perdure_sidecar.core.limits import MAX_APP_ID_BYTES
from perdure_sidecar.core.names import is_plain
from perdure_sidecar.runtime.commands.client import WorkflowClient

MAX_ID_BYTES = 64
"""For a start through this API. The task hub takes longer ids, and every other call finds them."""
_START_TIME = "dapr.workflow.start_time"
ID_REUSE = "perdure.id_reuse"
_PLAIN = "Use only letters, digits, '-' and '_'."


class WorkflowApi:
    """Dapr's workflow API, shared by the HTTP routes and the `Dapr` gRPC service.

    It validates a request and passes it to the engine. Every method refuses by raising `ApiError`
    with the error code that daprd uses.
    """

    def __init__(self, backend: Backend, rng: Random) -> None:
        self._backend = backend
        self._rng = rng

    async def start(
        self, request: api.StartWorkflowRequest, trace: pb.TraceContext | None = None
    ) -> api.StartWorkflowResponse:
        if not request.workflow_name:
            raise ApiError(400, "ERR_WORKFLOW_NAME_MISSING", "No workflow name was given.")
        create = pb.CreateInstanceRequest(
            instanceId=_new_instance_id(request.instance_id or new_id(self._rng)),
            name=request.workflow_name,
            parentTraceContext=trace,
        )
        if request.input:
            create.input.value = text_of(request.input)
        if ID_REUSE in request.options:
            if request.options[ID_REUSE] != "reject":
                message = "idReuse has one value for a start. Write reject, or leave it out."
                raise ApiError(400, "ERR_MALFORMED_REQUEST", message)
            create.enforceUniqueInstanceId = True
        if start_time := request.options.get(_START_TIME):
            try:
                create.scheduledStartTimestamp.FromJsonString(start_time)
            except (ValueError, OverflowError):
                raise ApiError(
                    400,
                    "ERR_START_WORKFLOW",
                    f"{_START_TIME} is not an RFC 3339 time. Write it as 2030-01-31T09:00:00Z.",
                ) from None
        with self._calling(request.app_id, "ERR_START_WORKFLOW") as workflows:
            return api.StartWorkflowResponse(instance_id=await workflows.start(create))

    async def get(self, request: api.GetWorkflowRequest) -> api.GetWorkflowResponse | None:
        with self._calling(request.app_id, "ERR_GET_WORKFLOW") as workflows:
            state = await workflows.get(_given(request.instance_id), True)
        return None if state is None else _described(state)

    async def raise_event(self, request: api.RaiseEventWorkflowRequest) -> None:
        instance_id = _given(request.instance_id)
        if not request.event_name:
            raise ApiError(400, "ERR_WORKFLOW_EVENT_NAME_MISSING", "No event name was given.")
        payload = text_of(request.event_data) or None
        with self._calling(request.app_id, "ERR_RAISE_EVENT_WORKFLOW") as workflows:
            await workflows.raise_event(instance_id, request.event_name, payload)

    async def pause(self, request: api.PauseWorkflowRequest) -> None:
        with self._calling(request.app_id, "ERR_PAUSE_WORKFLOW") as workflows:
            await workflows.suspend(_given(request.instance_id), None)

    async def resume(self, request: api.ResumeWorkflowRequest) -> None:
        with self._calling(request.app_id, "ERR_RESUME_WORKFLOW") as workflows:
            await workflows.resume(_given(request.instance_id), None)

    async def terminate(self, request: api.TerminateWorkflowRequest) -> None:
        with self._calling(request.app_id, "ERR_TERMINATE_WORKFLOW") as workflows:
            try:
                await workflows.terminate(_given(request.instance_id), None, recursive=True)
            except NoSuchInstance:
                raise not_found(request.instance_id) from None

    async def purge(self, request: api.PurgeWorkflowRequest) -> None:
        with self._calling(request.app_id, "ERR_PURGE_WORKFLOW") as workflows:
            try:
                await workflows.purge(_given(request.instance_id), recursive=True, force=False)
            except NoSuchInstance:
                raise not_found(request.instance_id) from None

    @contextmanager
    def _calling(self, app_id: str, error_code: str) -> Iterator[WorkflowClient]:
        if not is_plain(app_id, MAX_APP_ID_BYTES):
            message = f"The app ID {app_id[:100]!r} is invalid or too long. {_PLAIN}"
            raise ApiError(400, "ERR_WORKFLOW_APP_ID_INVALID", message)
        try:
            yield self._backend.engine.workflows(app_id)
        except WorkflowError as error:
            raise ApiError(codes_of(error).http, error_code, str(error)) from None


def not_found(instance_id: str) -> ApiError:
    message = f"unable to find workflow with the provided instance ID: {instance_id}"
    return ApiError(404, "ERR_INSTANCE_ID_NOT_FOUND", message)


def text_of(body: bytes) -> str:
    try:
        return body.decode()
    except UnicodeDecodeError as error:
        message = f"The body is not UTF-8 at byte {error.start}. Send text, such as JSON."
        raise ApiError(400, "ERR_MALFORMED_REQUEST", message) from None


def _given(instance_id: str) -> str:
    if not instance_id:
        raise ApiError(400, "ERR_INSTANCE_ID_PROVIDED_MISSING", "No instance ID was given.")
    return instance_id


def _new_instance_id(instance_id: str) -> str:
    if (size := len(instance_id.encode())) > MAX_ID_BYTES:
        message = f"The instance ID has {size} bytes. Use at most {MAX_ID_BYTES}."
        raise ApiError(400, "ERR_INSTANCE_ID_TOO_LONG", message)
    if not is_plain(instance_id, MAX_ID_BYTES):
        message = f"The instance ID {instance_id!r} is invalid. {_PLAIN}"
        raise ApiError(400, "ERR_INSTANCE_ID_INVALID", message)
    return instance_id


def _described(state: pb.WorkflowState) -> api.GetWorkflowResponse:
    properties = {}
    if state.HasField("input"):
        properties["input"] = state.input.value
    if state.HasField("customStatus"):
        properties["custom_status"] = state.customStatus.value
    if state.HasField("failureDetails"):
        failure = state.failureDetails
        properties["failure.error_type"] = failure.errorType
        properties["failure.error_message"] = failure.errorMessage
        if failure.HasField("stackTrace"):
            properties["failure.stack_trace"] = failure.stackTrace.value
    elif state.HasField("output"):
        properties["output"] = state.output.value
    status = pb.OrchestrationStatus.Name(state.workflowStatus).removeprefix("ORCHESTRATION_STATUS_")
    return api.GetWorkflowResponse(
        instance_id=state.instanceId,
        workflow_name=state.name,
        created_at=state.createdTimestamp,
        last_updated_at=state.lastUpdatedTimestamp,
        # This API's clients know no STALLED.
        runtime_status="UNKNOWN" if status == "STALLED" else status,
        properties={f"dapr.workflow.{key}": value for key, value in properties.items()},
    )
