"""Envelopes, which replace offloaded payloads, and the search for payloads in a message.

An envelope is recognized by an extra protobuf field next to its text, so a user's JSON can never be
mistaken for one. Copies of a message keep that field, and it is removed from all outside input.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet
from google.protobuf.wrappers_pb2 import StringValue

from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core.errors import Unsupported

M = TypeVar("M", bound=Message)

VERSION = 1
TYPICAL_SIZE = 500
_NAME = "__daprPayloadRef"
_HINT = _NAME.encode()
_MARK = st.MarkedValue.OFFLOADED_FIELD_NUMBER
_PAYLOAD_FIELDS = ("input", "result", "output")


class Ref(NamedTuple):
    """The contents of an envelope: where an offloaded payload is, and how to check it.

    The payload pipeline uses it to store, fetch and delete the blob. `size` and `sha256` describe
    the payload before any encryption.
    """

    component: str
    key: str
    size: int
    sha256: str
    crypto: tuple[str, str] | None = None
    """If the blob is encrypted, the crypto Component and the name of the key in it."""


def enclose(value: StringValue, ref: Ref) -> None:
    body: dict[str, object] = {
        "v": VERSION,
        "component": ref.component,
        "key": ref.key,
        "size": ref.size,
        "sha256": ref.sha256,
        "encoding": "identity",
    }
    if ref.crypto:
        body["crypto"] = {"component": ref.crypto[0], "keyName": ref.crypto[1]}
    marked = st.MarkedValue(value=json.dumps({_NAME: body}), offloaded=True)
    value.ParseFromString(marked.SerializeToString())


def ref_of(value: StringValue) -> Ref | None:
    unknown = UnknownFieldSet(value)
    if not any(unknown[i].field_number == _MARK for i in range(len(unknown))):
        return None
    body = json.loads(value.value)[_NAME]
    if body["v"] > VERSION:
        raise Unsupported(
            f"An offloaded payload has an envelope of version {body['v']}, and this release of "
            f"Perdure reads up to {VERSION}. Upgrade this sidecar."
        )
    crypto = body.get("crypto")
    key = (crypto["component"], crypto["keyName"]) if crypto else None
    return Ref(body["component"], body["key"], body["size"], body["sha256"], key)


def may_hold_one(raw: bytes) -> bool:
    """A cheap test that avoids parsing. False means that `raw` certainly holds no envelope."""
    return _HINT in raw


def rewrite(message: Message, change: Callable[[StringValue], bool]) -> bool:
    """Calls `change` on every payload in the message, and returns whether any was altered.

    `change` edits a payload in place, and returns whether it did.
    """
    changed = False
    for field, value in message.ListFields():
        if isinstance(value, StringValue):
            changed |= field.name in _PAYLOAD_FIELDS and change(value)
        elif isinstance(value, Message):
            changed |= rewrite(value, change)
        elif field.name == "rawEvents":
            for index, raw in enumerate(value):
                if rewrite(event := pb.HistoryEvent.FromString(raw), change):
                    value[index], changed = event.SerializeToString(), True
        elif field.message_type and not field.message_type.GetOptions().map_entry:
            for each in value:
                changed |= rewrite(each, change)
    return changed


def refs_in(message: Message) -> list[Ref]:
    """The reference in each envelope of the message, including repeats."""
    found = []

    def collect(value: StringValue) -> bool:
        if ref := ref_of(value):
            found.append(ref)
        return False

    rewrite(message, collect)
    return found


def refs_in_raw(kind: type[M], raws: Iterable[bytes]) -> Iterator[Ref]:
    for raw in filter(may_hold_one, raws):
        yield from refs_in(kind.FromString(raw))
