"""The rows in which daprd stores a workflow instance, and what they hold."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from google.protobuf.message import DecodeError, Message
from google.protobuf.wrappers_pb2 import StringValue

from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core.ledger import NEVER_SECONDS
from perdure_sidecar.core.records import MAX_NAME_BYTES

M = TypeVar("M", bound=Message)

METADATA = "||metadata"
"""Ends the key of the row that every instance has, and that every save rewrites."""
MAX_EVENTS = 200_000


class Unreadable(Exception):
    """One instance's rows make no instance. The importer reports it and goes on with the others.

    The message says what is wrong, and quotes no payload.
    """


@dataclass(frozen=True, slots=True)
class DaprInstance:
    """One instance as daprd stored it, which `decode` returns and `convert` takes.

    It has a start event, in its history or in its inbox, and no field that Perdure does not know.
    """

    start: pb.HistoryEvent
    history: Sequence[pb.HistoryEvent]
    inbox: Sequence[pb.HistoryEvent]
    absent_inbox_rows: Sequence[str]
    generation: int
    """From 1. Continuing as new and reusing the id each add one."""
    custom_status: str
    propagated: pb.PropagatedHistory | None
    signed: bool

    @property
    def end(self) -> pb.HistoryEvent | None:
        return next((e for e in reversed(self.history) if e.HasField("executionCompleted")), None)


def key_prefix(app_id: str, namespace: str) -> str:
    """What precedes the instance id in each key."""
    return f"{app_id}||dapr.internal.{namespace}.{app_id}.workflow||"


def check_name(what: str, text: str) -> None:
    try:
        size = len(text.encode())
    except UnicodeEncodeError:
        raise Unreadable(f"its {what} is not UTF-8") from None
    if not 0 < size <= MAX_NAME_BYTES:
        raise Unreadable(
            f"its {what} has {size:,} bytes, and Perdure takes 1 to {MAX_NAME_BYTES:,}"
        )


def _metadata(raw: bytes) -> st.DaprMetadata:
    if raw.startswith(b"{"):  # As Dapr 1.14 wrote it. Later releases convert nothing.
        try:
            fields = json.loads(raw)
            metadata = st.DaprMetadata(
                inbox_length=fields["InboxLength"],
                history_length=fields["HistoryLength"],
                generation=fields["Generation"],
            )
        except (ValueError, KeyError, TypeError, RecursionError):
            raise _undecodable("metadata") from None
    else:
        metadata = _parse(st.DaprMetadata, raw, "metadata")
    if (count := metadata.history_length + metadata.inbox_length) > MAX_EVENTS:
        raise Unreadable(f"its metadata counts {count:,} events, and the limit is {MAX_EVENTS:,}")
    return metadata


def leaves(raw_metadata: bytes) -> Iterator[str]:
    """The ends of the keys of the rows that count, in the order in which `decode` takes them."""
    metadata = _metadata(raw_metadata)
    yield from (f"history-{number:06d}" for number in range(metadata.history_length))
    yield from (f"inbox-{number:06d}" for number in range(metadata.inbox_length))
    yield from ("customStatus", "propagated-history")


def digest(values: Sequence[bytes | None]) -> bytes:
    whole = hashlib.sha256()
    for value in values:
        whole.update(len(value or b"").to_bytes(8))
        whole.update(value or b"")
    return whole.digest()[:16]


def decode(raw_metadata: bytes, values: Sequence[bytes | None]) -> DaprInstance:
    """`values` has one item for each of `leaves`, which is None if there is no such row."""
    metadata = _metadata(raw_metadata)
    *events, custom_status, propagated = values
    history, inbox, absent = list[pb.HistoryEvent](), list[pb.HistoryEvent](), list[str]()
    for position, (leaf, raw) in enumerate(zip(leaves(raw_metadata), events, strict=False)):
        in_history = position < metadata.history_length
        if raw is not None:
            (history if in_history else inbox).append(_event(raw, leaf))
        elif in_history:
            raise Unreadable(f"its row {leaf} is missing")
        else:
            absent.append(leaf)
    start = next((e for e in (*history, *inbox) if e.HasField("executionStarted")), None)
    if start is None:
        raise Unreadable("none of its rows is its start event")
    check_name("workflow name", start.executionStarted.name)
    if parent_id := start.executionStarted.parentInstance.workflowInstance.instanceId:
        check_name("parent's ID", parent_id)
    return DaprInstance(
        start,
        history,
        inbox,
        absent,
        metadata.generation,
        _custom_status(custom_status or b""),
        _propagated(propagated) if propagated else None,
        signed=metadata.signature_length > 0,
    )


def _event(raw: bytes, leaf: str) -> pb.HistoryEvent:
    event = _parse(pb.HistoryEvent, raw, leaf)
    if event.WhichOneof("eventType") is None:
        raise Unreadable(f"its row {leaf} holds no event of a kind that this release knows")
    if not 0 <= event.timestamp.seconds < NEVER_SECONDS:
        raise _undecodable(leaf)
    return event


def _custom_status(raw: bytes) -> str:
    if not raw.startswith(b'"'):
        return _parse(StringValue, raw, "customStatus").value
    try:
        return StringValue(value=json.loads(raw)).value  # As Dapr 1.14 wrote it.
    except ValueError:
        raise _undecodable("customStatus") from None


def _propagated(raw: bytes) -> pb.PropagatedHistory:
    leaf = "propagated-history"
    history = _parse(pb.PropagatedHistory, raw, leaf)
    for chunk in history.chunks:
        events = [_parse(pb.HistoryEvent, event, leaf) for event in chunk.rawEvents]
        chunk.rawEvents[:] = [event.SerializeToString() for event in events]
    return history


def _parse(kind: type[M], raw: bytes, leaf: str) -> M:
    """Drops signatures, and the mark that would make a payload pass for an offloaded one."""
    try:
        message = kind.FromString(raw)
    except DecodeError:
        raise _undecodable(leaf) from None
    message.DiscardUnknownFields()
    return message


def _undecodable(leaf: str) -> Unreadable:
    return Unreadable(f"its row {leaf} cannot be decoded")
