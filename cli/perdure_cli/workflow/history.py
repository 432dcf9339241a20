"""`perdure workflow history`, in the columns and keys of `dapr workflow history`."""

from collections.abc import Iterator, Sequence
from datetime import datetime

from perdure_cli import terminal
from perdure_cli.client import Client, Json, Refused
from perdure_cli.terminal import Format

_PAGE = 20_000
_SHORT_TEXT, _WIDE_TEXT = 60, 160
_SHORT = {
    "TYPE": "type",
    "NAME": "name",
    "EVENTID": "eventId",
    "ELAPSED": "elapsed",
    "STATUS": "status",
    "DETAILS": "details",
}
_WIDE = {
    "PLAY": "play",
    "TYPE": "type",
    "NAME": "name",
    "EVENTID": "eventId",
    "TIMESTAMP": "timestamp",
    "ELAPSED": "elapsed",
    "STATUS": "status",
    "DETAILS": "details",
    "ROUTER": "router",
    "EXECUTION_ID": "executionId",
    "ATTRS": "attrs",
}
_ONLY_IN_DOCUMENTS = ("payload", "failure", "resolvedByHand")
_STATUS_AFTER = {
    "taskFailed": "FAILED",
    "childWorkflowInstanceFailed": "FAILED",
    "executionTerminated": "TERMINATED",
    "executionSuspended": "SUSPENDED",
    "executionResumed": "RESUMED",
    "executionStalled": "STALLED",
}
_PAYLOAD_NAMES = {
    "taskCompleted": "result",
    "childWorkflowInstanceCompleted": "result",
    "executionCompleted": "output",
    "executionTerminated": "output",
    "executionSuspended": "reason",
    "executionResumed": "reason",
    "eventRaised": "payload",
    "eventSent": "payload",
}


async def show(client: Client, instance_id: str, form: Format) -> None:
    as_table = form in (Format.SHORT, Format.WIDE)
    execution_id, events = await _read(client, instance_id, 4 * _WIDE_TEXT if as_table else 0)
    app = await client.get("overview")
    characters = _SHORT_TEXT if form == Format.SHORT else _WIDE_TEXT
    records = list(_records(events, app, execution_id, characters))
    if not as_table:
        whole = ({key: event.get(key) for key in _ONLY_IN_DOCUMENTS} for event in events)
        terminal.print_document([a | b for a, b in zip(records, whole, strict=True)], form)
    elif records:
        terminal.print_table(_SHORT if form == Format.SHORT else _WIDE, records)
    else:
        terminal.note(f"{instance_id} has taken no turn yet. `perdure workflow explain` says why.")


async def _read(client: Client, instance_id: str, payload_limit: int) -> tuple[str, list[Json]]:
    asked = {"id": instance_id, "limit": _PAGE, "payloadLimit": payload_limit}
    first = await client.get("history", **asked)
    events = first["events"]
    while len(events) < first["total"]:
        page = await client.get("history", **asked, **{"from": len(events)})
        if page["executionId"] != first["executionId"] or not page["events"]:
            message = f"{instance_id!r} began a new execution while it was read. Try again."
            raise Refused("ERR_INSTANCE_REPLACED", message)
        events += page["events"]
    return first["executionId"], events


def _records(
    events: Sequence[Json], app: Json, execution_id: str, characters: int
) -> Iterator[Json]:
    play, latest = 0, None
    for event in events:
        kind, at = event["type"], datetime.fromisoformat(event["at"])
        play += kind == "workflowStarted"
        # A turn's first event is stamped after those that it delivers.
        if latest is None:
            elapsed, latest = f"Age:{terminal.duration(terminal.seconds_since(event['at']))}", at
        else:
            elapsed, latest = terminal.duration((at - latest).total_seconds()), max(at, latest)
        yield {
            "namespace": app["namespace"],
            "appID": app["appId"],
            "play": play,
            "type": kind[0].upper() + kind[1:],
            "name": event["name"],
            "eventId": event["eventId"],
            "timestamp": terminal.to_the_second(event["at"]),
            "elapsed": elapsed,
            "status": event["status"] or _STATUS_AFTER.get(kind, "RUNNING"),
            "details": _details(event, characters),
            "router": f"{app['appId']}->{event['appId']}" if event["appId"] else None,
            "executionId": execution_id if kind == "executionStarted" else None,
            "attrs": _attributes(event, characters),
        }


def _details(event: Json, characters: int) -> str | None:
    failure = event["failure"]
    problem = f"{failure['type']}: {failure['message']}" if failure else event["detail"]
    facts = {
        "eventId": event["scheduledId"],
        "instance": event["instanceId"],
        "app": event["appId"],
        "for": None if event["timerOrigin"] == "createTimer" else event["timerOrigin"],
        "fireAt": event["fireAt"] and terminal.to_the_second(event["fireAt"]),
        "resolved": "byHand" if event.get("resolvedByHand") else None,
        "error": problem and terminal.clipped(problem, characters),
    }
    return " ".join(f"{key}={value}" for key, value in facts.items() if value is not None) or None


def _attributes(event: Json, characters: int) -> str | None:
    if (payload := event["payload"]) is None:
        return None
    text = terminal.clipped(payload["text"], characters)
    if payload["offloaded"]:
        text = f"({terminal.size(payload['size'])}, offloaded)"
    return f"{_PAYLOAD_NAMES.get(event['type'], 'input')}={text}"
