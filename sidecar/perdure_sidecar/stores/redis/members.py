"""The members of the sorted sets. Each is a group, an instant and an id, and sorts in that order.

A score could not hold the instant: it is a float.

A finished instance is never stalled, so its member of `stalled` says when it ended, in a group that
the first release passes over. That release adds no such member, but it does remove the one of a row
that it changes or deletes, as it would not in a set of its own. So these groups hold nothing stale,
and they are complete whenever they are as large as those of `statuses`.
"""

import hashlib

from perdure.instants import Instant
from perdure_sidecar.core.records import TERMINAL, Status, Summary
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
    ended_or_stalled = b""
    if row.status in TERMINAL:
        ended_or_stalled = ended_group(row.status) + timed(row.updated_at, row.instance_id)
    elif row.stall_reason is not None:
        ended_or_stalled = number(row.stall_reason) + status + created
    return (
        row.instance_id.encode(),
        *owed,
        status + created,
        b"" if row.parent_id is None else _family(row.parent_id) + created,
        ended_or_stalled,
    )


def ended_group(status: int) -> bytes:
    """It is as long as a stall's group, and ends in a byte that is no status."""
    return bytes(NUMBER_BYTES) + bytes([0x80 | status])


def groups(query: Query) -> tuple[str, list[bytes]]:
    """The narrowest index for a query, and the groups in it that hold every match."""
    if query.by_end:
        return "stalled", list(map(ended_group, rows.wanted_statuses(query)))
    if query.parent_id is not None:
        return "children", [_family(query.parent_id)]
    statuses = [bytes([status]) for status in rows.wanted_statuses(query)]
    if query.stall_reason is not None:
        return "stalled", [number(query.stall_reason) + status for status in statuses]
    return "statuses", statuses


def hold_only_matches(query: Query) -> bool:
    """Whether every member of the query's `groups` that is within its bounds is a match."""
    if query.by_end:
        others = (query.created_from, query.created_to, query.stall_reason)
    else:
        others = (query.ended_from, query.ended_to, None)
    return all(each is None for each in (*others, query.name, query.id_prefix, query.parent_id))


def between(
    group: bytes, first: int = rows.EARLIEST, last: int = rows.LATEST
) -> tuple[bytes, bytes]:
    """The range, as Redis takes it, of a group's members whose instants are within the bounds."""
    return b"[" + group + number(first), b"(" + group + number(last) + rows.BEYOND_TEXT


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
