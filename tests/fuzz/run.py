"""One seed of the fuzzer, and the sidecar that it runs against."""

import json
from collections import Counter
from contextlib import closing, suppress
from typing import NamedTuple
from urllib.parse import urlencode

from perdure.wire import taskhub_pb2 as pb
from tests.fuzz.client import Caller, make_a_call
from tests.fuzz.values import Values
from tests.fuzz.worker import BYSTANDER, Worker
from tests.offload.lab import offloading
from tests.support.deployment import LAYOUTS
from tests.support.waiting import eventually

CALLS = 150
JSON = {"Content-Type": "application/json"}
ALARMING = ("Traceback", "level=error", "level=fatal", "never retrieved", "never awaited")


class Report(NamedTuple):
    findings: list[str]
    counts: Counter
    """How many calls were accepted and refused, and how many events of each kind were stored."""


def deployed(directory, layout, flags=()):
    """With tracing and offload on, since both read what was sent."""
    settings = offloading(threshold="4Ki")
    settings["components"][0]["spec"]["metadata"][0]["value"] = str(directory / "blobs")
    if layout.startswith("redis"):  # That layout brings Components of its own.
        settings = {}
    tracing = {"tracing": {"samplingRate": "1", "stdout": True}}
    return LAYOUTS[layout](directory, flags=list(flags), spec=tracing, **settings)


def fuzz(deployment, seed):
    """The seed decides every call. Which of them meet depends on timing too."""
    sidecar, prefix, logged = deployment.sidecars[0], f"s{seed}-", _log_lines(deployment)
    caller, bystander = Caller(sidecar), prefix + BYSTANDER
    values = Values(seed, prefix, sidecar.app_id)
    with caller.channel, closing(Worker(caller, seed, prefix)):
        _act(caller, "start", name="order", id=bystander)
        for _ in range(CALLS):
            make_a_call(caller, values)
        _act(caller, "raise-event", id=bystander, name="go")
        try:
            eventually(lambda: _read(caller, "instance", id=bystander).get("status") == "COMPLETED")
        except (AssertionError, TimeoutError):
            caller.findings.append(
                f"The bystander is stuck: {_read(caller, 'explain', id=bystander)}"
            )
    caller.answers += _read_and_purge_everything(caller)
    new_lines = _log_lines(deployment) - logged
    caller.findings += [line[:1500] for line in new_lines if any(map(line.count, ALARMING))]
    caller.findings += ["A sidecar has exited." for each in deployment.sidecars if not each.running]
    return Report(caller.findings, caller.answers)


def _read_and_purge_everything(caller):
    """Whatever was done to an instance, it can still be read, terminated and purged."""
    kinds = Counter()
    for row in _read(caller, "schedules").get("schedules", ()):
        if row["status"] == "FAILED":
            caller.findings.append(f"A schedule was stored damaged: {row}"[:1000])
        _act(caller, "delete-schedule", name=row["name"])
    for row in _read(caller, "instances", limit=1000).get("instances", ()):
        if row["stallReason"] == pb.StalledReason.Name(pb.STATE_UNREADABLE):
            caller.findings.append(f"An instance was stored damaged: {row}")
        _read(caller, "instance", id=row["id"])
        _read(caller, "explain", id=row["id"])
        kinds.update(e["type"] for e in _read(caller, "history", id=row["id"]).get("events", ()))
        caller.http("GET", f"/perdure/v1/export?{urlencode({'id': row['id']})}")
        _act(caller, "terminate", id=row["id"])

    def is_empty():
        rows = _read(caller, "instances", limit=1000, details=False)["instances"]
        for row in rows:
            _act(caller, "purge", id=row["id"], force=True)
        return not rows

    with suppress(AssertionError, TimeoutError, KeyError):
        eventually(is_empty)
        return kinds
    caller.findings.append(f"Not everything can be purged: {_read(caller, 'instances')}"[:1000])
    return kinds


def _read(caller, route, **query):
    reply = caller.http("GET", f"/perdure/v1/{route}?{urlencode(query)}")
    if reply and reply.status not in (200, 404):
        caller.findings.append(f"Cannot read {route} of {query}: {reply}"[:1000])
    return reply.body if reply and reply.status == 200 else {}


def _act(caller, route, **body):
    caller.http("POST", f"/perdure/v1/{route}", json.dumps(body).encode(), JSON)


def _log_lines(deployment):
    return Counter(deployment.logs.split("\n"))
