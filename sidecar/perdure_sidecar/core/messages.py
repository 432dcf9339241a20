"""Small helpers for building protobuf messages."""

from google.protobuf.message import Message
from google.protobuf.wrappers_pb2 import StringValue

from perdure.wire import taskhub_pb2 as pb


def copy_fields(source: Message, target: Message, *names: str) -> None:
    """Copies the fields that are set. SDKs tell an absent payload from an empty one."""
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


def text(value: str | None) -> StringValue | None:
    return None if value is None else StringValue(value=value)


def failure(error_type: str, message: str) -> pb.TaskFailureDetails:
    return pb.TaskFailureDetails(errorType=error_type, errorMessage=message)
