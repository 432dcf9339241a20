"""An instance as clients see it."""

from collections.abc import Mapping
from contextlib import suppress
from typing import cast

from google.protobuf.message import DecodeError

from perdure.instants import to_timestamp
from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core.instance import Detail
from perdure_sidecar.core.records import Status, Summary
from perdure_sidecar.core.restore import read_header


def view(summary: Summary, details: Mapping[int, bytes] | None) -> pb.WorkflowState:
    """Payloads are included when `details` is given."""
    header = read_header(summary) or st.Header()
    state = pb.WorkflowState(
        instanceId=summary.instance_id,
        name=summary.name,
        workflowStatus=cast("pb.OrchestrationStatus.ValueType", summary.status.value),
        createdTimestamp=to_timestamp(summary.created_at),
        lastUpdatedTimestamp=to_timestamp(header.ended_at or summary.updated_at),
    )
    state.executionId.value = summary.execution_id
    if header.HasField("start_at"):
        state.scheduledStartTimestamp.CopyFrom(to_timestamp(header.start_at))
    if header.HasField("first_turn_at"):
        state.startedAt.CopyFrom(to_timestamp(header.first_turn_at))
    if header.HasField("ended_at"):
        state.completedTimestamp.CopyFrom(to_timestamp(header.ended_at))
    if header.HasField("version_name"):
        state.version.value = header.version_name
    if summary.parent_id is not None:
        state.parentInstanceId.value = summary.parent_id
        state.parentAppId.value = header.origin.app_id
    if summary.status == Status.STALLED:
        state.failureDetails.errorType = pb.StalledReason.Name(header.stall.reason)
        state.failureDetails.errorMessage = header.stall.description
    if details is not None:
        with suppress(DecodeError, UnicodeDecodeError):  # A damaged instance stays readable.
            _add_payloads(state, details)
    return state


def _add_payloads(state: pb.WorkflowState, details: Mapping[int, bytes]) -> None:
    start = pb.HistoryEvent.FromString(details.get(Detail.START, b"")).executionStarted
    state.tags.update(start.tags)
    if start.HasField("input"):
        state.input.CopyFrom(start.input)
    if Detail.CUSTOM_STATUS in details:
        state.customStatus.value = details[Detail.CUSTOM_STATUS].decode()
    end = pb.HistoryEvent.FromString(details.get(Detail.END, b"")).executionCompleted
    if end.HasField("result"):
        state.output.CopyFrom(end.result)
    if end.HasField("failureDetails"):
        state.failureDetails.CopyFrom(end.failureDetails)
