"""Posts Kubernetes Events, each only once however many replicas post it."""

import hashlib
import logging
from datetime import UTC, datetime
from typing import NamedTuple

from perdure.clock import Clock
from perdure.instants import SECOND
from perdure_operator.kube import EVENTS, Conflict, Kube, KubeError, Object

log = logging.getLogger(__name__)


class Notice(NamedTuple):
    """What an Event says. The reconciler and delivery make them, and `post` sends one."""

    type: str
    reason: str
    message: str


def timestamp(clock: Clock) -> str:
    return datetime.fromtimestamp(clock.now() // SECOND, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


async def post(kube: Kube, subject: Object, notice: Notice, occasion: object, now: str) -> None:
    """A second Event about the same subject and `occasion` is dropped. A failure is only logged."""
    metadata = subject["metadata"]
    digest = hashlib.sha256(repr((metadata["uid"], occasion)).encode()).hexdigest()
    event = {
        "metadata": {"name": f"{metadata['name'][:200].rstrip('.-')}.{digest[:16]}"},
        "involvedObject": {key: subject[key] for key in ("apiVersion", "kind")}
        | {key: metadata[key] for key in ("namespace", "name", "uid")},
        **notice._asdict(),
        "source": {"component": "perdure-operator"},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }
    try:
        await kube.create(EVENTS, metadata["namespace"], event)
    except Conflict:
        pass
    except KubeError as error:
        where = {"namespace": metadata["namespace"], subject["kind"].lower(): metadata["name"]}
        log.warning("cannot post an Event: %s", error, extra=where)
