"""Puts into words where queued work stands under a rate or under priorities."""

from math import ceil
from typing import NamedTuple

from perdure.instants import Instant, after
from perdure.units import format_duration
from perdure.wire import state_pb2 as st
from perdure_sidecar.core.policy import Rate

Waiting = st.Explanation.Waiting

_LONGEST_ESTIMATE = 10 * 365 * 86400
_LONG_INTERVAL = 60


class QueuePlace(NamedTuple):
    """Where one turn or activity stands in its sidecar's queue. The explainer works it out."""

    priority: int | None
    """None if no policy sets any."""
    rate: Rate | None
    """The rate that it has no token for."""
    ahead: int
    seconds: float | None
    """About how long it has left to wait. None if nothing is leaving the queue."""


def behind_rate(name: str, since: Instant, policies: str, place: QueuePlace, rate: Rate) -> Waiting:
    per = format_duration(rate.per)
    setting = f"the rateLimit of {rate.glob!r} in {policies}, {rate.count:,} per {per}"
    wait = Waiting(
        kind="rate",
        name=name,
        since=since,
        detail=f"It is queued behind {setting}.",
        remedy="Wait for its place, or raise that rate: the change needs no restart.",
    )
    if (interval := rate.per / rate.count) >= _LONG_INTERVAL:
        first = roughly(interval)
        wait.detail += f" A sidecar that restarts waits {first} for its first hand-over."
    if place.seconds is None:
        wait.detail += " This sidecar has no share of that rate now."
        wait.remedy += " If it stays without a share, check that it can reach a scheduler."
    return wait


def with_place(wait: Waiting, place: QueuePlace | None, now: Instant) -> Waiting:
    if place is None:
        return wait
    wait.priority = place.priority or 0
    at = f" at priority {place.priority}" if place.priority else ""
    wait.detail += f" It is number {place.ahead + 1:,} in this sidecar's queue{at}"
    if place.seconds is not None:
        seconds = min(place.seconds, _LONGEST_ESTIMATE)
        wait.detail += f", and should start in about {roughly(seconds)}"
        wait.until = after(now, seconds)
    wait.detail += "."
    return wait


def roughly(seconds: float) -> str:
    unit = next((unit for unit in (3600, 60) if seconds >= 3 * unit), 1)
    return format_duration(max(1, ceil(seconds / unit)) * unit)
