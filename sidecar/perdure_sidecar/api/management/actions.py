"""The routes that change something. Each answers once its change is durable."""

from perdure.instants import to_timestamp
from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.api.errors import ApiError
from perdure_sidecar.api.management import requests
from perdure_sidecar.api.management.reads import existing
from perdure_sidecar.api.management.views import Json
from perdure_sidecar.core import generations
from perdure_sidecar.core.errors import AlreadyExists, InvalidRequest, NotFound
from perdure_sidecar.core.messages import text
from perdure_sidecar.core.records import TERMINAL, Status
from perdure_sidecar.core.rerun_links import first_rerun_id
from perdure_sidecar.core.restore import read_header
from perdure_sidecar.runtime.engine import Engine

_START_WAIT = 5.0
"""Seconds that a start, already durable, waits for its first turn if a worker is there."""


async def start(engine: Engine, asked: requests.Start) -> Json:
    request = pb.CreateInstanceRequest(
        instanceId=asked.id or engine.workflows().new_id(), name=asked.name, input=text(asked.input)
    )
    request.enforceUniqueInstanceId = asked.id_reuse == "reject"
    if asked.start_at is not None:
        request.scheduledStartTimestamp.CopyFrom(to_timestamp(asked.start_at))
    return {"id": await engine.workflows().start(request, _START_WAIT)}


async def rerun(engine: Engine, asked: requests.Rerun) -> Json:
    request = pb.RerunWorkflowFromEventRequest(
        sourceInstanceID=asked.id,
        eventID=asked.event_id,
        newInstanceID=asked.new_id,
        input=text(asked.input),
        overwriteInput=asked.input is not None,
    )
    await _check_if_asked(engine, asked)
    source = (await existing(engine, asked.id)).summary
    if asked.once and (earlier := (read_header(source) or st.Header()).reruns):
        raise _already_rerun(asked.id, earlier[-1].instance_id)
    if is_only_id := asked.once and not asked.new_id:
        request.newInstanceID = first_rerun_id(asked.id, source.execution_id)
    try:
        return {"id": await engine.workflows().rerun(request)}
    except AlreadyExists:
        if is_only_id:  # The source has yet to hear of it.
            raise _already_rerun(asked.id, request.newInstanceID) from None
        raise
    except NotFound as error:
        advice = "Its history gives the event IDs, which some SDKs count from 1."
        raise NotFound(f"{str(error).rstrip('.')}. {advice}") from None


def _already_rerun(source_id: str, rerun_id: str) -> ApiError:
    message = f"{source_id!r} has been rerun already, as {rerun_id!r}. Look at that one first."
    return ApiError(409, "ERR_ALREADY_RERUN", message)


async def raise_event(engine: Engine, asked: requests.RaiseEvent) -> Json:
    if asked.or_start is not None:
        return await _raise_or_start(engine, asked, asked.or_start)
    if asked.start_input is not None or asked.id_reuse:
        raise requests.malformed("'startInput' and 'idReuse' are for a start. Give 'orStart' too.")
    await _check(engine, asked)
    await engine.workflows().raise_event(asked.id, asked.name, asked.input)
    return {}


async def _raise_or_start(engine: Engine, asked: requests.RaiseEvent, workflow: str) -> Json:
    if asked.created_at is not None or asked.status:
        raise requests.malformed(
            "'createdAt' and 'status' need an instance that exists. Drop them, or drop 'orStart'."
        )
    request = pb.CreateInstanceRequest(
        instanceId=asked.id,
        name=workflow,
        input=text(asked.start_input),
        enforceUniqueInstanceId=asked.id_reuse == "reject",
    )
    started = await engine.workflows().raise_event_or_start(request, asked.name, asked.input)
    return {"started": started}


async def suspend(engine: Engine, asked: requests.WithReason) -> Json:
    await _check(engine, asked)
    await engine.workflows().suspend(asked.id, asked.reason)
    return {}


async def resume(engine: Engine, asked: requests.WithReason) -> Json:
    await _check(engine, asked)
    await engine.workflows().resume(asked.id, asked.reason)
    return {}


async def retry(engine: Engine, asked: requests.Target) -> Json:
    await _check_if_asked(engine, asked)
    try:
        await engine.workflows().retry(asked.id)
    except InvalidRequest:
        # During a rollback it may have just resumed by itself, which a bulk retry can skip.
        await _check_if_asked(engine, asked)
        raise
    return {}


async def resolve(engine: Engine, asked: requests.Resolve) -> Json:
    if (asked.output is None) == (asked.error is None):
        raise requests.malformed("The activity needs one outcome. Give either 'output' or 'error'.")
    await _check_if_asked(engine, asked)
    outcome = st.Resolve(task_id=asked.task, output=text(asked.output))
    if asked.error is not None:
        outcome.error = asked.error
    await engine.workflows().resolve(asked.id, outcome)
    return {}


async def terminate(engine: Engine, asked: requests.Terminate) -> Json:
    only = await _check(engine, asked)
    await engine.workflows().terminate(asked.id, asked.output, asked.recursive, only)
    return {}


async def purge(engine: Engine, asked: requests.Purge) -> Json:
    # A forced purge also gives up an ID that an import has reserved, where there is no instance.
    is_unconditional = asked.force and asked.created_at is None and not asked.status
    only = "" if is_unconditional else await _check(engine, asked, may_be_finished=True)
    return {"purged": await engine.workflows().purge(asked.id, asked.recursive, asked.force, only)}


async def _check_if_asked(engine: Engine, target: requests.Target) -> None:
    """A repair needs no instance unless it names a state: an activity can outlive its workflow."""
    if target.created_at is not None or target.status:
        await _check(engine, target, may_be_finished=True)


async def _check(engine: Engine, target: requests.Target, *, may_be_finished: bool = False) -> str:
    """The engine ignores a command to a finished instance, but a person wants to be told.

    Returns the first execution of the workflow that was checked, if the caller meant only that one.
    """
    summary = (await existing(engine, target.id)).summary
    status = Status(summary.status).name
    if target.created_at is not None and not generations.is_generation(summary, target.created_at):
        message = f"{target.id!r} has been started again. Read it again first."
        raise ApiError(409, "ERR_INSTANCE_REPLACED", message)
    if summary.status in TERMINAL and not may_be_finished:
        message = f"{target.id!r} is already {status}, so nothing was done. It can be rerun."
        raise ApiError(409, "ERR_INSTANCE_FINISHED", message)
    if target.status and summary.status not in target.status:
        message = f"{target.id!r} is {status} now. Read it again first."
        raise ApiError(409, "ERR_INSTANCE_STATUS_CHANGED", message)
    return "" if target.created_at is None else generations.first_execution_of_row(summary)
