"""Each app's limits and backlog, summed over its sidecars. Only the leader has them."""

from collections.abc import Callable, Iterable, Sequence

from perdure.limits import LimitKey
from perdure.metrics import Gauge, Registry
from perdure.transport import Identity
from perdure_scheduler.limits.accounts import Account


class LimitGauges:
    def __init__(
        self, registry: Registry, apps: Callable[[], Iterable[tuple[Identity, Sequence[Account]]]]
    ) -> None:
        def gauge(name: str, description: str, *labels: str) -> Gauge:
            made = registry.gauge(f"dapr_scheduler_{name}", description, *of_app, *labels)
            self._all.append(made)
            return made

        of_app, of_limit = ("namespace", "app_id"), ("kind", "name")
        self._apps = apps
        self._all: list[Gauge] = []
        self._configured = gauge("concurrency_configured", "The lowest configured.", *of_limit)
        self._effective = gauge("concurrency_effective", "What is enforced.", *of_limit)
        self._in_flight = gauge("concurrency_inflight", "With workers.", *of_limit)
        self._waiting = gauge("concurrency_pending", "Queued in sidecars.", *of_limit)
        self._oldest = gauge("concurrency_oldest_wait_seconds", "Of those queued.", *of_limit)
        self._backlog = gauge("workflow_backlog", "Turns and activities with no answer.", "state")
        registry.before_scrape(self._measure)

    def _measure(self) -> None:
        for gauge in self._all:
            gauge.clear()
        for app, accounts in self._apps():
            for account in accounts:
                self._add(app, account)

    def _add(self, app: Identity, account: Account) -> None:
        for state, count in sorted(account.usage.backlog.items()) if account.usage else ():
            self._backlog.add(app.namespace, app.app_id, state, amount=count)
        for allowance in account.sent.allowances if account.sent else ():
            key = LimitKey.of(allowance.key)
            labels, use = (app.namespace, app.app_id, *key), account.use(key)
            self._configured.set(allowance.lowest, *labels)
            self._effective.set(allowance.effective, *labels)
            self._in_flight.add(*labels, amount=use.in_flight)
            self._waiting.add(*labels, amount=use.waiting)
            self._oldest.set(max(use.oldest_wait_seconds, self._oldest.value(*labels)), *labels)
