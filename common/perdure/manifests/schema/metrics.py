"""`spec.metrics` and its older spelling, `spec.metric`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Annotated

from pydantic import AfterValidator, Field

from perdure.manifests.schema.model import Flag, Model, Number, SignedDuration, Text, Verbatim
from perdure.metrics import DEFAULT_LATENCY_BUCKETS, Relabel
from perdure.units import parse_duration


def _compiled(pattern: str) -> re.Pattern[str]:
    """Go's syntax, where Python spells the same thing differently."""
    spellings = {r"\z": r"\Z", "(?<": "(?P<"}
    translated = re.sub(r"\\.|\(\?<(?![=!])", lambda m: spellings.get(m[0], m[0]), pattern)
    return re.compile(translated, re.ASCII)


def _pattern(text: str) -> str:
    if re.search(r"\[:\^?[a-z]+:\]", text):
        raise ValueError("classes such as [:digit:] are not supported. Write ranges, as in [0-9].")
    try:
        _compiled(text)
    except (re.error, ValueError, OverflowError, RecursionError) as error:
        raise ValueError(f"this is not a regular expression ({error}). Correct it.") from None
    return text


class LabelRule(Model):
    """Rewrites the values of one label, as part of a `MetricRule`.

    Patterns are in Go's syntax, and one that cannot be compiled is refused.
    """

    name: Text
    """The label's name."""
    regex: dict[str, Annotated[Verbatim, AfterValidator(_pattern)]] = Field(default_factory=dict)
    """Maps each replacement to the pattern that it replaces."""


class MetricRule(Model):
    """Rewrites label values of one metric, to cut its cardinality.

    `merged` compiles the rules into `MetricsSettings.relabel`.
    """

    name: Text
    """The metric's name."""
    labels: list[LabelRule] = Field(default_factory=list)
    """The labels to rewrite."""


class WorkflowMetrics(Model):
    """`spec.metrics.workflow`: buckets for the execution latency of workflows and activities.

    `merged` converts them to milliseconds.
    """

    latency_distribution_buckets: list[Number] = Field(default_factory=list)
    """Upper bounds, in latencyDistributionUnits. Empty means the shared buckets."""
    latency_distribution_units: SignedDuration | None = None
    """The duration that each of these buckets is multiplied by. The default is 1ms."""


class MetricsSpec(Model):
    """`spec.metrics` or `spec.metric` as written: what the metrics port publishes.

    Callers read `Configuration.metrics`, which merges the two.
    """

    unused = ("http", "recordErrorCodes")

    enabled: Flag | None = None
    """Whether metrics are published. The default is true."""
    latency_distribution_buckets: list[Number] = Field(default_factory=list)
    """Upper bounds in milliseconds for the latency histograms. Empty means the default."""
    workflow: WorkflowMetrics = Field(default_factory=WorkflowMetrics)
    """Separate buckets for execution latency."""
    rules: list[MetricRule] = Field(default_factory=list)
    """Rewrites of label values."""


@dataclass(frozen=True, slots=True)
class MetricsSettings:
    """The effective metrics settings, with defaults applied and rules compiled.

    `Configuration.metrics` returns them, and the sidecar builds its registry and histograms from
    them.
    """

    enabled: bool
    latency_buckets: Sequence[float]
    """Milliseconds, never empty."""
    workflow_buckets: Sequence[float]
    """Milliseconds, never empty. For the execution latency of workflows and activities."""
    relabel: Relabel | None


def merged(newer: MetricsSpec, older: MetricsSpec) -> MetricsSettings:
    shared = (
        newer.latency_distribution_buckets
        or older.latency_distribution_buckets
        or DEFAULT_LATENCY_BUCKETS
    )
    own = newer.workflow.latency_distribution_buckets or older.workflow.latency_distribution_buckets
    unit = newer.workflow.latency_distribution_units or older.workflow.latency_distribution_units
    scale = max(parse_duration(unit or "0") * 1000, 0) or 1
    return MetricsSettings(
        enabled=(older.enabled if newer.enabled is None else newer.enabled) is not False,
        latency_buckets=tuple(shared),
        workflow_buckets=tuple([round(bound * scale, 6) for bound in own] or shared),
        relabel=_relabel(newer.rules or older.rules),
    )


def _relabel(rules: Sequence[MetricRule]) -> Relabel | None:
    rewrites = {
        (_stem(rule.name), label.name): [(_compiled(old), new) for new, old in label.regex.items()]
        for rule in rules
        for label in rule.labels
        if label.regex
    }

    @lru_cache(maxsize=4096)
    def relabel(metric: str, label: str, value: str) -> str:
        for pattern, template in rewrites.get((_stem(metric), label), ()) if value else ():
            value = _replace_all(pattern, template, value)
        return value

    return relabel if rewrites else None


def _stem(metric: str) -> str:
    return metric.replace("/", "_").removeprefix("dapr_")


def _replace_all(pattern: re.Pattern[str], template: str, value: str) -> str:
    """As Go does it: `$1` names a group, and an empty match next to another is not replaced."""
    pieces, end = [], None
    for match in pattern.finditer(value):
        if match[0] or match.start() != end:
            filled = re.sub(r"\$(?:\$|\{(\w+)\}|(\w+))", partial(_group, match), template)
            pieces += [value[end : match.start()], filled]
            end = match.end()
    return "".join(pieces) + value[end:]


def _group(match: re.Match[str], reference: re.Match[str]) -> str:
    groups = {str(n): match[n] for n in range(match.re.groups + 1)} | match.groupdict()
    name = reference[1] or reference[2]
    return (groups.get(name) or "") if name else "$"
