"""An instance as clients see it."""

from collections.abc import Mapping
from contextlib import suppress
from typing import cast

from google.protobuf.message import DecodeError

from perdure.instants import set_timestamp
from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core import tampering
from perdure_sidecar.core.errors import WorkflowError
from perdure_sidecar.core.instance import Detail
from perdure_sidecar.core.messages import copy_fields
from perdure_sidecar.core.records import TERMINAL, Status, Summary
from perdure_sidecar.core.restore import read_header


def reason_name(reason: int) -> str:
    """A reason that only a later release knows is shown as its number."""
    known = pb.StalledReason.DESCRIPTOR.values_by_number.get(reason)
    return str(known.name if known else reason)


def view(summary: Summary, details: Mapping[int, bytes] | None) -> pb.WorkflowState:
    """The instance's state. It includes payloads if `details` is given."""
    header = read_header(summary) or st.Header()
    state = pb.WorkflowState()
    state.instanceId, state.name = summary.instance_id, summary.name
    state.workflowStatus = cast("pb.OrchestrationStatus.ValueType", int(summary.status))
    set_timestamp(state.createdTimestamp, summary.created_at)
    set_timestamp(state.lastUpdatedTimestamp, header.ended_at or summary.updated_at)
    state.executionId.value = summary.execution_id
    if header.HasField("start_at"):
        set_timestamp(state.scheduledStartTimestamp, header.start_at)
    if header.HasField("first_turn_at"):
        set_timestamp(state.startedAt, header.first_turn_at)
    if header.HasField("ended_at"):
        set_timestamp(state.completedTimestamp, header.ended_at)
    if header.HasField("version_name"):
        state.version.value = header.version_name
    if summary.parent_id is not None:
        state.parentInstanceId.value = summary.parent_id
        state.parentAppId.value = header.origin.app_id
    if summary.status == Status.STALLED:
        state.failureDetails.errorType = reason_name(header.stall.reason)
        state.failureDetails.errorMessage = header.stall.description
        if header.stall.reason == pb.HISTORY_TAMPERED:
            state.failureDetails.errorType = tampering.ERROR_TYPE
    elif header.tampering:
        state.failureDetails.errorType = tampering.ERROR_TYPE
        state.failureDetails.errorMessage = tampering.described(
            summary.instance_id, header.tampering
        )
    # A damaged instance stays readable, as far as it can be.
    if details is not None and not header.tampering:
        with suppress(DecodeError):
            _add_start(state, details)
        with suppress(UnicodeDecodeError):
            if Detail.CUSTOM_STATUS in details:
                state.customStatus.value = details[Detail.CUSTOM_STATUS].decode()
        if (end := _end(details)) is not None:
            copy_fields(end, state, "failureDetails")
            if end.HasField("result"):
                state.output.CopyFrom(end.result)
    return state


def view_for_client(summary: Summary, details: Mapping[int, bytes] | None) -> pb.WorkflowState:
    """Like `view`, but refuses an unreadable outcome, which a client would take for an empty
    one."""
    state = view(summary, details)
    is_lost = details is not None and summary.status in TERMINAL and _end(details) is None
    if is_lost and state.failureDetails.errorType != tampering.ERROR_TYPE:
        raise WorkflowError(
            f"The outcome of {summary.instance_id!r} cannot be read. Restart the sidecar with the "
            "encryption key that it was stored with, or restore the state store from a backup."
        )
    return state


def _add_start(state: pb.WorkflowState, details: Mapping[int, bytes]) -> None:
    start = pb.HistoryEvent.FromString(details.get(Detail.START, b"")).executionStarted
    if start.tags:
        state.tags.update(start.tags)
    copy_fields(start, state, "input")


def _end(details: Mapping[int, bytes]) -> pb.ExecutionCompletedEvent | None:
    with suppress(DecodeError, KeyError):
        return pb.HistoryEvent.FromString(details[Detail.END]).executionCompleted
    return None
