"""One instance's history as `perdure workflow export` writes it and `perdure replay` reads it."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from google.protobuf import json_format
from google.protobuf.message import Message

from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core import imported
from perdure_sidecar.core.instance import Detail, Instance

M = TypeVar("M", bound=Message)

FORMAT = 1
_TEXTS = ("appId", "instanceId", "executionId", "name")


class Unreadable(Exception):
    """A document is not an export that this release can read. The message says why."""


class Export(NamedTuple):
    """All that a worker needs to replay one execution, and nothing that refers to a store."""

    app_id: str
    instance_id: str
    execution_id: str
    name: str
    events: Sequence[pb.HistoryEvent]
    propagated: pb.PropagatedHistory | None = None
    is_imported: bool = False
    """daprd began it, and may have recorded a step in a later turn than the one that took it."""
    stops_mid_turn: bool = False
    """Its last turn's steps are not all recorded yet."""


def of_instance(app_id: str, instance: Instance) -> Export:
    """Its offloaded payloads are still to be restored."""
    propagated, record = instance.details.get(Detail.PROPAGATED), imported.record_of(instance)
    return Export(
        *(app_id, instance.id, instance.execution_id, instance.summary.name),
        events=instance.history.events(),
        propagated=None if propagated is None else pb.PropagatedHistory.FromString(propagated),
        is_imported=record is not None and record.execution_id == instance.execution_id,
        stops_mid_turn=instance.header.needs_replay,
    )


def as_json(message: Message) -> dict[str, Any]:
    """Raises `ValueError` for a time that is outside the years 1 to 9999."""
    try:
        return json_format.MessageToDict(message)
    except json_format.Error as error:
        raise ValueError(str(error)) from None


def document(export: Export, events: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The caller converts the events with `as_json`, which for a long history takes a while."""
    return {
        "format": FORMAT,
        **dict(zip(_TEXTS, export, strict=False)),
        "imported": export.is_imported,
        "stopsMidTurn": export.stops_mid_turn,
        "events": events,
        "propagatedHistory": None if export.propagated is None else as_json(export.propagated),
    }


def read(found: object) -> Export:
    """The reverse of `document`. Raises `Unreadable`."""
    if not isinstance(found, dict) or type(version := found.get("format")) is not int:
        raise Unreadable("It is not a history. Make the file with `perdure workflow export`.")
    if version > FORMAT:
        raise Unreadable(
            f"It has format {version}, and this release reads up to {FORMAT}. Upgrade Perdure."
        )
    for key in _TEXTS:
        text = found.get(key)
        if not isinstance(text, str) or text.encode(errors="replace").decode() != text:
            raise Unreadable(f"Its {key!r} is missing or is not text. Export it again.")
    if not isinstance(events := found.get("events"), list):
        raise Unreadable("It has no list of 'events'. Export it again.")
    app_id, instance_id, execution_id, name = (found[key] for key in _TEXTS)
    propagated = found.get("propagatedHistory")
    return Export(
        *(app_id, instance_id, execution_id, name),
        events=[_parsed(each, pb.HistoryEvent(), f"event {n}") for n, each in enumerate(events)],
        propagated=None
        if propagated is None
        else _parsed(propagated, pb.PropagatedHistory(), "propagated history"),
        is_imported=found.get("imported") is True,
        stops_mid_turn=found.get("stopsMidTurn") is True,
    )


def _parsed(found: Any, message: M, what: str) -> M:
    if isinstance(found, dict):
        # The parser raises errors of many kinds, and their messages may quote a payload.
        with suppress(Exception):
            return json_format.ParseDict(found, message)
    raise Unreadable(
        f"Its {what} is damaged, or comes from a newer release. Export it again, or upgrade "
        "Perdure."
    )
