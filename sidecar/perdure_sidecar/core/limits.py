"""The limits on what clients and workers send, and what is done with a value that is past one.

`core/intake.py` says which of them applies to each field. docs/reference/limits.md gives the
figures to users, and a test keeps the two in step.
"""

from collections.abc import Mapping, Sized

from google.protobuf.timestamp_pb2 import Timestamp

from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core.errors import InvalidRequest
from perdure_sidecar.core.records import MAX_NAME_BYTES

MAX_APP_ID_BYTES = 253
MAX_CUSTOM_STATUS_BYTES = 4 << 20
MAX_TAG_BYTES = 64 << 10
"""For all the keys and values of one workflow's tags."""
MAX_TRACE_BYTES = 1024
MAX_TOKEN_BYTES = 64 << 10
MAX_REASON_BYTES = 32 << 10
"""For an error message, a stack trace, or the reason for a suspend or a resume."""
MAX_FAILURE_BYTES = 64 << 10
"""For the messages and stack traces of a failure and its causes. Each further one keeps
`MAX_NAME_BYTES`."""
MAX_FAILURE_DEPTH = 16
"""Protobuf refuses to parse 100 levels, and history wraps a failure in several more."""
MAX_ACTIONS = 50_000
MAX_LIST_ITEMS = 200_000
"""For the actions, the patches and the carried-over events of one turn."""
MAX_CHOICES = 64
"""For a list of values of an enum."""
MAX_LISTED_ID_BYTES = 16 << 20
MAX_EXPRESSION_BYTES = 512
MAX_SCHEDULE_INPUT_BYTES = 128 << 10

FIRST_SECOND, LAST_SECOND = -62_135_596_800, 253_402_300_799
"""The years 1 to 9999, which are all that a protobuf timestamp may hold."""

_MARK = "\n[... Perdure cut {} bytes here ...]\n"


def check_length(what: str, value: str, most: int = MAX_NAME_BYTES, *, quote: bool = True) -> None:
    """A value that may be a payload is not quoted, since the refusal can reach a log."""
    if (size := len(value.encode())) > most:
        which = f" that begins {value[:40]!r}" if quote else ""
        raise InvalidRequest(
            f"The {what}{which} has {size} bytes, and the limit is {most}. Use a shorter one."
        )


def check_count(what: str, items: Sized, most: int) -> None:
    if len(items) > most:
        raise InvalidRequest(f"There are more than {most} {what}. Use fewer at a time.")


def check_tags(tags: Mapping[str, str]) -> None:
    if (
        len(tags) > MAX_TAG_BYTES
        or sum(len(text.encode()) for pair in tags.items() for text in pair) > MAX_TAG_BYTES
    ):
        raise InvalidRequest(f"The tags have more than {MAX_TAG_BYTES} bytes. Use fewer.")


def check_time(what: str, time: Timestamp) -> None:
    if not (FIRST_SECOND <= time.seconds <= LAST_SECOND and 0 <= time.nanos < 10**9):
        raise InvalidRequest(
            f"The {what} is {time.seconds} seconds and {time.nanos} nanoseconds from 1970, which "
            "is not a valid time. Give one in the years 1 to 9999."
        )


def cut(text: str, most: int = MAX_REASON_BYTES) -> str:
    """Keeps both ends, since some languages put the cause first in a stack trace, and some last."""
    whole = text.encode()
    if len(whole) <= most:
        return text
    kept = (most - len(_MARK.format(len(whole)))) // 2
    head, tail = (part.decode(errors="ignore") for part in (whole[:kept], whole[-kept:]))
    return head + _MARK.format(len(whole) - len((head + tail).encode())) + tail


def cut_failure(failure: pb.TaskFailureDetails) -> None:
    """Edits a failure, outermost cause first, so that it cannot fill or damage a history."""
    room = MAX_FAILURE_BYTES

    def fitted(text: str) -> str:
        nonlocal room
        text = cut(text, min(MAX_REASON_BYTES, max(room, MAX_NAME_BYTES)))
        room -= len(text.encode())
        return text

    for depth in range(1, MAX_FAILURE_DEPTH + 1):
        if depth == MAX_FAILURE_DEPTH and failure.HasField("innerFailure"):
            failure.ClearField("innerFailure")
            failure.errorMessage += "\n[Perdure cut the further causes of this failure.]"
        failure.errorType = cut(failure.errorType, MAX_NAME_BYTES)
        failure.errorMessage = fitted(failure.errorMessage)
        if failure.HasField("stackTrace"):
            failure.stackTrace.value = fitted(failure.stackTrace.value)
        if not failure.HasField("innerFailure"):
            return
        failure = failure.innerFailure


def drop_long_trace(trace: pb.TraceContext) -> None:
    """Every activity and child gets a copy. W3C lets a receiver discard what is too long."""
    if trace.ByteSize() > MAX_TRACE_BYTES:
        trace.ClearField("traceState")
    if trace.ByteSize() > MAX_TRACE_BYTES:
        trace.Clear()
