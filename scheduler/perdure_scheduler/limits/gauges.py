"""Each app's limits, summed over its sidecars. Only the leader has them."""

from collections.abc import Callable, Iterable, Sequence

from perdure.limits import LimitKey
from perdure.metrics import Gauge, Registry
from perdure.transport import Identity
from perdure_scheduler.limits.accounts import Account

_LIMIT_GAUGES = {
    "configured": "Turns or activities that may run at once: the app's lowest configured limit.",
    "effective": "Turns or activities that may run at once, after rounding for scheduler replicas.",
    "inflight": "Turns or activities that the app's workers are running under this limit.",
    "pending": "Turns or activities queued under this limit in all of the app's sidecars.",
    "oldest_wait_seconds": "Seconds that the oldest work queued under this limit has waited.",
}


class LimitGauges:
    """Publishes each app's concurrency limits, computed afresh at every scrape.

    `PlacementService` creates it. A scheduler that is not the placement leader publishes no series.
    """

    def __init__(
        self, registry: Registry, apps: Callable[[], Iterable[tuple[Identity, Sequence[Account]]]]
    ) -> None:
        def gauge(name: str, description: str, *labels: str) -> Gauge:
            made = registry.gauge(f"dapr_scheduler_{name}", description, *of_app, *labels)
            self._all.append(made)
            return made

        of_app = ("namespace", "app_id")
        self._apps = apps
        self._all: list[Gauge] = []
        self._configured, self._effective, self._in_flight, self._waiting, self._oldest = (
            gauge(f"concurrency_{name}", description, "kind", "name")
            for name, description in _LIMIT_GAUGES.items()
        )
        registry.before_scrape(self._measure)

    def _measure(self) -> None:
        for gauge in self._all:
            gauge.clear()
        for app, accounts in self._apps():
            for account in accounts:
                self._add(app, account)

    def _add(self, app: Identity, account: Account) -> None:
        for allowance in account.sent.allowances if account.sent else ():
            if (key := LimitKey.of(allowance.key)).is_rate:
                continue
            labels, use = (app.namespace, app.app_id, *key), account.use(key)
            self._configured.set(allowance.lowest, *labels)
            self._effective.set(allowance.effective, *labels)
            self._in_flight.add(*labels, amount=use.in_flight)
            self._waiting.add(*labels, amount=use.waiting)
            self._oldest.set(max(use.oldest_wait_seconds, self._oldest.value(*labels)), *labels)
