"""Arithmetic on instants: whole microseconds since the Unix epoch."""

from typing import TypeAlias

from google.protobuf.timestamp_pb2 import Timestamp

Instant: TypeAlias = int

SECOND = 1_000_000


def after(instant: Instant, seconds: float) -> Instant:
    return instant + round(seconds * SECOND)


def seconds_between(earlier: Instant, later: Instant) -> float:
    return (later - earlier) / SECOND


def to_timestamp(instant: Instant) -> Timestamp:
    set_timestamp(timestamp := Timestamp(), instant)
    return timestamp


def set_timestamp(timestamp: Timestamp, instant: Instant) -> None:
    timestamp.seconds, timestamp.nanos = instant // SECOND, instant % SECOND * 1000


def from_timestamp(timestamp: Timestamp) -> Instant:
    """Rounds up, so that nothing happens before the time it was asked for."""
    return timestamp.seconds * SECOND - (-timestamp.nanos // 1000)
