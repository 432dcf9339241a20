"""Learns from broken streams which items are too large for a kind of worker.

A worker does not say what it can receive. It drops its stream at an item that is too large, and
would drop the next one too, each time abandoning all of its other work.
"""

from dataclasses import dataclass

from perdure.clock import Clock
from perdure_sidecar.core import sdks

SMALLEST_SUSPECT = 256 << 10
BREAKING_TIME = 5.0
BREAKING_TIME_IF_SMALL = 0.5
"""Seconds. A worker that had an item for longer did receive it. Every SDK takes 4 MiB by default,
so a smaller item takes clearer evidence."""
STRIKES = 2
RECONNECTION = 30.0
"""Seconds within which a worker whose stream broke is back."""
FIRST_HOLD = 300.0
"""Seconds. A worker may only have crashed, so it is tried again, four times later each time."""
MAX_KINDS = 256
_FRAMING = 200
"""An item is judged before its token is added."""


@dataclass(slots=True)
class _Suspect:
    size: int
    strikes: int = 0
    struck_at: float = 0
    held_until: float = 0
    reconnecting: int = 0


class SizeBreaker:
    """A circuit breaker for large work items, with one circuit for each user agent.

    After two streams have broken on an item, items of that size stall their own workflows and are
    not sent, until a new worker connects or the hold ends. `Dispatcher` reports to it, and work
    asks it through `Worker.would_break`.
    """

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._suspects: dict[str, _Suspect] = {}

    def would_break(self, user_agent: str, size: int) -> bool:
        held = self._suspects.get(user_agent)
        if held is None or size < held.size - _FRAMING:
            return False
        return self._clock.monotonic() < held.held_until

    def connected(self, user_agent: str) -> None:
        """Any worker but one that has just dropped its stream may have a higher limit."""
        if (held := self._suspects.get(user_agent)) is None:
            return
        if held.reconnecting and self._clock.monotonic() - held.struck_at < RECONNECTION:
            held.reconnecting -= 1
        else:
            held.reconnecting, held.held_until = 0, 0

    def answered(self, user_agent: str, size: int) -> None:
        if (held := self._suspects.get(user_agent)) and size >= held.size:
            del self._suspects[user_agent]

    def broke(self, user_agent: str, size: int, held_for: float) -> None:
        """For an unanswered item that is larger than any that the stream had answered."""
        breaking_time = (
            BREAKING_TIME if size > sdks.UNKNOWN.receive_limit.size else BREAKING_TIME_IF_SMALL
        )
        if size <= SMALLEST_SUSPECT or held_for > breaking_time:
            return
        if user_agent not in self._suspects and len(self._suspects) >= MAX_KINDS:
            del self._suspects[next(iter(self._suspects))]
        held = self._suspects.setdefault(user_agent, _Suspect(size))
        held.size, held.struck_at = min(held.size, size), self._clock.monotonic()
        held.strikes += 1
        held.reconnecting += 1
        if held.strikes >= STRIKES:
            held.held_until = held.struck_at + FIRST_HOLD * 4 ** min(held.strikes - STRIKES, 4)
