"""Instances, explanations and reminders as JSON."""

from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any, TypeAlias

from google.protobuf.wrappers_pb2 import StringValue

from perdure.instants import SECOND, Instant, from_timestamp
from perdure.jobs import Job
from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core import generations
from perdure_sidecar.core.causes import Cause
from perdure_sidecar.core.envelopes import ref_of
from perdure_sidecar.core.errors import Unsupported
from perdure_sidecar.core.limits import FIRST_SECOND, LAST_SECOND
from perdure_sidecar.core.records import TERMINAL, Status, Summary
from perdure_sidecar.core.restore import read_header
from perdure_sidecar.core.view import reason_name, view

Json: TypeAlias = dict[str, Any]

STATUSES: Mapping[str, Status] = {each.name: each for each in Status if each != Status.PURGED}
STALL_REASONS: Mapping[str, int] = dict(pb.StalledReason.items())

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_EARLIEST, _LATEST = FIRST_SECOND * SECOND, (LAST_SECOND + 1) * SECOND - 1
"""A worker can ask for a timer outside these."""


def time_of(instant: Instant) -> str:
    moment = EPOCH + timedelta(microseconds=min(max(instant, _EARLIEST), _LATEST))
    return moment.isoformat(timespec="microseconds").replace("+00:00", "Z")


def reason_of(number: int | None) -> str | None:
    return None if number is None else reason_name(number)


def payload(value: StringValue, limit: int) -> Json:
    """An offloaded payload is not fetched: its text is the reference that history holds."""
    whole, ref = value.value.encode(), ref_of(value)
    truncated = 0 < limit < len(whole)
    return {
        "text": whole[:limit].decode(errors="ignore") if truncated else value.value,
        "size": ref.size if ref else len(whole),
        "truncated": truncated,
        "offloaded": ref is not None,
    }


def failure(details: pb.TaskFailureDetails) -> Json:
    return {
        "type": details.errorType,
        "message": details.errorMessage,
        "stackTrace": details.stackTrace.value or None,
    }


def cause(found: Cause) -> Json:
    return {"errorType": found.error_type, "step": found.step}


def row(summary: Summary, details: Mapping[int, bytes], limit: int) -> Json:
    """One line of a list. An instance that a newer release wrote must not fail the others."""
    try:
        state = view(summary, details)
    except (Unsupported, ValueError) as error:  # A newer format, or an unknown stall reason.
        state = pb.WorkflowState(failureDetails=pb.TaskFailureDetails(errorMessage=str(error)))
    return _row(summary, state, limit)


def _row(summary: Summary, state: pb.WorkflowState, limit: int) -> Json:
    custom = payload(state.customStatus, limit) if state.HasField("customStatus") else None
    return {
        "id": summary.instance_id,
        "name": summary.name,
        "status": Status(summary.status).name,
        "createdAt": time_of(summary.created_at),
        "updatedAt": time_of(summary.updated_at),
        "endedAt": time_of(summary.updated_at) if summary.status in TERMINAL else None,
        "parentId": summary.parent_id,
        "stallReason": reason_of(summary.stall_reason),
        "stallRemedy": _stall_remedy(summary),
        "customStatus": custom,
        "failureMessage": state.failureDetails.errorMessage[: limit or None] or None,
    }


def _stall_remedy(summary: Summary) -> str | None:
    with suppress(Unsupported):
        if summary.status == Status.STALLED and (header := read_header(summary)):
            return header.stall.remedy or None
    return None


def instance(summary: Summary, details: Mapping[int, bytes], limit: int) -> Json:
    state, header = view(summary, details), read_header(summary) or st.Header()

    def time_in(field: Any) -> str | None:
        return time_of(from_timestamp(getattr(state, field))) if state.HasField(field) else None

    return _row(summary, state, limit) | {
        "executionId": summary.execution_id,
        "generation": generations.number(header),
        "firstCreatedAt": time_of(generations.first_created_at(header, summary.created_at)),
        "continuedAt": time_of(summary.created_at) if header.generations.earlier else None,
        "suspended": header.suspended,
        **rerun_links(header),
        "startedAt": time_in("startedAt"),
        "completedAt": time_in("completedTimestamp"),
        "scheduledStartAt": time_in("scheduledStartTimestamp"),
        "version": state.version.value or None,
        "parentAppId": state.parentAppId.value or None,
        "input": payload(state.input, limit) if state.HasField("input") else None,
        "output": payload(state.output, limit) if state.HasField("output") else None,
        "failure": failure(state.failureDetails) if state.HasField("failureDetails") else None,
    }


def explanation(explained: st.Explanation) -> Json:
    error, history = explained.last_error, explained.history
    last_error = {
        "source": error.source,
        "type": error.type,
        "message": error.message,
        "at": _time_or_none(error.at),
    }
    return {
        "headline": explained.headline,
        "waits": list(map(_wait, explained.waits)),
        "unawaited": list(map(_wait, explained.unawaited)),
        "moreWaits": explained.more_waits,
        "lastError": last_error if explained.HasField("last_error") else None,
        "history": {
            "events": history.events,
            "storedBytes": history.stored_bytes,
            "restoredBytes": history.restored_bytes,
            "limitBytes": history.limit_bytes,
            "ratio": history.ratio,
            "suggestRatio": history.suggest_ratio,
            "warnRatio": history.warn_ratio,
            "stallRatio": history.stall_ratio,
            "remedy": history.remedy,
            "contributors": [
                {"label": each.label, "bytes": each.bytes, "share": each.share, "count": each.count}
                for each in history.contributors
            ],
        },
    }


def _wait(wait: st.Explanation.Waiting) -> Json:
    return {
        "kind": wait.kind,
        "name": wait.name,
        "since": _time_or_none(wait.since),
        "until": _time_or_none(wait.until),
        "detail": wait.detail,
        "remedy": wait.remedy,
        "instanceId": wait.instance_id or None,
        "appId": wait.app_id or None,
        "task": wait.task_id if wait.HasField("task_id") else None,
        "timeoutSeconds": wait.timeout_seconds or None,
        "lostDeliveries": wait.lost_deliveries,
        "maxDeliveries": wait.max_deliveries or None,
        "priority": wait.priority or None,
    }


def rerun_links(header: st.Header) -> Json:
    def link(other: st.RerunLink) -> Json:
        return {"id": other.instance_id, "eventId": other.event_id, "at": time_of(other.at)}

    return {
        "rerunOf": link(header.rerun_of) if header.HasField("rerun_of") else None,
        "reruns": list(map(link, header.reruns)),
    }


def reminder(job: Job) -> Json:
    return {
        "instanceId": job.key.instance_id,
        "name": job.key.name,
        "executionId": job.execution_id,
        "dueAt": time_of(job.due_at),
        "periodSeconds": job.period,
    }


def _time_or_none(instant: Instant) -> str | None:
    return time_of(instant) if instant else None
