"""The routes under /perdure/v1, and how refusals appear on them."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeAlias

from aiohttp import web

from perdure.jobs import SchedulerUnavailable
from perdure_sidecar.api.backend import Backend
from perdure_sidecar.api.bodies import Bodies
from perdure_sidecar.api.errors import ApiError
from perdure_sidecar.api.management import (
    actions,
    clock,
    limits,
    lists,
    previews,
    reads,
    requests,
    schedules,
    signatures,
    stats,
)
from perdure_sidecar.api.management.browsers import refuse_web_pages
from perdure_sidecar.api.management.views import Json
from perdure_sidecar.core import errors
from perdure_sidecar.runtime.engine import Engine
from perdure_sidecar.stores.protocol import StoreUnavailable

PREFIX = "/perdure/v1/"

_Answer: TypeAlias = Callable[[Engine, Any], Awaitable[Json]]

_READS: Mapping[str, tuple[type[requests.Parameters], _Answer]] = {
    "overview": (requests.Parameters, reads.overview),
    "counts": (requests.Parameters, lists.counts),
    "instances": (requests.OfInstances, lists.instances),
    "total": (requests.Filters, lists.total),
    "stats": (requests.OfStats, stats.stats),
    "instance": (requests.OfInstance, reads.instance),
    "history": (requests.OfHistory, reads.history),
    "export": (requests.OfInstance, reads.export),
    "explain": (requests.OfInstance, reads.explain),
    "family": (requests.OfInstance, previews.family),
    "rerun-plan": (requests.OfRerun, previews.rerun_plan),
    "verify": (requests.OfInstance, signatures.verify),
    "reminders": (requests.OfReminders, reads.reminders),
    "limits": (limits.OfLimits, limits.read),
    "clock": (requests.Parameters, clock.read),
    "schedules": (schedules.OfSchedules, schedules.page),
    "schedule": (schedules.OfSchedule, schedules.get),
}
_ACTIONS: Mapping[str, tuple[type[requests.Body], _Answer]] = {
    "start": (requests.Start, actions.start),
    "raise-event": (requests.RaiseEvent, actions.raise_event),
    "suspend": (requests.WithReason, actions.suspend),
    "resume": (requests.WithReason, actions.resume),
    "retry": (requests.Target, actions.retry),
    "resolve": (requests.Resolve, actions.resolve),
    "terminate": (requests.Terminate, actions.terminate),
    "purge": (requests.Purge, actions.purge),
    "rerun": (requests.Rerun, actions.rerun),
    "sign": (signatures.Sign, signatures.sign),
    "advance-clock": (clock.Advance, clock.advance),
    "pause-skipping": (requests.Body, clock.pause),
    "resume-skipping": (requests.Body, clock.resume),
    "create-schedule": (schedules.Create, schedules.create),
    "trigger-schedule": (schedules.Named, schedules.trigger),
    "pause-schedule": (schedules.Named, schedules.pause),
    "resume-schedule": (schedules.Named, schedules.resume),
    "delete-schedule": (schedules.Named, schedules.delete),
}
_REFUSALS: Mapping[type[Exception], tuple[int, str]] = {
    errors.InvalidRequest: (400, "ERR_MALFORMED_REQUEST"),
    errors.NoSuchInstance: (404, "ERR_INSTANCE_ID_NOT_FOUND"),
    errors.NotFound: (404, "ERR_EVENT_NOT_FOUND"),
    errors.AlreadyExists: (409, "ERR_INSTANCE_EXISTS"),
    errors.NotFinished: (409, "ERR_INSTANCE_NOT_FINISHED"),
    errors.TooLarge: (413, "ERR_TOO_LARGE"),
    errors.Unsupported: (501, "ERR_UNSUPPORTED"),
    errors.Unavailable: (503, "ERR_UNAVAILABLE"),
    StoreUnavailable: (503, "ERR_UNAVAILABLE"),
    SchedulerUnavailable: (503, "ERR_UNAVAILABLE"),
    errors.WorkflowError: (500, "ERR_WORKFLOW"),
}
_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}


class ManagementApi:
    """The routes under /perdure/v1, which `perdure workflow` and the dashboard call.

    `HttpApi` mounts them. Each request is validated before it reaches the engine, and calls from
    other sites' web pages are refused.
    """

    def __init__(self, backend: Backend, bodies: Bodies, *, has_token: bool) -> None:
        self._backend = backend
        self._bodies = bodies
        self._has_token = has_token

    def routes(self) -> list[web.RouteDef]:
        return [
            *(web.get(PREFIX + name, self._serve, allow_head=False) for name in _READS),
            *(web.post(PREFIX + name, self._serve) for name in _ACTIONS),
        ]

    async def _serve(self, request: web.Request) -> web.Response:
        refuse_web_pages(request, has_token=self._has_token)
        name = request.path.removeprefix(PREFIX)
        if name in _READS:
            parameters, answer = _READS[name]
            return await self._answered(answer, parameters.read(request.query))
        fields, answer = _ACTIONS[name]
        async with self._bodies.of(request) as body:
            return await self._answered(answer, fields.read(body))

    async def _answered(self, answer: _Answer, asked: object) -> web.Response:
        try:
            return web.json_response(await answer(self._backend.engine, asked), headers=_HEADERS)
        except tuple(_REFUSALS) as error:
            status, code = next(_REFUSALS[k] for k in type(error).__mro__ if k in _REFUSALS)
            raise ApiError(status, code, str(error)) from None
