"""Global concurrency limits and rate limits, as sidecars and schedulers both speak of them."""

from typing import NamedTuple, Protocol

from perdure.wire import limits_pb2 as wire

WORKFLOW = "workflow"
ACTIVITY = "activity"
_RATE = "-rate"

MAX_CALLED_APPS = 32
"""A sidecar reports its undelivered messages for this many apps: those with the most."""


class LimitKey(NamedTuple):
    """Names one concurrency limit: on all workflows or activities, or on those of one name.

    Sidecars and the scheduler both count permits by it. A rate limit has a kind of its own, and
    its policy's glob for a name. Schedulers of every release divide any kind that they are told of.
    """

    kind: str
    name: str = ""
    """Empty for all of that kind."""

    @classmethod
    def of(cls, key: wire.LimitKey) -> "LimitKey":
        return cls(key.kind, key.name)

    @classmethod
    def of_rate(cls, kind: str, glob: str) -> "LimitKey":
        return cls(kind + _RATE, glob)

    @property
    def is_rate(self) -> bool:
        return self.kind.endswith(_RATE)

    @property
    def work_kind(self) -> str:
        return self.kind.removesuffix(_RATE)

    def on_wire(self) -> wire.LimitKey:
        return wire.LimitKey(kind=self.kind, name=self.name)


def effective_limit(configured: int, scheduler_replicas: int) -> int:
    """Equal shares, rounded down, over as many replicas as can have one: never 0, never more."""
    shares = min(configured, scheduler_replicas)
    return configured // shares * shares


class PermitHolder(Protocol):
    """The part of a sidecar that obeys global limits, as its `Membership` sees it.

    Each heartbeat carries its `usage`, and the permits in the answer go to `allow`.
    """

    def usage(self) -> wire.Usage: ...

    def allow(self, allowances: wire.Allowances, until: float) -> None:
        """They hold until that monotonic time, unless they are given again."""
