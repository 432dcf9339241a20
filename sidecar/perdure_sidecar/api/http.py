"""Dapr's HTTP API: workflows, metadata, health and shutdown. The management API shares its port."""

import logging
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any
from urllib.parse import unquote_to_bytes

from aiohttp import web
from aiohttp.typedefs import Handler
from google.protobuf.json_format import MessageToDict

from perdure.wire import dapr_api_pb2 as api
from perdure_sidecar.api.access import BAD_TOKEN, NOT_ALLOWED, TOKEN_HEADER, Access
from perdure_sidecar.api.backend import NOT_READY, Backend
from perdure_sidecar.api.bodies import Bodies
from perdure_sidecar.api.errors import INTERNAL_ERROR, ONLY_WORKFLOWS, ApiError
from perdure_sidecar.api.management.routes import PREFIX, ManagementApi
from perdure_sidecar.api.metadata import MetadataApi
from perdure_sidecar.api.relay.http_calls import HttpRelay, names_another_app, remove_added_headers
from perdure_sidecar.api.shutdown import ShutDown
from perdure_sidecar.api.trace_headers import trace_in
from perdure_sidecar.api.workflows import ID_REUSE, WorkflowApi, not_found, text_of

log = logging.getLogger(__name__)

VERSIONS = ("v1.0", "v1.0-beta1", "v1.0-alpha1")
_HEALTH_PATHS = ("/v1.0/healthz", "/v1.0/healthz/outbound")
_HEALTH_TIMEOUT_SECONDS = 3.0
"""For daprd's half of a health check. Python's DaprClient would wait for ever on a frozen one."""
_OTHER_BUILDING_BLOCKS = (
    "actors|bindings|configuration|conversation|crypto|invoke|jobs|lock|publish|secrets|state"
    "|subtlecrypto|unlock"
)


class HttpApi:
    """Builds the aiohttp applications that the sidecar serves on its HTTP ports.

    Every route except the health checks requires the API token, if one is set. Every failure,
    expected or not, is answered as a JSON error and affects only its own request. Given a daprd, it
    relays each request that matches none of these routes.
    """

    def __init__(
        self,
        backend: Backend,
        workflows: WorkflowApi,
        metadata: MetadataApi,
        access: Access,
        max_body_size: int,
        shut_down: ShutDown,
        daprd: HttpRelay | None = None,
    ) -> None:
        self._shut_down = shut_down
        self._daprd = daprd
        self._backend = backend
        self._workflows = workflows
        self._metadata = metadata
        self._access = access
        self._bodies = Bodies(max_body_size)

    def application(self) -> web.Application:
        routes = [self._route("POST", "v1.0", "shutdown", self._shutdown)]
        for version in VERSIONS:
            routes += [
                self._route(method, version, "workflows/{component}/" + path, handler)
                for method, path, handler in (
                    ("POST", "{name}/start", self._start),
                    ("GET", "{id}", self._get),
                    ("POST", "{id}/raiseEvent/{event}", self._raise_event),
                    ("POST", "{id}/pause", self._pause),
                    ("POST", "{id}/resume", self._resume),
                    ("POST", "{id}/terminate", self._terminate),
                    ("POST", "{id}/purge", self._purge),
                )
            ]
        routes += self._management_routes()
        if self._daprd:
            merged = partial(self._merged_metadata, self._daprd)
            routes.append(self._route("GET", "v1.0", "metadata", merged))
        else:
            others = f"/{{version:v1[^/]*}}/{{block:{_OTHER_BUILDING_BLOCKS}}}{{rest:(/.*)?}}"
            routes += [
                self._route("GET", "v1.0", "metadata", self._get_metadata),
                self._route("PUT", "v1.0", "metadata/{key}", self._set_metadata),
                web.route("*", others, _other_building_block),
            ]
        return self._application(routes, self._daprd)

    def public_application(
        self, hooks: Sequence[web.RouteDef] = (), *, with_metadata: bool
    ) -> web.Application:
        """For the kubelet's probes and `hooks`, which have no token. They can change nothing.

        It speaks for Perdure alone, because a daprd may start only after these probes have passed.
        """
        metadata = self._route("GET", "v1.0", "metadata", self._get_metadata)
        routes = [*hooks, metadata] if with_metadata else hooks
        return self._application(routes, None, [hook.path for hook in hooks])

    def _application(
        self,
        routes: Iterable[web.RouteDef],
        daprd: HttpRelay | None,
        open_paths: Sequence[str] = (),
    ) -> web.Application:
        @web.middleware
        async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
            is_probe = request.method in ("GET", "HEAD") and request.path in _HEALTH_PATHS
            is_open = is_probe or request.path in open_paths
            if not is_open and not self._access.accepts(request.headers.get(TOKEN_HEADER, "")):
                raise ApiError(401, "ERR_UNAUTHENTICATED", BAD_TOKEN)
            if daprd and _is_for_daprd(request):
                return await daprd.serve(request)
            _check_url(request)
            response = await handler(request)
            if daprd and is_probe:  # Perdure is healthy, so the answer is daprd's.
                return await daprd.serve(request, _HEALTH_TIMEOUT_SECONDS)
            return response

        app = web.Application(middlewares=[_errors_as_json, guard])
        app.router.add_get(_HEALTH_PATHS[0], self._health)
        app.router.add_get(_HEALTH_PATHS[1], self._outbound_health)
        app.add_routes(routes)
        if daprd:
            app.on_response_prepare.append(remove_added_headers)
        return app

    def _management_routes(self) -> list[web.RouteDef]:
        """They have no version of Dapr's, so a denial of any version of workflows covers them."""
        rules = self._access.rules
        denials = [rule for rule in rules.denied if rule.protocol == "http"]
        denied = any(rule.covers("workflows", each) for rule in denials for each in VERSIONS)
        if denied or not any(rules.allows("workflows", each, "http") for each in VERSIONS):
            return [web.route("*", PREFIX + "{rest:.*}", _not_allowed)]
        has_token = bool(self._access.token)
        return ManagementApi(self._backend, self._bodies, has_token=has_token).routes()

    def _route(self, method: str, version: str, path: str, handler: Handler) -> web.RouteDef:
        if not self._access.rules.allows(path.partition("/")[0], version, "http"):
            handler = _not_allowed
        # aiohttp's own pattern for a segment matches neither braces nor an empty one.
        return web.route(method, f"/{version}/" + path.replace("}", ":[^/]*}"), handler)

    async def _health(self, request: web.Request) -> web.Response:
        if not self._backend.ready:
            raise ApiError(500, "ERR_HEALTH_NOT_READY", NOT_READY)
        app_id = self._metadata.app_id
        if request.query.get("appid", app_id) != app_id:
            raise ApiError(500, "ERR_HEALTH_APPID_NOT_MATCH", "This sidecar serves another app.")
        return web.Response(status=204)

    async def _outbound_health(self, _: web.Request) -> web.Response:
        # Python's DaprClient waits on this when it is made, as in an activity that is finishing.
        if not (self._backend.has_begun if self._daprd else self._backend.ready):
            raise ApiError(500, "ERR_OUTBOUND_HEALTH_NOT_READY", NOT_READY)
        return web.Response(status=204)

    async def _get_metadata(self, _: web.Request) -> web.Response:
        names = {"registeredComponents": "components", "extendedMetadata": "extended"}
        return _json(200, _renamed(MessageToDict(self._metadata.get()), names))

    async def _merged_metadata(self, daprd: HttpRelay, request: web.Request) -> web.StreamResponse:
        return await daprd.serve_amended(request, MessageToDict(self._metadata.workflows()))

    async def _shutdown(self, request: web.Request) -> web.Response:
        await self._shut_down("http", request.headers)
        return web.Response(status=204)

    async def _set_metadata(self, request: web.Request) -> web.Response:
        async with self._bodies.of(request) as body:
            self._metadata.set(request.match_info["key"], text_of(body))
        return web.Response(status=204)

    async def _start(self, request: web.Request) -> web.Response:
        async with self._bodies.of(request) as body:
            start = api.StartWorkflowRequest(
                workflow_name=request.match_info["name"],
                instance_id=request.query.get("instanceID", ""),
                app_id=request.query.get("appID"),
                input=body,
            )
            if "idReuse" in request.query:
                start.options[ID_REUSE] = request.query["idReuse"]
            started = await self._workflows.start(start, trace_in(request.headers))
        return _json(202, {"instanceID": started.instance_id})

    async def _get(self, request: web.Request) -> web.Response:
        found = await self._workflows.get(api.GetWorkflowRequest(**_target(request)))
        if found is None:
            raise not_found(request.match_info["id"])
        return _json(200, _renamed(MessageToDict(found), {"instanceId": "instanceID"}))

    async def _raise_event(self, request: web.Request) -> web.Response:
        async with self._bodies.of(request) as body:
            event = api.RaiseEventWorkflowRequest(
                **_target(request), event_name=request.match_info["event"], event_data=body
            )
            await self._workflows.raise_event(event)
        return _json(202, {})

    async def _pause(self, request: web.Request) -> web.Response:
        await self._workflows.pause(api.PauseWorkflowRequest(**_target(request)))
        return _json(202, {})

    async def _resume(self, request: web.Request) -> web.Response:
        await self._workflows.resume(api.ResumeWorkflowRequest(**_target(request)))
        return _json(202, {})

    async def _terminate(self, request: web.Request) -> web.Response:
        await self._workflows.terminate(api.TerminateWorkflowRequest(**_target(request)))
        return _json(202, {})

    async def _purge(self, request: web.Request) -> web.Response:
        await self._workflows.purge(api.PurgeWorkflowRequest(**_target(request)))
        return _json(202, {})


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except ApiError as error:
        return _error(error.status, error.code, str(error))
    except web.HTTPNotFound:
        advice = "Check its spelling." if request.path.startswith("/perdure/") else ONLY_WORKFLOWS
        return _error(404, "ERR_NOT_FOUND", f"There is no such route. {advice}")
    except web.HTTPMethodNotAllowed as error:
        allowed = error.headers["Allow"]
        response = _error(405, "ERR_METHOD_NOT_ALLOWED", f"This route takes {allowed}.")
        response.headers["Allow"] = allowed
        return response
    except Exception:
        log.exception("an HTTP call failed unexpectedly", extra={"path": request.path})
        return _error(500, "ERR_INTERNAL", INTERNAL_ERROR)


def _is_for_daprd(request: web.Request) -> bool:
    """As in daprd, a route wins over a header that names another app. Management is not Dapr's."""
    if request.path.startswith(PREFIX):
        return names_another_app(request.headers)
    return request.match_info.http_exception is not None


async def _other_building_block(request: web.Request) -> web.Response:
    block = request.match_info["block"]
    raise ApiError(501, "ERR_API_UNIMPLEMENTED", f"The {block} API is not served. {ONLY_WORKFLOWS}")


async def _not_allowed(_: web.Request) -> web.Response:
    raise ApiError(404, "ERR_API_NOT_ALLOWED", NOT_ALLOWED)


def _check_url(request: web.Request) -> None:
    """aiohttp accepts bytes that are not UTF-8, which would make one id stand for another."""
    try:
        unquote_to_bytes(request.raw_path).decode()
    except UnicodeError:
        message = "The URL is not UTF-8. Percent-encode the UTF-8 bytes of each name."
        raise ApiError(400, "ERR_MALFORMED_REQUEST", message) from None


def _target(request: web.Request) -> dict[str, Any]:
    return {"instance_id": request.match_info["id"], "app_id": request.query.get("appID")}


def _renamed(body: dict[str, Any], names: dict[str, str]) -> dict[str, Any]:
    return {names.get(key, key): value for key, value in body.items()}


def _error(status: int, code: str, message: str) -> web.Response:
    return _json(status, {"errorCode": code, "message": message})


def _json(status: int, body: dict[str, Any]) -> web.Response:
    return web.json_response(body, status=status)
