"""Sets the queues' limits from this sidecar's own, and from its permits under the app's.

A sidecar on its own is all of its app's replicas, and has every permit. In a cluster it has those
that the scheduler allows it, and only while its lease holds.
"""

import asyncio
from collections import Counter
from copy import copy
from math import inf
from typing import NamedTuple

from perdure.limits import ACTIVITY, MAX_CALLED_APPS, WORKFLOW, LimitKey
from perdure.wire import limits_pb2 as wire
from perdure_sidecar.core.policy import Rate
from perdure_sidecar.runtime.context import Context
from perdure_sidecar.runtime.dispatch import queue_reports
from perdure_sidecar.runtime.dispatch.pool import WorkerPool
from perdure_sidecar.runtime.dispatch.queue import WorkQueue
from perdure_sidecar.runtime.dispatch.rates import TokenBucket
from perdure_sidecar.runtime.peers import Peers
from perdure_sidecar.runtime.settings import Limit

REPORT_DELAY = 0.002
"""Seconds. Changes gather for this long before the scheduler is told of them."""
_UNLIMITED = 2**31


class LimitUse(NamedTuple):
    """One concurrency limit and how full it is now, as the management API and metrics show it.

    `in_flight` and `waiting` count only this sidecar's work, even for a limit on the whole app.
    """

    kind: str
    name: str
    scope: str
    configured: int
    effective: int
    in_flight: int
    waiting: int
    oldest_wait_seconds: float


def _limit_use(key: LimitKey, scope: str, effective: int, use: wire.Use) -> LimitUse:
    figures = use.configured, effective, use.in_flight, use.waiting, use.oldest_wait_seconds
    return LimitUse(key.kind, key.name, scope, *figures)


class Permits:
    """Works out how much work this sidecar may have running, and sets the queues' limits to that.

    It also gives each rate's `TokenBucket` its permits.

    Permits lapse with the lease, so a sidecar that is cut off starts nothing under an app-wide
    limit. `Dispatcher` calls it before it assigns work, and whenever demand changes.
    """

    def __init__(self, context: Context, pool: WorkerPool, peers: Peers, *, shared: bool) -> None:
        self._context = context
        self._pool = pool
        self._peers = peers
        self._shared = shared
        self.unloaded_backlog = 0
        """Instances that wait in the store because no worker is connected."""
        self._undelivered: dict[str, int] = {}
        self._configured: dict[LimitKey, int] = {}
        self._rates: dict[LimitKey, Rate] = {}
        self._allowances = wire.Allowances()
        self._allowed: dict[LimitKey, wire.Allowance] = {}
        self._started_before: dict[LimitKey, int] = {}
        self._valid_until = inf
        self._lapsed = False
        self._reported: object = None
        self._check: asyncio.TimerHandle | None = None
        context.metrics.before_scrape(self._measure)
        self.configure()

    def configure(self) -> None:
        settings = self._context.settings
        self._configured = {}
        for kind, limit in (
            (WORKFLOW, settings.global_workflow_limit),
            (ACTIVITY, settings.global_activity_limit),
        ):
            if limit.total is not None:
                self._configured[LimitKey(kind)] = limit.total
            self._configured |= {LimitKey(kind, name): n for name, n in limit.by_name.items()}
        self._rates = {}
        for kind, entries in (
            (WORKFLOW, settings.policy.workflow_policies),
            (ACTIVITY, settings.policy.activity_policies),
        ):
            queue = self._pool.queue_of(kind)
            known, queue.buckets = queue.buckets, {}
            for rate in (entry.rate_limit for entry in entries):
                if rate and rate.glob not in queue.buckets:
                    key = LimitKey.of_rate(kind, rate.glob)
                    self._rates[key], self._configured[key] = rate, rate.count
                    bucket = known.get(rate.glob) or TokenBucket(self._context.clock, rate)
                    queue.buckets[rate.glob] = bucket
        self._set_limits()

    def allow(self, allowances: wire.Allowances, until: float) -> bool:
        """Returns whether the limits have changed."""
        self.check_lease()
        self._valid_until = until
        if allowances == self._allowances and not self._lapsed:
            return False
        allowed = {LimitKey.of(each.key): copy(each) for each in allowances.allowances}
        for key, allowance in allowed.items():
            if not allowance.accounted:
                allowance.permits = min(allowance.permits, self._permits(key))
        before, self._lapsed = self._allowed, False
        self._allowances, self._allowed = allowances, allowed
        for key in self._allowed:
            if key not in before or not before[key].permits:
                self._started_before[key] = self._started(key)
        self._set_limits()
        return True

    def usage(self) -> wire.Usage:
        self.check_lease()
        uses = self._uses()
        self._reported = self._demand(uses)
        return wire.Usage(
            term=self._allowances.term,
            serial=self._allowances.serial,
            uses=uses.values(),
            backlog=self._backlog(),
            undelivered=self._undelivered,
        )

    def note_undelivered(self, by_app: Counter[str]) -> None:
        """Heartbeats take these to the scheduler, which adds them to those apps' backlogs."""
        del by_app[self._context.settings.policy.app_id]
        self._undelivered = dict(by_app.most_common(MAX_CALLED_APPS))

    def reached(self, work: LimitKey) -> str | None:
        """The setting that holds back work of this kind and name, if any does."""
        queue, kind = self._queue_for(work), work.kind
        if queue.has_room(work.name):
            return None
        if queue.room() > 0:
            return f"the {kind}ConcurrencyLimits entry for {work.name!r}"
        own = self._own_limit(kind).total
        scope = "max" if own is not None and queue.out >= own else "globalMax"
        return f"{scope}Concurrent{kind.title()}Invocations"

    @property
    def lapsed(self) -> bool:
        return self._lapsed

    def has_lapsed_for(self, work: LimitKey) -> bool:
        """Whether such work needs a permit, and the permits have gone with the lease."""
        policy = self._context.settings.policy
        of_name = policy.for_workflow if work.kind == WORKFLOW else policy.for_activity
        is_limited = not {work, LimitKey(work.kind)}.isdisjoint(self._keys())
        return self._lapsed and (is_limited or of_name(work.name).rate_limit is not None)

    def overview(self) -> list[LimitUse]:
        """What is in flight and waiting is this sidecar's part."""
        self.check_lease()
        found = []
        for key, use in self._uses().items():
            if key.is_rate:
                continue
            effective = self._allowed[key].effective if key in self._allowed else 0
            found.append(_limit_use(key, "app", effective if self._shared else use.configured, use))
        for key in (LimitKey(WORKFLOW), LimitKey(ACTIVITY)):
            if (own := self._own_limit(key.kind).total) is not None:
                use = self._use(key)
                use.configured = own
                found.append(_limit_use(key, "sidecar", own, use))
        return found

    def _keys(self) -> list[LimitKey]:
        return list(self._configured | self._allowed)

    def _queue_for(self, key: LimitKey) -> WorkQueue:
        return self._pool.queue_of(key.work_kind)

    def _bucket_for(self, key: LimitKey) -> TokenBucket | None:
        return self._queue_for(key).buckets.get(key.name) if key.is_rate else None

    def _started(self, key: LimitKey) -> int:
        bucket = self._bucket_for(key)
        return bucket.spent if bucket else self._queue_for(key).started[key.name]

    def _own_limit(self, kind: str) -> Limit:
        settings = self._context.settings
        return settings.workflow_limit if kind == WORKFLOW else settings.activity_limit

    def _permits(self, key: LimitKey) -> int:
        if not self._shared:
            return self._configured.get(key, 0)
        allowed = 0 if self._lapsed or key not in self._allowed else self._allowed[key].permits
        return min(allowed, self._configured.get(key, allowed))

    def _set_limits(self) -> None:
        for kind in (WORKFLOW, ACTIVITY):
            own = self._own_limit(kind)
            limits = dict(own.by_name) | ({} if own.total is None else {"": own.total})
            for key in self._keys():
                if key.kind == kind:
                    limits[key.name] = min(self._permits(key), limits.get(key.name, _UNLIMITED))
            self._queue_for(LimitKey(kind)).set_limit(Limit(limits.pop("", None), limits))
        for key, rate in self._rates.items():
            bucket = self._queue_for(key).buckets[key.name]
            bucket.allow(rate, self._permits(key), has_lease=not self._lapsed)

    def check_lease(self) -> None:
        """By the clock, and not by a timer: after a pause, work can be ready before timers are."""
        if (
            self._allowed
            and not self._lapsed
            and self._context.clock.monotonic() >= self._valid_until
        ):
            self._lapsed = True
            self._set_limits()

    def _uses(self) -> dict[LimitKey, wire.Use]:
        return {k: self._use_of_rate(k) if k.is_rate else self._use(k) for k in self._keys()}

    def _use_of_rate(self, key: LimitKey) -> wire.Use:
        lowest = self._allowed[key].lowest if key in self._allowed else 0
        use = wire.Use(key=key.on_wire(), lowest=lowest, permits=self._permits(key))
        if bucket := self._bucket_for(key):  # Otherwise only another sidecar has this rate.
            use.configured, use.in_flight = bucket.rate.count, bucket.in_use()
            use.started, use.waiting = bucket.spent, bucket.waiting
            if not self._pool.paused:
                use.wanted = bucket.wanted()
                use.capacity = bucket.rate.count if self._pool.has_worker else 0
        return use

    def _use(self, key: LimitKey) -> wire.Use:
        queue, name = self._queue_for(key), key.name
        own = self._own_limit(key.kind).total
        most = min(self._pool.capacity(queue), _UNLIMITED if own is None else own)
        in_flight, waiting = queue.out_of(name), queue.waiting_of(name)
        # Work that a rate or the limit on its name holds back could not use a permit.
        held_back = queue.held_back_by_rates()[name] if name else queue.held_back()
        startable = waiting - held_back
        queued_at = (work.queued_at for work in queue.heads() if name in ("", work.name))
        now = self._context.clock.monotonic()
        return wire.Use(
            key=key.on_wire(),
            configured=self._configured.get(key, 0),
            lowest=self._allowed[key].lowest if key in self._allowed else 0,
            permits=self._permits(key),
            in_flight=in_flight,
            wanted=max(in_flight, min(in_flight + startable, most)),
            capacity=in_flight + max(0, most - queue.out),
            started=queue.started[name],
            waiting=waiting,
            oldest_wait_seconds=now - min(queued_at, default=now),
        )

    def demand_changed(self) -> None:
        if self._allowed and self._check is None:
            self._check = asyncio.get_running_loop().call_later(
                REPORT_DELAY, self._report_if_changed
            )

    def _report_if_changed(self) -> None:
        self._check = None
        if self._demand(self._uses()) != self._reported:
            self._peers.report_usage()

    def _demand(self, uses: dict[LimitKey, wire.Use]) -> object:
        """The demand that the scheduler would act on. It is empty while everybody has enough."""
        demand: list[tuple[LimitKey, int, int, bool]] = []
        for key, allowed in self._allowed.items():
            use = uses[key]
            if key.is_rate:  # Its use changes with every hand-over, which a heartbeat soon tells.
                bucket = self._bucket_for(key)
                is_short = bucket is not None and bucket.is_short()
                if allowed.contended or (is_short and use.permits < allowed.effective):
                    demand.append((key, is_short, max(use.in_flight, use.permits), False))
            elif allowed.contended or use.wanted > use.permits:
                wanted, owed = min(use.wanted, allowed.effective), max(use.in_flight, use.permits)
                demand.append((key, wanted, owed, use.started > self._started_before[key]))
        return demand

    def _backlog(self) -> dict[str, int]:
        """More workers would help with what is `waiting` or `running`, and not with `limited`."""
        backlog = {"running": 0, "waiting": 0, "limited": 0}
        for kind in (WORKFLOW, ACTIVITY):
            queue = self._queue_for(total := LimitKey(kind))
            full = total in self._keys() and queue.out >= self._permits(total)
            limited = queue.waiting if full else queue.held_back()
            backlog["running"] += queue.out
            backlog["limited"] += limited
            backlog["waiting"] += queue.waiting - limited
        if not self._pool.has_worker:
            queued = backlog["waiting"] + backlog["limited"]
            backlog |= {"waiting": max(queued, self.unloaded_backlog), "limited": 0}
        return backlog

    def _measure(self) -> None:
        self.check_lease()
        metrics = self._context.metrics
        for state, count in self._backlog().items():
            metrics.backlog.set(count, state)
        queue_reports.measure(self._context, self._pool)
        for gauge in metrics.of_limits:
            gauge.clear()
        for use in (use for use in self.overview() if use.scope == "app"):
            key = LimitKey(use.kind, use.name)
            metrics.limit_configured.set(use.configured, *key)
            metrics.limit_effective.set(use.effective, *key)
            metrics.limit_permits.set(self._permits(key), *key)
            metrics.limit_in_flight.set(use.in_flight, *key)
            metrics.limit_waiting.set(use.waiting, *key)
            metrics.limit_oldest.set(use.oldest_wait_seconds, *key)
