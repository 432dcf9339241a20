"""Counters, gauges and histograms, rendered by prometheus-client.

The library's own `Counter` appends `_total` to names that Dapr publishes without it, and takes a
lock for each update. These are plain dictionaries, touched only from the event loop.
"""

import re
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Generic, TypeAlias, TypeVar

from prometheus_client import generate_latest
from prometheus_client.metrics_core import Metric
from prometheus_client.utils import floatToGoString

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

DEFAULT_LATENCY_BUCKETS = (
    *(1, 2, 3, 4, 5, 6, 8, 10, 13, 16, 20, 25, 30, 40, 50, 65, 80, 100, 130, 160, 200, 250),
    *(300, 400, 500, 650, 800, 1000, 2000, 5000, 10000, 20000, 50000, 100000),
)

MAX_SERIES = 2000
"""Per family. Callers choose workflow names, so further ones are counted under `OVERFLOW`."""
OVERFLOW = "(other)"

Labels: TypeAlias = tuple[str, ...]
Relabel: TypeAlias = Callable[[str, str, str], str]
"""Maps a metric's name, a label's name and its value to the value to publish."""

V = TypeVar("V")


class _Family(ABC, Generic[V]):
    kind: str

    def __init__(self, name: str, description: str, labels: Labels, relabel: Relabel | None):
        self.name = name
        self.description = description
        self._labels = labels
        self._relabel = relabel
        self._series: dict[Labels, V] = {}

    def _key(self, values: Labels) -> Labels:
        if self._relabel:
            pairs = zip(self._labels, values, strict=True)
            values = tuple(self._relabel(self.name, label, value) for label, value in pairs)
        if len(self._series) >= MAX_SERIES and values not in self._series:
            pairs = zip(self._labels, values, strict=True)
            chosen = ("name", "app_id")
            return tuple(OVERFLOW if label.endswith(chosen) else value for label, value in pairs)
        return values

    def _named(self, values: Labels) -> dict[str, str]:
        return dict(zip(self._labels, values, strict=True))

    @abstractmethod
    def samples(self) -> Iterator[tuple[str, dict[str, str], float]]: ...


class _Scalar(_Family[float]):
    def add(self, *labels: str, amount: float = 1) -> None:
        key = labels if labels in self._series and not self._relabel else self._key(labels)
        self._series[key] = self._series.get(key, 0) + amount

    def value(self, *labels: str) -> float:
        return self._series.get(self._key(labels), 0)

    def samples(self) -> Iterator[tuple[str, dict[str, str], float]]:
        for values, value in self._series.items():
            yield self.name, self._named(values), value


class Counter(_Scalar):
    """A Prometheus counter, published under exactly its own name. `Registry.counter` creates it."""

    kind = "counter"


class Gauge(_Scalar):
    """A Prometheus gauge, which keeps each value until it is changed. `Registry.gauge` makes it."""

    kind = "gauge"

    def set(self, value: float, *labels: str) -> None:
        self._series[self._key(labels)] = value

    def clear(self) -> None:
        self._series.clear()

    def reset(self) -> None:
        """Keeps each series at zero, so that an alert on it can resolve."""
        self._series = dict.fromkeys(self._series, 0)


class Histogram(_Family[list[float]]):
    """A Prometheus histogram with fixed bucket bounds. `Registry.histogram` creates it."""

    kind = "histogram"
    bounds: Sequence[float]

    def observe(self, value: float, *labels: str) -> None:
        cells = None if self._relabel else self._series.get(labels)
        if cells is None:
            # One cell a bound, one for everything above, and the sum.
            cells = self._series.setdefault(self._key(labels), [0.0] * (len(self.bounds) + 2))
        cells[bisect_left(self.bounds, value)] += 1
        cells[-1] += value

    def samples(self) -> Iterator[tuple[str, dict[str, str], float]]:
        bounds = [floatToGoString(b).removesuffix(".0") for b in (*self.bounds, float("inf"))]  # type: ignore[no-untyped-call]
        for values, (*counts, total) in self._series.items():
            labels = self._named(values)
            for bound, count in zip(bounds, accumulate(counts), strict=True):
                yield f"{self.name}_bucket", {**labels, "le": bound}, count
            yield f"{self.name}_sum", labels, total
            yield f"{self.name}_count", labels, sum(counts)


class Registry:
    """All the metrics of one process, which its metrics port renders at each scrape.

    Once a metric has `MAX_SERIES` series, further workflow, activity and app names share one. It is
    not thread-safe: use it only from the event loop.
    """

    def __init__(
        self, constant_labels: Mapping[str, str] | None = None, relabel: Relabel | None = None
    ) -> None:
        self._constant_labels = dict(constant_labels or {})
        self._relabel = relabel
        self._families: list[Counter | Gauge | Histogram] = []
        self._refreshers: list[Callable[[], None]] = []

    def counter(self, name: str, description: str, *labels: str) -> Counter:
        self._families.append(counter := Counter(name, description, labels, self._relabel))
        return counter

    def gauge(self, name: str, description: str, *labels: str) -> Gauge:
        self._families.append(gauge := Gauge(name, description, labels, self._relabel))
        return gauge

    def histogram(
        self, name: str, description: str, bounds: Sequence[float], *labels: str
    ) -> Histogram:
        self._families.append(histogram := Histogram(name, description, labels, self._relabel))
        histogram.bounds = sorted(set(bounds))
        return histogram

    def before_scrape(self, refresh: Callable[[], None]) -> None:
        """Lets a gauge be computed when it is read, and not on every change."""
        self._refreshers.append(refresh)

    def collect(self) -> Iterator[Metric]:
        for refresh in self._refreshers:
            refresh()
        for family in self._families:
            metric = Metric(family.name, family.description, family.kind)
            for name, labels, value in family.samples():
                metric.add_sample(name, self._constant_labels | labels, value)
            yield metric

    def render(self) -> bytes:
        """The Prometheus text format, with each counter declared under exactly its own name."""
        text: bytes = generate_latest(self)
        return re.sub(rb"(?m)^(# (?:HELP|TYPE) \w+)_total ", rb"\1 ", text)
