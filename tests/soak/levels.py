"""The rule for whether a series of samples has levelled off."""

from typing import NamedTuple

GROWTH_ALLOWED = 0.1


class Level(NamedTuple):
    """The peak of each third of a run. The first is the warm-up.

    Peaks are compared because several series rise and fall, with vacuums and compactions. Anything
    that grows steadily from nothing is half as large again at the end of the last third.
    """

    first: float
    middle: float
    last: float

    @classmethod
    def of(cls, samples):
        ends = [len(samples) * third // 3 for third in range(4)]
        return cls(*(max(samples[ends[n] : ends[n + 1]]) for n in range(3)))

    def holds(self, slack):
        """`slack` is the size of one step, for what grows in steps."""
        return self.last <= self.middle + max(slack, self.middle * GROWTH_ALLOWED)
