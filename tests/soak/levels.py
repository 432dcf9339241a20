"""The rule for whether a series of samples has levelled off."""

from statistics import median
from typing import NamedTuple

GROWTH_ALLOWED = 0.1


class Level(NamedTuple):
    """The median of each third of a run. The first is the warm-up.

    A median ignores the burst that follows a pause of the machine. Anything that grows steadily
    from nothing is two thirds larger in the last third than in the middle one.
    """

    first: float
    middle: float
    last: float

    @classmethod
    def of(cls, samples):
        ends = [len(samples) * third // 3 for third in range(4)]
        return cls(*(median(samples[ends[n] : ends[n + 1]]) for n in range(3)))

    def holds(self, slack):
        """`slack` is the size of one step, for what grows in steps."""
        return self.last <= self.middle + max(slack, self.middle * GROWTH_ALLOWED)
