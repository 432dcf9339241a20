"""What the stores share in turning records into rows and back."""

from collections import Counter
from collections.abc import Collection, Iterable

from perdure_sidecar.core.records import Section, Snapshot, Status, Summary
from perdure_sidecar.stores.protocol import Counts, Position, Query, StoreUnusable

EARLIEST = -(1 << 63)
LATEST = (1 << 63) - 1
"""Instants, versions and entry numbers are signed 64-bit integers."""
BEYOND_TEXT = b"\xff"
"""No UTF-8 holds this byte, so it follows all text."""


def wanted_statuses(query: Query) -> list[int]:
    statuses = Status if query.statuses is None else query.statuses
    return sorted(int(status) for status in statuses if status != Status.PURGED)


def creation_bounds(query: Query) -> tuple[int, int]:
    return (
        EARLIEST if query.created_from is None else query.created_from,
        LATEST if query.created_to is None else query.created_to,
    )


def id_bounds(query: Query) -> tuple[bytes, bytes]:
    """The first is inclusive, and no id equals the second."""
    prefix = (query.id_prefix or "").encode()
    return prefix, prefix + BEYOND_TEXT


def exact_filters(query: Query) -> dict[str, str | int]:
    """The value that each column has to equal."""
    filters = {"name": query.name, "parent_id": query.parent_id, "stall_reason": query.stall_reason}
    return {column: value for column, value in filters.items() if value is not None}


def ceiling(query: Query, after: Position | None) -> tuple[int, bytes]:
    """The one (created_at, id) that every row of a newest-first page lies below."""
    latest = (creation_bounds(query)[1], BEYOND_TEXT)
    return latest if after is None else min(latest, (after[0], after[1].encode()))


def counted_statuses(only: Status | None) -> list[int]:
    return wanted_statuses(Query(None if only is None else frozenset({only})))


def counts(found: Iterable[tuple[int, int | None, int]]) -> Counts:
    """`found` holds (status, stall reason, count). With no reason, it is the status's total."""
    counted: Counter[tuple[Status, int | None]] = Counter()
    for status, reason, count in found:
        counted[Status(status), reason] += count
        if reason is not None:
            counted[Status(status), None] -= count
    return dict(+counted)


def section_mask(sections: Iterable[Section]) -> int:
    mask = 0
    for section in sections:
        mask |= 1 << section
    return mask


def listed(numbers: Iterable[int]) -> str:
    return ",".join(f"{number:d}" for number in sorted(numbers))


def snapshot(
    summary: Summary, sections: Collection[Section], entries: Iterable[tuple[int, int, bytes]]
) -> Snapshot:
    """`entries` holds (section, number, data), in any order."""
    by_section: dict[Section, dict[int, bytes]] = {section: {} for section in sections}
    for section, number, data in sorted(entries):
        by_section[Section(section)][number] = data
    return Snapshot(summary, by_section)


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
