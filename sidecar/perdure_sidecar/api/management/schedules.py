"""The routes for schedules: what they take, and a schedule as JSON."""

from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import Field

from perdure.instants import from_timestamp, to_timestamp
from perdure.wire import schedules_pb2 as sc
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.api.errors import ApiError
from perdure_sidecar.api.management import views
from perdure_sidecar.api.management.requests import Body, Name, Paged, Parameters, Time
from perdure_sidecar.api.management.views import Json, time_of
from perdure_sidecar.core.errors import AlreadyExists, NotFound
from perdure_sidecar.core.messages import text
from perdure_sidecar.core.records import Status
from perdure_sidecar.core.schedule_ids import run_prefix
from perdure_sidecar.runtime.commands.schedules import Schedule
from perdure_sidecar.runtime.engine import Engine


class OfSchedule(Parameters):
    """The parameters of the `schedule` route."""

    name: Name


class OfSchedules(Paged):
    """The parameters of the `schedules` route, which lists them in order of name."""


class Named(Body):
    """The body of the routes that trigger, pause, resume and delete a schedule."""

    name: Name


class Create(Named):
    """The body of the `create-schedule` route."""

    workflow: Name
    cron: Name
    input: str | None = None
    start_at: Time | None = None
    end_at: Time | None = None
    repeats: int | None = Field(None, ge=1, lt=2**32)
    target_app_id: Name | None = None
    skip_missed: bool = False
    skip_overlap: bool = False
    overwrite: bool = False


async def get(engine: Engine, asked: OfSchedule) -> Json:
    with _of_a_schedule():
        return _view(engine, await engine.schedules().get(asked.name), asked.payload_limit)


async def page(engine: Engine, asked: OfSchedules) -> Json:
    found, cursor = await engine.schedules().page(asked.limit, asked.cursor)
    return {
        "schedules": [_view(engine, each, asked.payload_limit) for each in found],
        "next": cursor,
    }


async def create(engine: Engine, asked: Create) -> Json:
    spec = pb.WorkflowSchedule(
        name=asked.name,
        workflowName=asked.workflow,
        schedule=asked.cron,
        input=text(asked.input),
        dueTime=None if asked.start_at is None else to_timestamp(asked.start_at),
        expirationTime=None if asked.end_at is None else to_timestamp(asked.end_at),
        repeats=asked.repeats,
        targetAppID=asked.target_app_id,
        skipMissed=asked.skip_missed or None,
    )
    definition = sc.Definition(spec=spec, skip_overlap=asked.skip_overlap)
    with _of_a_schedule():
        await engine.schedules().create(definition, asked.overwrite)
    return {}


async def trigger(engine: Engine, asked: Named) -> Json:
    with _of_a_schedule():
        return {"id": await engine.schedules().trigger(asked.name)}


async def pause(engine: Engine, asked: Named) -> Json:
    with _of_a_schedule():
        await engine.schedules().pause(asked.name)
    return {}


async def resume(engine: Engine, asked: Named) -> Json:
    with _of_a_schedule():
        await engine.schedules().resume(asked.name)
    return {}


async def delete(engine: Engine, asked: Named) -> Json:
    with _of_a_schedule():
        await engine.schedules().delete(asked.name)
    return {}


@contextmanager
def _of_a_schedule() -> Iterator[None]:
    """The usual codes of these refusals speak of instances."""
    try:
        yield
    except NotFound as error:
        raise ApiError(404, "ERR_SCHEDULE_NOT_FOUND", str(error)) from None
    except AlreadyExists as error:
        raise ApiError(409, "ERR_SCHEDULE_EXISTS", str(error)) from None


def _view(engine: Engine, schedule: Schedule, limit: int) -> Json:
    spec, progress = schedule.definition.spec, schedule.progress
    start_at, end_at = (
        time_of(from_timestamp(getattr(spec, bound))) if spec.HasField(bound) else None
        for bound in ("dueTime", "expirationTime")
    )
    return {
        "name": spec.name,
        "status": schedule.state,
        "problem": schedule.problem or None,
        "workflow": spec.workflowName or None,
        "cron": spec.schedule or None,
        "input": views.payload(spec.input, limit) if spec.HasField("input") else None,
        "startAt": start_at,
        "endAt": end_at,
        "repeats": spec.repeats or None,
        "targetAppId": spec.targetAppID or None,
        "skipMissed": spec.skipMissed,
        "skipOverlap": schedule.definition.skip_overlap,
        "createdAt": time_of(progress.created_at) if progress.created_at else None,
        "nextRuns": list(map(time_of, schedule.upcoming)),
        "runIdPrefix": run_prefix(engine.inspector().settings().policy, spec.name),
        "runs": progress.run_count,
        "missed": progress.missed,
        "overlapped": progress.overlapped,
        "refused": progress.refused,
        "undelivered": list(schedule.undelivered),
        "lastRun": _last_run(schedule) if progress.HasField("last_run") else None,
    }


def _last_run(schedule: Schedule) -> Json:
    run, state = schedule.progress.last_run, schedule.last_run
    return {
        "id": run.instance_id,
        "appId": run.app_id,
        "dueAt": time_of(run.at),
        "status": Status(state.workflowStatus).name if state else None,
    }
