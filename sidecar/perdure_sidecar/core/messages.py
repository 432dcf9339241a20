"""Small helpers for building protobuf messages."""

from google.protobuf.message import Message
from google.protobuf.wrappers_pb2 import StringValue

from perdure.instants import Instant, from_timestamp, set_timestamp
from perdure.wire import taskhub_pb2 as pb


def copy_fields(source: Message, target: Message, *names: str) -> None:
    """Copies only the fields that are set, since SDKs treat absent and empty payloads
    differently."""
    target.SetInParent()
    for descriptor, value in source.ListFields():
        if descriptor.name not in names:
            continue
        if descriptor.message_type is None:
            setattr(target, descriptor.name, value)
        elif isinstance(value, Message):
            getattr(target, descriptor.name).CopyFrom(value)
        else:
            getattr(target, descriptor.name).MergeFrom(value)


def new_event(at: Instant, event_id: int = -1) -> pb.HistoryEvent:
    """Builds an event field by field, which is several times cheaper than keyword arguments."""
    event = pb.HistoryEvent()
    event.eventId = event_id
    set_timestamp(event.timestamp, at)
    return event


def set_time(event: pb.HistoryEvent, at: Instant) -> None:
    set_timestamp(event.timestamp, at)


def time_of(raw_event: bytes) -> Instant:
    return from_timestamp(pb.HistoryEvent.FromString(raw_event).timestamp)


def text(value: str | None) -> StringValue | None:
    return None if value is None else StringValue(value=value)


def failure(error_type: str, message: str) -> pb.TaskFailureDetails:
    return pb.TaskFailureDetails(errorType=error_type, errorMessage=message)
