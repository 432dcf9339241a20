"""Sets the lanes' limits from this sidecar's own, and from its permits under the app's.

A sidecar on its own is all of its app's replicas, and has every permit. In a cluster it has those
that the scheduler allows it, and only while its lease holds.
"""

import asyncio
from collections.abc import Callable
from copy import copy
from math import inf
from typing import NamedTuple

from perdure.limits import ACTIVITY, WORKFLOW, LimitKey
from perdure.wire import limits_pb2 as wire
from perdure_sidecar.runtime.context import Context
from perdure_sidecar.runtime.dispatch import Dispatcher
from perdure_sidecar.runtime.lanes import Lane
from perdure_sidecar.runtime.settings import Limit

REPORT_DELAY = 0.002
"""Seconds. Changes gather for this long before the scheduler is told of them."""
_PLENTY = 2**31


class LimitUse(NamedTuple):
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
    def __init__(self, context: Context, dispatcher: Dispatcher, *, shared: bool) -> None:
        self._context = context
        self._dispatcher = dispatcher
        self._shared = shared
        self.report: Callable[[], None] = lambda: None
        """Asks for `usage` to be sent ahead of the next heartbeat."""
        self.unloaded_backlog = 0
        """Instances that wait in the store because no worker is connected."""
        self._configured: dict[LimitKey, int] = {}
        self._allowances = wire.Allowances()
        self._allowed: dict[LimitKey, wire.Allowance] = {}
        self._started_before: dict[LimitKey, int] = {}
        self._valid_until = inf
        self._lapsed = False
        self._reported: object = None
        self._check: asyncio.TimerHandle | None = None
        dispatcher.before_assigning = self._check_lease
        dispatcher.demand_changed = self._demand_changed
        context.telemetry.before_scrape(self._measure)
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
        self._apply()

    def allow(self, allowances: wire.Allowances, until: float) -> None:
        self._check_lease()
        self._valid_until = until
        if allowances == self._allowances and not self._lapsed:
            return
        allowed = {LimitKey.of(each.key): copy(each) for each in allowances.allowances}
        for key, allowance in allowed.items():
            if not allowance.accounted:
                allowance.permits = min(allowance.permits, self._permits(key))
        before, self._lapsed = self._allowed, False
        self._allowances, self._allowed = allowances, allowed
        for key in self._allowed:
            if key not in before or not before[key].permits:
                self._started_before[key] = self._lane(key).started[key.name]
        self._apply()

    def usage(self) -> wire.Usage:
        self._check_lease()
        uses = self._uses()
        self._reported = self._news(uses)
        return wire.Usage(
            term=self._allowances.term,
            serial=self._allowances.serial,
            uses=uses.values(),
            backlog=self._backlog(),
        )

    def reached(self, work: LimitKey) -> str | None:
        """The setting that holds back work of this kind and name, if any does."""
        lane, kind = self._lane(work), work.kind
        if lane.has_room(work.name):
            return None
        if lane.room() > 0:
            return f"the {kind}ConcurrencyLimits entry for {work.name!r}"
        own = self._own_limit(kind).total
        scope = "max" if own is not None and lane.out >= own else "globalMax"
        return f"{scope}Concurrent{kind.title()}Invocations"

    def overview(self) -> list[LimitUse]:
        """What is in flight and waiting is this sidecar's part."""
        self._check_lease()
        found = []
        for key, use in self._uses().items():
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

    def _lane(self, key: LimitKey) -> Lane:
        return self._dispatcher.turns if key.kind == WORKFLOW else self._dispatcher.activities

    def _own_limit(self, kind: str) -> Limit:
        settings = self._context.settings
        return settings.workflow_limit if kind == WORKFLOW else settings.activity_limit

    def _permits(self, key: LimitKey) -> int:
        if not self._shared:
            return self._configured.get(key, 0)
        allowed = 0 if self._lapsed or key not in self._allowed else self._allowed[key].permits
        return min(allowed, self._configured.get(key, allowed))

    def _apply(self) -> None:
        self._set_limits()
        self._dispatcher.pump()
        self._dispatcher.load_changed()
        self.report()

    def _set_limits(self) -> None:
        for kind in (WORKFLOW, ACTIVITY):
            own = self._own_limit(kind)
            limits = dict(own.by_name) | ({} if own.total is None else {"": own.total})
            for key in self._keys():
                if key.kind == kind:
                    limits[key.name] = min(self._permits(key), limits.get(key.name, _PLENTY))
            self._lane(LimitKey(kind)).set_limit(Limit(limits.pop("", None), limits))

    def _check_lease(self) -> None:
        """By the clock, and not by a timer: after a pause, work can be ready before timers are."""
        if (
            self._allowed
            and not self._lapsed
            and self._context.clock.monotonic() >= self._valid_until
        ):
            self._lapsed = True
            self._set_limits()

    def _uses(self) -> dict[LimitKey, wire.Use]:
        return {key: self._use(key) for key in self._keys()}

    def _use(self, key: LimitKey) -> wire.Use:
        lane, name = self._lane(key), key.name
        own = self._own_limit(key.kind).total
        most = min(self._dispatcher.capacity(lane), _PLENTY if own is None else own)
        in_flight, waiting = lane.out_of(name), lane.waiting_of(name)
        # Permits for work that its name's limit holds back would only lie idle.
        startable = waiting if name else waiting - lane.held_back_by_name()
        queued_at = (work.queued_at for work in lane.heads() if name in ("", work.name))
        now = self._context.clock.monotonic()
        return wire.Use(
            key=key.on_wire(),
            configured=self._configured.get(key, 0),
            lowest=self._allowed[key].lowest if key in self._allowed else 0,
            permits=self._permits(key),
            in_flight=in_flight,
            wanted=max(in_flight, min(in_flight + startable, most)),
            capacity=in_flight + max(0, most - lane.out),
            started=lane.started[name],
            waiting=waiting,
            oldest_wait_seconds=now - min(queued_at, default=now),
        )

    def _demand_changed(self) -> None:
        if self._allowed and self._check is None:
            self._check = asyncio.get_running_loop().call_later(REPORT_DELAY, self._report_news)

    def _report_news(self) -> None:
        self._check = None
        if self._news(self._uses()) != self._reported:
            self.report()

    def _news(self, uses: dict[LimitKey, wire.Use]) -> object:
        """What the scheduler would act on. While everybody has enough, that is nothing."""
        news = []
        for key, allowed in self._allowed.items():
            use = uses[key]
            if allowed.contended or use.wanted > use.permits:
                wanted, owed = min(use.wanted, allowed.effective), max(use.in_flight, use.permits)
                news.append((key, wanted, owed, use.started > self._started_before[key]))
        return news

    def _backlog(self) -> dict[str, int]:
        """More workers would help with what is `waiting` or `running`, and not with `limited`."""
        backlog = {"running": 0, "waiting": 0, "limited": 0}
        for kind in (WORKFLOW, ACTIVITY):
            lane = self._lane(total := LimitKey(kind))
            full = total in self._keys() and lane.out >= self._permits(total)
            limited = lane.waiting if full else lane.held_back_by_name()
            backlog["running"] += lane.out
            backlog["limited"] += limited
            backlog["waiting"] += lane.waiting - limited
        if not self._dispatcher.has_worker:
            queued = backlog["waiting"] + backlog["limited"]
            backlog |= {"waiting": max(queued, self.unloaded_backlog), "limited": 0}
        return backlog

    def _measure(self) -> None:
        self._check_lease()
        telemetry = self._context.telemetry
        for state, count in self._backlog().items():
            telemetry.backlog.set(count, state)
        for gauge in telemetry.of_limits:
            gauge.clear()
        for use in (use for use in self.overview() if use.scope == "app"):
            key = LimitKey(use.kind, use.name)
            telemetry.limit_configured.set(use.configured, *key)
            telemetry.limit_effective.set(use.effective, *key)
            telemetry.limit_permits.set(self._permits(key), *key)
            telemetry.limit_in_flight.set(use.in_flight, *key)
            telemetry.limit_waiting.set(use.waiting, *key)
            telemetry.limit_oldest.set(use.oldest_wait_seconds, *key)
