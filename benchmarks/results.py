"""What a row finds, and the arithmetic behind it. Nothing here measures or prints."""

import math
import operator
from dataclasses import dataclass, field
from statistics import median

RELATIONS = {
    "at least": operator.ge,
    "at most": operator.le,
    "over": operator.gt,
    "under": operator.lt,
}


@dataclass(frozen=True)
class Check:
    """A figure against its target, if it has one. `samples` has one value for each round."""

    name: str
    samples: list[float]
    relation: str | None
    bound: float | None

    @property
    def value(self):
        return median(self.samples)

    @property
    def met(self):
        return RELATIONS[self.relation](self.value, self.bound) if self.relation else None


@dataclass(frozen=True)
class Bar:
    """A contender's throughput, and its share of the ceiling that it took turns with."""

    contender: str
    shape: str
    per_second: float
    share: float


@dataclass
class Result:
    figures: dict[str, dict[str, float]] = field(default_factory=dict)
    """A table: by line, then by column."""
    checks: list[Check] = field(default_factory=list)
    bars: list[Bar] = field(default_factory=list)
    failure: str | None = None


def turns(contenders, rounds):
    """Everyone once in each round, in an order that rotates so that drift hurts all alike."""
    contenders = list(contenders)
    for number in range(rounds):
        shift = number % len(contenders)
        yield from contenders[shift:] + contenders[:shift]


def ratios(these, those):
    """Within each round, so that a slow round cancels out."""
    return [this / that for this, that in zip(these, those, strict=True)]


def medians(rounds):
    return {column: median(figures[column] for figures in rounds) for column in rounds[0]}


def percentile(values, percent):
    """By nearest rank."""
    return sorted(values)[math.ceil(len(values) * percent / 100) - 1]


def figure(value):
    """Three significant digits, or the whole number."""
    if value == round(value) or abs(value) >= 100:
        return f"{value:,.0f}"
    return f"{value:#.3g}".rstrip(".") if abs(value) >= 1 else f"{value:.3f}"
