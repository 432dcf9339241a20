"""How many of one limit's permits each sidecar should have."""

from collections.abc import Sequence
from typing import NamedTuple


class Claimant(NamedTuple):
    held: int
    wanted: int
    capacity: int


def apportion(limit: int, claimants: Sequence[Claimant]) -> list[int]:
    """Equal shares up to what each wants, and then what is left over, to be ready for more.

    Earlier claimants get the permits that do not divide. A division that already gives everybody
    what they want is left alone.
    """
    held = [claimant.held for claimant in claimants]
    ceilings = [max(claimant.wanted, claimant.capacity) for claimant in claimants]
    content = all(c.wanted <= c.held <= top for c, top in zip(claimants, ceilings, strict=True))
    if content and sum(held) == limit:
        return held
    shares = [0] * len(claimants)
    left = _fill(shares, [claimant.wanted for claimant in claimants], limit)
    _fill(shares, ceilings, left)
    return shares


def _fill(shares: list[int], ceilings: Sequence[int], left: int) -> int:
    """Raises the shares by equal amounts, each up to its ceiling, and returns what is left."""
    while left and (short := [i for i, share in enumerate(shares) if share < ceilings[i]]):
        step = max(1, left // len(short))
        for i in short:
            given = min(step, ceilings[i] - shares[i], left)
            shares[i] += given
            left -= given
    return left
