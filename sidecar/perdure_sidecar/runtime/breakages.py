"""Learns from broken streams which items are too large for a kind of worker.

A worker does not say what it can receive. It drops its stream at an item that is too large, and
would drop the next one too, each time abandoning all of its other work.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from math import inf

from perdure.clock import Clock

SMALLEST_SUSPECT = 256 << 10
STRIKES = 2
RECONNECTION = 30.0
"""Seconds. A worker that comes later than this after a break may have a higher limit."""
MAX_KINDS = 256
_FRAMING = 200
"""An item is judged before its token is added."""


@dataclass(slots=True)
class _Kind:
    answered: int = SMALLEST_SUSPECT
    suspected: float = inf
    strikes: int = 0
    struck_at: float = -inf


class Breakages:
    """A kind of worker is a user agent."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._kinds: dict[str, _Kind] = {}

    def would_break(self, user_agent: str, size: int) -> bool:
        kind = self._kinds.get(user_agent)
        return kind is not None and kind.strikes >= STRIKES and size >= kind.suspected - _FRAMING

    def connected(self, user_agent: str) -> None:
        kind = self._kinds.get(user_agent)
        if kind and self._clock.monotonic() - kind.struck_at > RECONNECTION:
            kind.strikes = min(kind.strikes, STRIKES - 1)

    def answered(self, user_agent: str, size: int) -> None:
        if size > SMALLEST_SUSPECT:
            kind = self._kind(user_agent)
            kind.answered = max(kind.answered, size)
            if size >= kind.suspected:
                kind.suspected, kind.strikes = inf, 0

    def broke(self, user_agent: str, just_sent: Iterable[int]) -> None:
        kind, largest = self._kind(user_agent), max(just_sent, default=0)
        if largest > kind.answered:
            kind.suspected = min(kind.suspected, largest)
            kind.strikes, kind.struck_at = kind.strikes + 1, self._clock.monotonic()

    def _kind(self, user_agent: str) -> _Kind:
        if user_agent not in self._kinds and len(self._kinds) >= MAX_KINDS:
            del self._kinds[next(iter(self._kinds))]
        return self._kinds.setdefault(user_agent, _Kind())
