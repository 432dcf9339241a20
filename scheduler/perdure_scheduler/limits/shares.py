"""How many of one limit's permits each sidecar should have."""

from collections.abc import Sequence
from typing import NamedTuple


class Demand(NamedTuple):
    """One sidecar's input to `apportion`: the permits that it has, wants now, and could use."""

    held: int
    wanted: int
    capacity: int


def apportion(limit: int, demands: Sequence[Demand]) -> list[int]:
    """Equal shares up to what each wants, and then what is left over, to be ready for more.

    Earlier sidecars get any remainder of a division. A division that already gives everybody
    what they want is left alone.
    """
    held = [demand.held for demand in demands]
    ceilings = [max(demand.wanted, demand.capacity) for demand in demands]
    satisfied = all(c.wanted <= c.held <= top for c, top in zip(demands, ceilings, strict=True))
    if satisfied and sum(held) == limit:
        return held
    shares = [0] * len(demands)
    left = _fill(shares, [demand.wanted for demand in demands], limit)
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
