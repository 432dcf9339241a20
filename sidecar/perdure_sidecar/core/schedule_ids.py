"""The IDs of schedules' rows and of their runs. Both are part of the stored format."""

import hashlib
import re
from datetime import UTC, datetime

from perdure.instants import SECOND, Instant
from perdure_sidecar.core.errors import InvalidRequest
from perdure_sidecar.core.policy import Policy
from perdure_sidecar.core.records import MAX_NAME_BYTES

MAX_NAME_CHARACTERS = 30

_PREFIX = "schedule:"


def row_id(name: str) -> str:
    """It is longer than any instance ID that a release accepts, so no workflow can have it."""
    return (_PREFIX + name).ljust(MAX_NAME_BYTES + 1, "_")


INDEX_ID = row_id("*")


def is_row(instance_id: str) -> bool:
    return len(instance_id) > MAX_NAME_BYTES and instance_id.startswith(_PREFIX)


def name_of(instance_id: str) -> str:
    return instance_id.removeprefix(_PREFIX).rstrip("_")


def described(instance_id: str) -> str:
    """Names a row in a message."""
    if instance_id == INDEX_ID:
        return "the list of schedules"
    return (
        f"schedule {name_of(instance_id)!r}" if is_row(instance_id) else f"instance {instance_id!r}"
    )


def check_name(name: str) -> None:
    if not re.fullmatch(f"[A-Za-z0-9-]{{1,{MAX_NAME_CHARACTERS}}}", name):
        raise InvalidRequest(
            f"{name[:40]!r} is not a schedule name. Use 1 to {MAX_NAME_CHARACTERS} ASCII "
            "letters, digits and '-'."
        )


def run_prefix(policy: Policy, name: str) -> str:
    """Dapr's form, which keeps apart the runs of two apps' schedules that share a target."""
    owner = hashlib.sha256(f"{policy.namespace}/{policy.app_id}".encode()).hexdigest()[:6]
    return f"{name}_{owner}_"


def run_id(policy: Policy, name: str, at: Instant, *, manual: bool = False) -> str:
    time = f"{datetime.fromtimestamp(at // SECOND, UTC):%Y%m%dT%H%M%S}"
    ending = f"{at % SECOND // 1000:03d}Z_manual" if manual else "Z"
    return run_prefix(policy, name) + time + ending
