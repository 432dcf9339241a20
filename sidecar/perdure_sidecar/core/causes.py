"""Why a workflow failed, in a form that all the instances of one bug share.

A cause comes from failure details, which are payloads. So it is worked out when it is asked for,
and never stored or logged.
"""

import hashlib
import json
from collections.abc import Sequence
from typing import NamedTuple

from google.protobuf.message import DecodeError

from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core.failed_steps import failure_of, steps_of
from perdure_sidecar.core.history import parse_chunks
from perdure_sidecar.core.records import UNREADABLE, Section, Snapshot

MAX_CHARACTERS = 200
KEY_DIGITS = 12


class Cause(NamedTuple):
    """The type of the error that ended a workflow, and the step that raised it if one did."""

    error_type: str
    step: str | None = None
    """The name of an activity or of a child workflow."""

    @property
    def key(self) -> str:
        """Names it in a filter, and is the same on every replica."""
        return hashlib.sha256(json.dumps(self).encode()).hexdigest()[:KEY_DIGITS]


def of_snapshot(snapshot: Snapshot) -> Cause:
    try:
        return cause_of(parse_chunks(snapshot.entries[Section.HISTORY].values()))
    except DecodeError:
        return Cause(UNREADABLE)


def cause_of(events: Sequence[pb.HistoryEvent]) -> Cause:
    """SDKs wrap a step's error in one type of their own, so the step's type is what tells."""
    ends = (e.executionCompleted for e in reversed(events) if e.HasField("executionCompleted"))
    if (end := next(ends, None)) is None:
        return Cause(UNREADABLE)
    failure = failure_of(events, steps_of(events))
    if failure and failure.is_quoted and failure.step.is_work:
        return Cause(failure.step.error_type[:MAX_CHARACTERS], failure.step.name)
    return Cause(end.failureDetails.errorType[:MAX_CHARACTERS])
