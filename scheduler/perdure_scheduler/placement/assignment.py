"""Spreads shards evenly, moving as few as that allows."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from perdure.placement import SHARD_COUNT, Member

NO_OWNERS: tuple[Member | None, ...] = (None,) * SHARD_COUNT


class Candidate(NamedTuple):
    """A member, with the facts by which `assign` decides whether it gets shards."""

    member: Member
    had_worker: bool
    draining: bool


def assign(
    before: Sequence[Member | None], candidates: Sequence[Candidate]
) -> tuple[Member | None, ...]:
    staying = [candidate for candidate in candidates if not candidate.draining]
    working = [candidate for candidate in staying if candidate.had_worker]
    takers = [candidate.member for candidate in working or staying]
    if not takers:
        return NO_OWNERS

    # The shards that do not divide evenly stay with those who have the most.
    held = Counter(before)
    takers.sort(key=lambda member: (-held[member], member.id))
    share, remainder = divmod(SHARD_COUNT, len(takers))
    room = {member: share + (rank < remainder) for rank, member in enumerate(takers)}

    kept: list[Member | None] = []
    for owner in before:
        if owner and room.get(owner):
            room[owner] -= 1
            kept.append(owner)
        else:
            kept.append(None)
    vacancies = (member for member, count in room.items() for _ in range(count))
    return tuple(owner or next(vacancies) for owner in kept)
