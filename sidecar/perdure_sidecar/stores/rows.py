"""What the stores share in turning records into rows and back."""

import logging
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core.records import TERMINAL, UNREADABLE, Section, Snapshot, Status, Summary
from perdure_sidecar.stores.protocol import (
    Claim,
    ClaimKey,
    Counts,
    Grouping,
    Intervals,
    Position,
    Query,
    StoreUnusable,
    Tally,
)

log = logging.getLogger(__name__)

EARLIEST = -(1 << 63)
LATEST = (1 << 63) - 1
"""Instants, versions and entry numbers are signed 64-bit integers."""
BEYOND_TEXT = b"\xff"
"""No UTF-8 holds this byte, so it follows all text."""

_TYPES = (str, str, int, str, int, str | None, int | None, int, int, int, int | None, bytes)
_PLACEHOLDERS = Summary(
    "", UNREADABLE, 0, UNREADABLE, Status.STALLED, None, None, 0, 0, True, None, b""
)
"""For each field of a `Summary`, its type as stored and what replaces a value of another type."""
_STATUSES = {status.value: status for status in Status}


class DamagedSummary(Summary):
    """A row with placeholders for the values that could not be read.

    Every store returns one in place of failing the call, and `CheckedStore` reports it.
    """

    damaged: set[str]
    """The names of the fields that hold placeholders."""


def text(value: bytes | None) -> str | bytes | None:
    """Decodes UTF-8, and returns anything else unchanged for `summary` or `claims` to notice."""
    try:
        return None if value is None else value.decode()
    except UnicodeDecodeError:
        return value


def wanted_statuses(query: Query) -> list[int]:
    statuses = Status if query.statuses is None else query.statuses
    possible = TERMINAL if query.only_finished else set(Status) - {Status.PURGED}
    return sorted(int(status) for status in statuses if status in possible)


def creation_bounds(query: Query) -> tuple[int, int]:
    return (
        EARLIEST if query.created_from is None else query.created_from,
        LATEST if query.created_to is None else query.created_to,
    )


def end_bounds(query: Query) -> tuple[int, int]:
    return (
        EARLIEST if query.ended_from is None else query.ended_from,
        LATEST if query.ended_to is None else query.ended_to,
    )


def order_bounds(query: Query) -> tuple[int, int]:
    """The bounds on the time by which the query orders."""
    return end_bounds(query) if query.by_end else creation_bounds(query)


def id_bounds(query: Query) -> tuple[bytes, bytes]:
    """The first is inclusive, and no id equals the second."""
    prefix = (query.id_prefix or "").encode()
    return prefix, prefix + BEYOND_TEXT


def exact_filters(query: Query) -> dict[str, str | int]:
    """The value that each column has to equal."""
    filters = {"name": query.name, "parent_id": query.parent_id, "stall_reason": query.stall_reason}
    return {column: value for column, value in filters.items() if value is not None}


def ceiling(query: Query, after: Position | None) -> tuple[int, bytes]:
    """The one position that every row of a newest-first page lies below."""
    latest = (order_bounds(query)[1], BEYOND_TEXT)
    return latest if after is None else min(latest, (after[0], after[1].encode()))


def counted_statuses(only: Status | None) -> list[int]:
    return wanted_statuses(Query(None if only is None else frozenset({only})))


def counts(found: Iterable[tuple[int, int | None, int]]) -> Counts:
    """`found` holds (status, stall reason, count). With no reason, it is the status's total."""
    counted: Counter[tuple[Status, int | None]] = Counter()
    for status, reason, count in found:
        known = reason if isinstance(reason, int | None) else pb.STATE_UNREADABLE
        counted[Status(status), known] += count
        if reason is not None:
            counted[Status(status), None] -= count
    return dict(+counted)


def group_of(row: Summary, query: Query, by: Grouping) -> str | int | None:
    if isinstance(by, Intervals):
        return (query.position(row)[0] - by.start) // by.length
    return by and row.name


def tally(found: Iterable[tuple[Any, int]], by: Grouping) -> Tally:
    """`found` holds (group, count), in which a name may be damaged."""
    counted: Counter[Any] = Counter()
    for group, count in found:
        counted[UNREADABLE if by == "name" and not isinstance(group, str) else group] += count
    return dict(+counted)


def summary(values: Sequence[Any], *also_damaged: str) -> Summary:
    """Makes a summary from a row's values, whatever they are."""
    if all(map(isinstance, values, _TYPES)) and values[4] in _STATUSES and not also_damaged:
        status, needs_worker = _STATUSES[values[4]], bool(values[9])
        return Summary._make((*values[:4], status, *values[5:9], needs_worker, *values[10:]))
    damaged = {
        f for f, v, t in zip(Summary._fields, values, _TYPES, strict=True) if not isinstance(v, t)
    }
    if "status" not in damaged and values[4] not in _STATUSES:
        damaged.add("status")
    # Half of a fence matches no row. The log names a damaged id by its stored bytes.
    replaced = damaged | ({"execution_id"} if "version" in damaged else set())
    placeholders = _PLACEHOLDERS._replace(instance_id=repr(values[0]))
    usable = Summary._make(values)._replace(**{f: getattr(placeholders, f) for f in replaced})
    row = DamagedSummary(*summary(usable))
    row.damaged = damaged.union(also_damaged)
    return row


def claims(instance_id: str, found: Iterable[Sequence[Any]]) -> list[Claim]:
    """Ignores one that cannot be read. At worst its activity then runs again, which is allowed."""
    readable = []
    for values in found:
        match values:
            case str(execution_id), int(task_id), str(host), int(heartbeat), int(completed):
                key = ClaimKey(instance_id, execution_id, task_id, host)
                readable.append(Claim(key, heartbeat, bool(completed)))
            case _:
                log.warning(
                    "ignoring an unreadable claim on an activity, which may therefore run twice. "
                    "Purging the instance deletes the claim",
                    extra={"instance_id": instance_id},
                )
    return sorted(readable)


def scanned(found: Sequence[object], limit: int) -> tuple[list[str], str | None]:
    """What `Store.scan` returns for one page of ids, of which some may be damaged."""
    ids = [each for each in found if isinstance(each, str)]
    return ids, ids[-1] if ids and len(found) == limit else None


def section_mask(sections: Iterable[Section]) -> int:
    mask = 0
    for section in sections:
        mask |= 1 << section
    return mask


def listed(numbers: Iterable[int]) -> str:
    return ",".join(f"{number:d}" for number in sorted(numbers))


def snapshot(
    values: Sequence[Any], sections: Collection[Section], entries: Collection[tuple[int, Any, Any]]
) -> Snapshot:
    """`values` is the instance's row, and `entries` holds (section, number, data) in any order."""
    intact = [e for e in entries if isinstance(e[1], int) and isinstance(e[2], bytes)]
    by_section: dict[Section, dict[int, bytes]] = {section: {} for section in sections}
    for section, number, data in sorted(intact):
        by_section[Section(section)][number] = data
    row = summary(values) if len(intact) == len(entries) else summary(values, "entries")
    return Snapshot(row, by_section)


def check_format(found: object, supported: int, where: str) -> None:
    if found == supported:
        return
    if isinstance(found, int) and found > supported:
        raise StoreUnusable(
            f"{where} holds workflow state in format {found}, and this version of Perdure reads "
            f"only format {supported}. Upgrade Perdure to the version that wrote it."
        )
    raise StoreUnusable(
        f"{where} has a damaged record of its format version. Restore it from a backup."
    )
