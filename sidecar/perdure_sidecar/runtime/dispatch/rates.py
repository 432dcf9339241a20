"""A sidecar's share of one `rateLimit`.

A rate of `count` in `per` seconds is divided as `count` permits, just as a concurrency limit is.
Each permit earns one token in `per` seconds and can save one, and a hand-over spends a token.

Permits arrive with no tokens, and the app never holds more than `count` permits. So a window of
length T has at most the `count` tokens that were saved before it and the `count * T / per` that are
earned in it, whatever restarts or moves in the meantime.
"""

from math import inf

from perdure.clock import Clock
from perdure_sidecar.core.policy import Rate

USE_PERIOD = 1.0
"""Seconds. Recent use is measured over this long, and a token that lies for this long is spare."""
HEADROOM = 1.1
"""A sidecar that keeps up asks for this much more than it has lately used."""
_ROUNDING = 1e-9
"""A sum of fractions can fall just short of one token."""


class TokenBucket:
    """The tokens that this sidecar has earned under one rate. `Permits` gives it its permits.

    A token is reserved when work leaves its queue, and spent only when a worker is sent that work.
    It keeps its room in the bucket until then, so work that is slow to send cannot pile up.
    """

    def __init__(self, clock: Clock, rate: Rate) -> None:
        self.rate = rate
        self.permits = 0
        self.waiting = 0
        """How much queued work needs a token. `WorkQueue` counts it."""
        self.spent = 0
        self._clock = clock
        self._tokens = 0.0
        self._reserved = 0
        self._keeps_one = False
        """It has lost its last permit, and keeps that until the token it was earning is used.
        Otherwise a permit that rotates faster than it earns would be of use to nobody."""
        self._earned_at = self._period_began = clock.monotonic()
        self._unused_since = inf
        self._spent_before = 0
        self._recent = 0.0
        """Tokens a second, in the last period."""

    def allow(self, rate: Rate, permits: int, *, has_lease: bool) -> None:
        self.earn()
        loses_last = not permits and self._held > 0
        self.rate, self.permits, self._keeps_one = rate, permits, loses_last and has_lease
        self.earn()

    def earn(self) -> None:
        now = self._clock.monotonic()
        if self._keeps_one and (not self.waiting or self._has_spare()):
            self._keeps_one = False
        earned = (now - self._earned_at) * self.per_second
        self._tokens = min(self._tokens + earned, max(0, self._held - self._reserved))
        self._unused_since = min(self._unused_since, now) if self.has_token else inf
        self._earned_at = now
        if (elapsed := now - self._period_began) >= USE_PERIOD:
            # A single hand-over says nothing about a rate.
            self._recent = max(0, self.spent - self._spent_before - 1) / elapsed
            self._period_began, self._spent_before = now, self.spent

    @property
    def has_token(self) -> bool:
        """As of the last `earn`, so that it cannot change between a refusal and `next_token_in`."""
        return self._tokens + _ROUNDING >= 1

    @property
    def per_second(self) -> float:
        return self._held / self.rate.per

    def earned(self) -> float:
        self.earn()
        return self._tokens

    def tokens(self) -> int:
        return int(self.earned() + _ROUNDING)

    def held_back(self) -> int:
        """How much of the waiting work has no token."""
        return max(0, self.waiting - self.tokens())

    def next_token_in(self) -> float:
        """The seconds until waiting work has a token, if it has none now and is earning one."""
        if not self.waiting or self.has_token or not self._held:
            return inf
        return (1 - self._tokens) / self.per_second

    def reserve(self) -> None:
        self._tokens -= 1
        self._reserved += 1
        self._keeps_one = False

    def spend(self) -> None:
        self.earn()
        self._reserved -= 1
        self.spent += 1

    def refund(self) -> None:
        self.earn()
        self._reserved -= 1
        self._tokens += 1

    def in_use(self) -> int:
        """The permits that no other sidecar may be given yet, even if this one has lost them."""
        self.earn()
        return max(self._reserved, int(self._keeps_one))

    def is_short(self) -> bool:
        return self.held_back() > 0 and not self._has_spare()

    def wanted(self) -> int:
        """All permits while work waits for tokens, and otherwise enough to go on as it has."""
        if self.is_short():
            return self.rate.count
        steady = int(self._recent * HEADROOM * self.rate.per)
        return min(self.rate.count, max(steady, min(self.waiting, 1)))

    @property
    def _held(self) -> int:
        return self.permits or self._keeps_one

    def _has_spare(self) -> bool:
        return self._earned_at - self._unused_since >= USE_PERIOD
