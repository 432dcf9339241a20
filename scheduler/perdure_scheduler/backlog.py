"""Each app's backlog, including what waits for an app that has no replica."""

from collections.abc import Callable, Iterable, Sequence
from itertools import islice

from perdure.limits import MAX_CALLED_APPS
from perdure.metrics import Registry
from perdure.transport import Identity
from perdure_scheduler.limits.accounts import Account


class BacklogGauge:
    """Publishes this replica's part of each app's backlog, computed afresh at every scrape.

    A job is held by one replica, and sidecars report only to the leader, so the sum over all
    replicas counts nothing twice. `Scheduler` creates it.
    """

    def __init__(
        self,
        registry: Registry,
        accounts: Callable[[], Iterable[tuple[Identity, Sequence[Account]]]],
        parked: Callable[[], Iterable[tuple[Identity, int]]],
    ) -> None:
        self._accounts = accounts
        self._parked = parked
        self._gauge = registry.gauge(
            "dapr_scheduler_workflow_backlog",
            "An app's unanswered turns and activities, its due reminders that no sidecar takes, "
            "and the messages that other apps have yet to deliver to it. Sum it over schedulers.",
            *("namespace", "app_id", "state"),
        )
        registry.before_scrape(self._measure)

    def _measure(self) -> None:
        gauge = self._gauge
        gauge.clear()
        for app, count in self._parked():
            gauge.add(app.namespace, app.app_id, "due", amount=count)
        usages = [(app, a.usage) for app, each in self._accounts() for a in each if a.usage]
        for app, usage in usages:
            for state, count in sorted(usage.backlog.items()):
                gauge.add(app.namespace, app.app_id, state, amount=count)
        # Last, because callers choose these names, which must not use up the others' series.
        for app, usage in usages:
            for app_id, count in islice(sorted(usage.undelivered.items()), MAX_CALLED_APPS):
                gauge.add(app.namespace, app_id, "undelivered", amount=count)
