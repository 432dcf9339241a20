"""How an instance appears when its signature does not hold, and what may still be done to it.

The stall is never stored in the header, since that would overwrite what was signed. `SignedStore`
lays it over the row each time that it reads one, so it ends once the signature holds again.
"""

from enum import StrEnum
from typing import NamedTuple

from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core.errors import Unavailable, WorkflowError
from perdure_sidecar.core.instance import FORMAT, OVER, status_of
from perdure_sidecar.core.records import MAX_NAME_BYTES, SLOTS_ID_PREFIX, Status, Summary

ERROR_TYPE = "DAPR_WORKFLOW_HISTORY_TAMPERED"
MARK = (Status.STALLED, pb.HISTORY_TAMPERED)
"""The status and the stall reason by which listings find a row whose signature did not hold."""


class Cause(StrEnum):
    """The kinds of `Problem`. They are the values of a metric's label."""

    MISMATCH = "mismatch"
    UNTRUSTED = "untrusted"
    UNSIGNED = "unsigned"


REMEDIES = {
    Cause.MISMATCH: "Find out what else writes to the state store. It resumes by itself if you "
    "restore its rows from a backup. Otherwise, terminate and purge it.",
    Cause.UNTRUSTED: "If the CA was replaced, add the earlier one to the retired CAs, and it "
    "resumes by itself. Otherwise, find out what else writes to the state store.",
    Cause.UNSIGNED: "If signing has just been turned on, run `perdure workflow sign --all`. "
    "Otherwise, find out what else writes to the state store.",
}


class Problem(NamedTuple):
    """Why an instance's stored state is not accepted. `why` is a clause about "it"."""

    cause: Cause
    why: str


def described(instance_id: str, why: str) -> str:
    """It begins with Dapr's words, which alerts may match."""
    return f"workflow history signature verification failed for {instance_id!r}: {why}."


def is_hidden(instance_id: str) -> bool:
    """Whether the row is one of Perdure's own, such as a schedule's, which no listing shows."""
    return len(instance_id) > MAX_NAME_BYTES or instance_id.startswith(SLOTS_ID_PREFIX)


def is_blocked(header: st.Header) -> bool:
    """Whether it was tampered with, and has not been terminated since."""
    return bool(header.tampering) and header.phase != Status.TERMINATED


def hides_parent(header: st.Header) -> bool:
    """Whether it is unknown whose child it is, until it has been restored or ended."""
    return header.guessed and is_blocked(header)


def stalled(row: Summary, trusted: st.Header | None, problem: Problem) -> Summary:
    """The row as the runtime sees it: stalled, even if it had finished, and with nothing due."""
    header = st.Header(format=FORMAT, phase=Status.RUNNING, begun=True, guessed=True)
    if trusted is not None:
        header.CopyFrom(trusted)
        for field in ("expires_at", "start_at", "ended_at", "deadlines", "times_out_at"):
            header.ClearField(field)
    if is_hidden(row.instance_id):
        header.phase = Status.PURGED
    elif header.phase in OVER:
        header.phase = Status.RUNNING
    header.tampering, remedy = problem.why, REMEDIES[problem.cause]
    description = f"{described(row.instance_id, problem.why)} {remedy}"
    header.stall.CopyFrom(st.Stall(reason=MARK[1], description=description, remedy=remedy))
    row = row._replace(needs_worker=False, due_at=None, header=header.SerializeToString())
    return with_status_of(row, header)


def is_marked(row: Summary) -> bool:
    return (row.status, row.stall_reason) == MARK


def marked(row: Summary) -> Summary:
    return row._replace(status=MARK[0], stall_reason=MARK[1])


def unmarked(row: Summary, header: st.Header) -> Summary:
    return with_status_of(row, header) if is_marked(row) else row


def with_status_of(row: Summary, header: st.Header) -> Summary:
    if header.phase not in tuple(Status):  # It is in a newer format, and will be refused.
        return row
    reason = header.stall.reason if header.HasField("stall") else None
    return row._replace(status=status_of(header), stall_reason=reason)


def refusal(header: st.Header) -> Unavailable:
    """It is temporary, so that a sender keeps its message until the instance has been restored."""
    return Unavailable(header.stall.description)


def check_readable(instance_id: str, header: st.Header | None) -> None:
    """Refuses to read a history that has been withheld, which would look like an empty one."""
    if header is not None and header.tampering:
        raise WorkflowError(
            f"{described(instance_id, header.tampering)} {header.stall.remedy}".strip()
        )
