"""The permits of one app's sidecars. It does no I/O, and is told the time."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import inf

from perdure.limits import LimitKey, effective_limit
from perdure.wire import limits_pb2 as wire
from perdure_scheduler.limits.shares import Demand, apportion

SHORTEST_TIME_SLICE = 0.25
"""Seconds that a sidecar keeps a permit when there are too few for one each."""
LONGEST_IDLE_TIME_SLICE = 1.0
"""Seconds that it keeps a permit that it cannot use, being full or lacking another permit."""

_UNUSED = wire.Use()


@dataclass(slots=True)
class _TimeSlice:
    queued_at: float = 0.0
    granted_at: float = 0.0
    started_before: int = 0


@dataclass(eq=False, slots=True)
class Account:
    """What one sidecar reports that it uses of each limit, and what it has been allowed.

    Its heartbeats update the usage, and `PermitAllocator` sets the allowances. A new allowance is
    not sent until the last one has been acknowledged.
    """

    usage: wire.Usage | None = None
    uses: dict[LimitKey, wire.Use] = field(default_factory=dict)
    sent: wire.Allowances | None = None
    permits: dict[LimitKey, int] = field(default_factory=dict)
    acknowledged: bool = True
    binding: bool = False
    """`sent` was sent after every earlier leader's messages had expired."""
    charged: dict[LimitKey, int] = field(default_factory=dict)
    """The most that it can have in flight. It may not be obeying a limit that is missing here."""
    time_slices: dict[LimitKey, _TimeSlice] = field(default_factory=dict)

    def record_usage(self, usage: wire.Usage) -> None:
        self.usage, self.uses = usage, {LimitKey.of(use.key): use for use in usage.uses}
        if self.sent and (usage.term, usage.serial) == (self.sent.term, self.sent.serial):
            self.acknowledged = True
            if self.binding:
                self.charged = {g: max(n, self.use(g).in_flight) for g, n in self.permits.items()}

    def use(self, key: LimitKey) -> wire.Use:
        return self.uses.get(key, _UNUSED)

    def held(self, key: LimitKey) -> int:
        """The permits that this leader last sent, or else those that the previous one allowed."""
        return self.permits.get(key, 0) if self.sent else self.use(key).permits


class PermitAllocator:
    """Divides each of an app's global concurrency limits into permits for its sidecars.

    It grants a permit only when no other sidecar can still be using it, even one that obeys an
    earlier leader. The placement leader's `Term` has one, and calls it on heartbeats.
    """

    def __init__(self, term: str, scheduler_replicas: int, binding_from: float) -> None:
        self._term = term
        self._replicas = scheduler_replicas
        self._binding_from = binding_from
        self._serial = 0

    def rebalance(self, accounts: Sequence[Account], all_known: bool, now: float) -> bool:
        """`all_known` says that no sidecar outside `accounts` has a lease. Returns whether any
        account has new allowances."""
        binding = now >= self._binding_from
        may_grant = binding and all_known and all(account.usage for account in accounts)
        offers: dict[Account, list[wire.Allowance]] = {
            account: [] for account in accounts if account.usage and account.acknowledged
        }
        for key, lowest in lowest_limits(accounts, remembered=not may_grant).items():
            limit = lowest if key.is_rate else effective_limit(lowest, self._replicas)
            contended = any(min(a.use(key).wanted, limit) > a.held(key) for a in accounts)
            accounted = may_grant and _uncharged(key, limit, accounts) >= 0
            for account, permits in _divide(key, limit, accounts, may_grant, now).items():
                if account in offers:
                    allowance = wire.Allowance(
                        key=key.on_wire(),
                        lowest=lowest,
                        effective=limit,
                        permits=permits,
                        contended=contended,
                        accounted=accounted,
                    )
                    offers[account].append(allowance)
        sent = [self._send(account, offer, binding, now) for account, offer in offers.items()]
        return any(sent)

    def _send(
        self, account: Account, offer: list[wire.Allowance], binding: bool, now: float
    ) -> bool:
        if account.sent and account.binding == binding and list(account.sent.allowances) == offer:
            return False
        permits = {LimitKey.of(allowance.key): allowance.permits for allowance in offer}
        for key, count in permits.items():
            if count and not account.permits.get(key):
                time_slice = account.time_slices.setdefault(key, _TimeSlice())
                time_slice.granted_at, time_slice.started_before = now, account.use(key).started
        account.charged = {
            g: max(n, permits[g]) for g, n in account.charged.items() if g in permits
        }
        self._serial += 1
        account.sent = wire.Allowances(term=self._term, serial=self._serial, allowances=offer)
        account.permits, account.binding, account.acknowledged = permits, binding, False
        return True


def lowest_limits(accounts: Sequence[Account], *, remembered: bool = False) -> dict[LimitKey, int]:
    """With `remembered`, also those of sidecars that have yet to report."""
    limits: dict[LimitKey, int] = {}
    for account in accounts:
        for key, use in account.uses.items():
            for limit in filter(None, (use.configured, remembered and use.lowest)):
                limits[key] = min(limit, limits.get(key, limit))
    return dict(sorted(limits.items()))


def _uncharged(key: LimitKey, limit: int, accounts: Sequence[Account]) -> float:
    return limit - sum(account.charged.get(key, inf) for account in accounts)


def _divide(
    key: LimitKey, limit: int, accounts: Sequence[Account], may_grant: bool, now: float
) -> dict[Account, int]:
    if sum(account.use(key).in_flight for account in accounts) > limit:
        return dict.fromkeys(accounts, 0)  # The limit was lowered: let the excess end first.
    free = _uncharged(key, limit, accounts)
    queue = _round_robin(key, limit, accounts, now)
    demands = [Demand(a.held(key), a.use(key).wanted, a.use(key).capacity) for a in queue]
    if not may_grant and sum(demand.held for demand in demands) <= limit:
        return {account: account.held(key) for account in accounts}

    if key.is_rate:  # Spare permits save up tokens, so they are spread even if nobody is short.
        demands = [demand._replace(held=0) for demand in demands]
    division = {}
    for account, share in zip(queue, apportion(limit, demands), strict=True):
        most = account.held(key)
        if may_grant and free >= 0 and account.acknowledged:
            most = account.charged[key] + int(free)
            free -= max(0, min(share, most) - account.charged[key])
        division[account] = min(share, most)
    return division


def _round_robin(
    key: LimitKey, limit: int, accounts: Sequence[Account], now: float
) -> list[Account]:
    """With too few permits for one each, a sidecar goes last once its time slice is over."""
    scarce = sum(account.use(key).wanted > 0 for account in accounts) > limit
    for account in accounts:
        time_slice, started = (
            account.time_slices.setdefault(key, _TimeSlice()),
            account.use(key).started,
        )
        length = (
            SHORTEST_TIME_SLICE if started > time_slice.started_before else LONGEST_IDLE_TIME_SLICE
        )
        if scarce and account.held(key) and now - time_slice.granted_at >= length:
            account.time_slices[key] = _TimeSlice(now, now, started)
    return sorted(accounts, key=lambda account: account.time_slices[key].queued_at)
