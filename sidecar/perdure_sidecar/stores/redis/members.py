"""The members of the sorted sets. Each is a group, an instant and an id, and sorts in that order.

A score could not hold the instant: it is a float.
"""

import hashlib

from perdure.instants import Instant
from perdure_sidecar.core.records import Status, Summary
from perdure_sidecar.stores import rows
from perdure_sidecar.stores.protocol import Query

NUMBER_BYTES = 8
INDEXES = ("ids", "due", "needing-worker", "statuses", "children", "stalled")


def of_row(row: Summary) -> tuple[bytes, ...]:
    """One for each of `INDEXES`, and empty where the row is not in it."""
    created = timed(row.created_at, row.instance_id)
    owed = (timed(row.due_at, row.instance_id), created if row.needs_worker else b"")
    if row.status == Status.PURGED:
        return (b"", *owed, b"", b"", b"")
    status = bytes([row.status])
    return (
        row.instance_id.encode(),
        *owed,
        status + created,
        b"" if row.parent_id is None else _family(row.parent_id) + created,
        b"" if row.stall_reason is None else number(row.stall_reason) + status + created,
    )


def groups(query: Query) -> tuple[str, list[bytes]]:
    """The narrowest index for a query, and the groups in it that hold every match."""
    if query.parent_id is not None:
        return "children", [_family(query.parent_id)]
    statuses = [bytes([status]) for status in rows.wanted_statuses(query)]
    if query.stall_reason is not None:
        return "stalled", [number(query.stall_reason) + status for status in statuses]
    return "statuses", statuses


def counted(group: bytes) -> tuple[int, int | None]:
    """The status and stall reason of a group in `statuses` or `stalled`."""
    return group[-1], number_in(group) if group[:-1] else None


def timed(instant: Instant | None, instance_id: str) -> bytes:
    return b"" if instant is None else number(instant) + instance_id.encode()


def number(value: int) -> bytes:
    return (value - rows.EARLIEST).to_bytes(NUMBER_BYTES)


def number_in(member: bytes) -> int:
    """The number with which a member or a group begins."""
    return int.from_bytes(member[:NUMBER_BYTES]) + rows.EARLIEST


def _family(parent_id: str) -> bytes:
    """Of one length, so that no parent's group begins another's."""
    return hashlib.sha256(parent_id.encode()).digest()[:16]
