"""The task hub's calls for schedules, which the Go SDK makes."""

from collections.abc import Mapping

from perdure.instants import to_timestamp
from perdure.wire import schedules_pb2 as sc
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.api.backend import Backend
from perdure_sidecar.api.grpc.calls import Call
from perdure_sidecar.api.grpc.methods import Method, unary
from perdure_sidecar.api.grpc.router import TASK_HUB
from perdure_sidecar.core.messages import copy_fields, text
from perdure_sidecar.runtime.commands.schedules import Schedule

_STATES = {
    "ACTIVE": pb.WORKFLOW_SCHEDULE_STATE_ACTIVE,
    "PAUSED": pb.WORKFLOW_SCHEDULE_STATE_ACTIVE,  # The protocol has no pause. It has no next run.
    "COMPLETED": pb.WORKFLOW_SCHEDULE_STATE_COMPLETED,
    "FAILED": pb.WORKFLOW_SCHEDULE_STATE_FAILED,
}
_LARGEST_COUNT = 2**32 - 1


class TaskHubSchedules:
    """Translates each of the five calls into one on `ScheduleClient`, and keeps no state."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def handlers(self) -> Mapping[str, Method]:
        methods = {
            "CreateWorkflowSchedule": unary(pb.CreateWorkflowScheduleRequest, self._create),
            "GetWorkflowSchedule": unary(pb.GetWorkflowScheduleRequest, self._get),
            "ListWorkflowSchedules": unary(pb.ListWorkflowSchedulesRequest, self._list),
            "DeleteWorkflowSchedule": unary(pb.DeleteWorkflowScheduleRequest, self._delete),
            "TriggerWorkflowSchedule": unary(pb.TriggerWorkflowScheduleRequest, self._trigger),
        }
        return {TASK_HUB + name: handler for name, handler in methods.items()}

    async def _create(self, request: pb.CreateWorkflowScheduleRequest, _: Call) -> None:
        definition = sc.Definition(spec=request.schedule)
        await self._backend.engine.schedules().create(definition, request.overwrite)

    async def _get(
        self, request: pb.GetWorkflowScheduleRequest, _: Call
    ) -> pb.GetWorkflowScheduleResponse:
        schedule = await self._backend.engine.schedules().get(request.name)
        return pb.GetWorkflowScheduleResponse(schedule=_on_wire(schedule))

    async def _list(
        self, request: pb.ListWorkflowSchedulesRequest, _: Call
    ) -> pb.ListWorkflowSchedulesResponse:
        schedules = self._backend.engine.schedules()
        page, token = await schedules.page(request.pageSize, request.continuationToken)
        return pb.ListWorkflowSchedulesResponse(
            schedules=list(map(_on_wire, page)), continuationToken=token
        )

    async def _delete(self, request: pb.DeleteWorkflowScheduleRequest, _: Call) -> None:
        await self._backend.engine.schedules().delete(request.name)

    async def _trigger(
        self, request: pb.TriggerWorkflowScheduleRequest, _: Call
    ) -> pb.TriggerWorkflowScheduleResponse:
        run_id = await self._backend.engine.schedules().trigger(request.name)
        return pb.TriggerWorkflowScheduleResponse(instanceId=run_id)


def _on_wire(schedule: Schedule) -> pb.WorkflowSchedule:
    progress, state = schedule.progress, schedule.last_run
    status = pb.WorkflowScheduleStatus(
        state=_STATES[schedule.state],
        createdAt=to_timestamp(progress.created_at) if progress.created_at else None,
        nextRunTime=to_timestamp(schedule.upcoming[0]) if schedule.upcoming else None,
        runCount=min(progress.run_count, _LARGEST_COUNT),
        failureMessage=text(schedule.problem or None),
    )
    if progress.HasField("last_run"):
        status.lastRunTime.CopyFrom(to_timestamp(progress.last_run.at))
        status.lastRun.instanceId = progress.last_run.instance_id
    if state:
        status.lastRun.runtimeStatus = state.workflowStatus
        fields = ("createdTimestamp", "lastUpdatedTimestamp", "output", "failureDetails")
        copy_fields(state, status.lastRun, *fields)
    spec = pb.WorkflowSchedule(status=status)
    spec.MergeFrom(schedule.definition.spec)
    return spec
