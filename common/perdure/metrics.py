"""Counters, gauges and histograms, in Prometheus's text format.

prometheus-client's own `Counter` appends `_total` to names that Dapr publishes without it, and
takes a lock for each update, and the library renders everything at once. These are plain
dictionaries, touched only from the event loop, and rendered one series at a time.
"""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Generic, TypeAlias, TypeVar

from prometheus_client.metrics_core import Metric
from prometheus_client.utils import floatToGoString

from perdure.shortening import shortened

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

DEFAULT_LATENCY_BUCKETS = (
    *(1, 2, 3, 4, 5, 6, 8, 10, 13, 16, 20, 25, 30, 40, 50, 65, 80, 100, 130, 160, 200, 250),
    *(300, 400, 500, 650, 800, 1000, 2000, 5000, 10000, 20000, 50000, 100000),
)

MAX_SERIES = 2000
"""For each metric. Past it, the labels whose values callers choose become `OVERFLOW`."""
MAX_OVERFLOW_SERIES = 100
"""Past this many more, every label does."""
OVERFLOW = "(other)"
MAX_LABEL_CHARACTERS = 256
SLICE_CHARACTERS = 256 * 1024

_CHOSEN_BY_CALLERS = ("name", "app_id", "namespace")

Labels: TypeAlias = tuple[str, ...]
Relabel: TypeAlias = Callable[[str, str, str], str]
"""Maps a metric's name, a label's name and its value to the value to publish."""
_Sample: TypeAlias = tuple[str, str | None, float]
"""The ending of its name, its bound if it is a bucket, and its value."""

V = TypeVar("V")


class _Family(ABC, Generic[V]):
    kind: str

    def __init__(
        self,
        name: str,
        description: str,
        labels: Labels,
        relabel: Relabel | None = None,
        overflowed: Callable[[str, str], None] = lambda metric, limit: None,
    ) -> None:
        self.name = name
        self.description = description
        self._labels = labels
        self._relabel = relabel
        self._overflowed = overflowed
        self._series: dict[Labels, V] = {}

    @property
    def is_empty(self) -> bool:
        return not self._series

    def _key(self, values: Labels) -> Labels:
        if self._relabel:
            # Shortened first too, since the rules remember the values that they have seen.
            pairs = zip(self._labels, self._shortened(values), strict=True)
            values = tuple(self._relabel(self.name, label, value) for label, value in pairs)
        values = self._shortened(values)
        if len(self._series) < MAX_SERIES or values in self._series:
            return values
        self._overflowed(self.name, "series")
        pairs = zip(self._labels, values, strict=True)
        values = tuple(OVERFLOW if label.endswith(_CHOSEN_BY_CALLERS) else v for label, v in pairs)
        if len(self._series) < MAX_SERIES + MAX_OVERFLOW_SERIES or values in self._series:
            return values
        return (OVERFLOW,) * len(values)

    def _shortened(self, values: Labels) -> Labels:
        if max(map(len, values), default=0) <= MAX_LABEL_CHARACTERS:
            return values
        self._overflowed(self.name, "length")
        return tuple(shortened(value, MAX_LABEL_CHARACTERS) for value in values)

    def series(self) -> Iterator[tuple[dict[str, str], Iterable[_Sample]]]:
        """The metric may change between one series and the next."""
        for values, value in list(self._series.items()):
            yield dict(zip(self._labels, values, strict=True)), self._samples(value)

    @abstractmethod
    def _samples(self, value: V) -> Iterable[_Sample]: ...


class _Scalar(_Family[float]):
    def add(self, *labels: str, amount: float = 1) -> None:
        key = labels if labels in self._series and not self._relabel else self._key(labels)
        self._series[key] = self._series.get(key, 0) + amount

    def value(self, *labels: str) -> float:
        return self._series.get(self._key(labels), 0)

    def _samples(self, value: float) -> Iterable[_Sample]:
        return [("", None, float(value))]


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

    @cached_property
    def _bounds_as_text(self) -> list[str]:
        return [floatToGoString(b).removesuffix(".0") for b in (*self.bounds, float("inf"))]  # type: ignore[no-untyped-call]

    def _samples(self, value: list[float]) -> Iterable[_Sample]:
        *counts, total = value
        for bound, count in zip(self._bounds_as_text, accumulate(counts), strict=True):
            yield "_bucket", bound, count
        yield "_sum", None, total
        yield "_count", None, sum(counts)


class Registry:
    """All the metrics of one process, which its metrics port renders at each scrape.

    A metric's series and a label's length are limited, and a metric of its own counts what went
    past those limits. It is not thread-safe: use it only from the event loop.
    """

    def __init__(
        self, constant_labels: Mapping[str, str] | None = None, relabel: Relabel | None = None
    ) -> None:
        self._constant_labels = dict(constant_labels or {})
        self._overflows = Counter(
            "perdure_metric_overflow_total",
            "Updates of a metric whose labels were replaced, because the metric had too many "
            "series or a label's value was too long.",
            ("metric", "limit"),
        )
        self._of_labels = (relabel, self._overflows.add)
        self._families: list[Counter | Gauge | Histogram] = []
        self._refreshers: list[Callable[[], None]] = []

    def counter(self, name: str, description: str, *labels: str) -> Counter:
        self._families.append(counter := Counter(name, description, labels, *self._of_labels))
        return counter

    def gauge(self, name: str, description: str, *labels: str) -> Gauge:
        self._families.append(gauge := Gauge(name, description, labels, *self._of_labels))
        return gauge

    def histogram(
        self, name: str, description: str, bounds: Sequence[float], *labels: str
    ) -> Histogram:
        self._families.append(histogram := Histogram(name, description, labels, *self._of_labels))
        histogram.bounds = sorted(set(bounds))
        return histogram

    def before_scrape(self, refresh: Callable[[], None]) -> None:
        """Lets a gauge be computed when it is read, and not on every change."""
        self._refreshers.append(refresh)

    def collect(self) -> Iterator[Metric]:
        """Everything at once, as prometheus-client's objects. A scrape uses `render`."""
        for family in self._refreshed():
            metric = Metric(family.name, family.description, family.kind)
            for labels, samples in family.series():
                for ending, bound, value in samples:
                    its_own = labels | {"le": bound} if bound else labels
                    metric.add_sample(family.name + ending, self._constant_labels | its_own, value)
            yield metric

    def render(self) -> Iterator[bytes]:
        """The text format, in slices of about `SLICE_CHARACTERS`.

        The caller may let the event loop run between slices. No series is split between two.
        """
        pieces, size = [], 0
        for piece in self._pieces():
            pieces.append(piece)
            if (size := size + len(piece)) >= SLICE_CHARACTERS:
                yield "".join(pieces).encode(errors="replace")
                pieces, size = [], 0
        yield "".join(pieces).encode(errors="replace")

    def _refreshed(self) -> list[Counter | Gauge | Histogram]:
        for refresh in self._refreshers:
            refresh()
        return self._families if self._overflows.is_empty else [*self._families, self._overflows]

    def _pieces(self) -> Iterator[str]:
        for family in self._refreshed():
            name = family.name
            yield f"# HELP {name} {_escaped(family.description)}\n# TYPE {name} {family.kind}\n"
            for labels, samples in family.series():
                pairs = [
                    '{}="{}"'.format(label, _escaped(value).replace('"', r"\""))
                    for label, value in sorted((self._constant_labels | labels).items())
                ]
                plain = f"{{{','.join(pairs)}}}" if pairs else ""
                bucket = "{" + ",".join([*pairs, "le="])
                yield "".join(
                    f'{name}{ending}{bucket}"{bound}"}} {value}\n'
                    if bound
                    else f"{name}{ending}{plain} {value}\n"
                    for ending, bound, value in samples
                )


def _escaped(text: str) -> str:
    return text.replace("\\", r"\\").replace("\n", r"\n")
