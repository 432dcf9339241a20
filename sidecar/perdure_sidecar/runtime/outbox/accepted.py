"""Notices when another app has lost the activities that it accepted."""

import asyncio
from collections.abc import Callable, Container
from typing import NamedTuple

from perdure.wire import state_pb2 as st
from perdure_sidecar.core.errors import Unavailable
from perdure_sidecar.runtime.context import Context
from perdure_sidecar.runtime.router import Router

CHECK_INTERVAL = 2.0
RESEND_INTERVAL = 30.0
"""For an app whose release does not say which store it has."""


class _Acceptance(NamedTuple):
    store_id: str
    at: float


class AcceptedActivities:
    """The activities that other apps have stored, and whose outcomes have not come yet.

    Their requests stay in the outbox, and `OutboxSender` skips those that are listed here. Each of
    those apps is asked now and then which store it has, in one call for all its activities. If the
    store is another one, the activities are forgotten here, and so are sent again. Losing this
    list costs only a repeated request, which its receipt makes harmless.
    """

    def __init__(self, context: Context, router: Router, resend: Callable[[str], None]) -> None:
        self._context = context
        self._router = router
        self._resend = resend
        self._by_app: dict[str, dict[str, dict[str, _Acceptance]]] = {}
        """By app, instance and receipt."""

    def add(self, instance_id: str, sent: st.Command, reply: st.Reply) -> None:
        if sent.app_id not in self._by_app:
            self._by_app[sent.app_id] = {}
            self._context.tasks.spawn_critical(self._watch(sent.app_id), "accepted activities")
        accepted = self._by_app[sent.app_id].setdefault(instance_id, {})
        accepted[sent.receipt] = _Acceptance(reply.store_id, self._context.clock.monotonic())

    def has(self, instance_id: str, app_id: str, receipt: str) -> bool:
        return receipt in self._by_app.get(app_id, {}).get(instance_id, ())

    def keep_only(self, instance_id: str, receipts: Container[str]) -> None:
        for instances in self._by_app.values():
            accepted = instances.pop(instance_id, {})
            if kept := {key: each for key, each in accepted.items() if key in receipts}:
                instances[instance_id] = kept

    async def _watch(self, app_id: str) -> None:
        instances = self._by_app[app_id]
        while True:
            await asyncio.sleep(CHECK_INTERVAL)
            for instance_id in [each for each in instances if not self._context.owns(each)]:
                del instances[instance_id]
            if not instances:
                del self._by_app[app_id]
                return
            store_id = await self._store_of(app_id)
            for instance_id, accepted in list(instances.items()):
                if lost := [
                    key for key, each in accepted.items() if self._in_doubt(each, store_id)
                ]:
                    for key in lost:
                        del accepted[key]
                    self._resend(instance_id)

    async def _store_of(self, app_id: str) -> str:
        """Empty if it does not say. A notice about nothing is harmless in every release."""
        nothing = st.Command(app_id=app_id, instance_id=app_id, notice=st.Notice())
        try:
            return (await self._router.send(nothing, timeout=0)).store_id
        except Exception as error:
            if not isinstance(error, Unavailable):
                self._context.log.report(f"cannot ask app {app_id!r} for its store", error)
            return ""

    def _in_doubt(self, accepted: _Acceptance, store_id: str) -> bool:
        if accepted.store_id and store_id:
            return accepted.store_id != store_id
        return self._context.clock.monotonic() - accepted.at >= RESEND_INTERVAL
