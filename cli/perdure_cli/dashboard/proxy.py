"""Passes a fixed list of management calls to the sidecar, and adds the API token to them."""

from urllib.parse import unquote

import aiohttp
from aiohttp import web
from yarl import URL

from perdure_cli.connect.base import CannotConnect, Connection
from perdure_cli.dashboard.apps import Apps

READS = (
    "overview",
    "counts",
    "total",
    "stats",
    "instances",
    "instance",
    "history",
    "explain",
    "family",
    "rerun-plan",
    "verify",
    "limits",
    "schedules",
    "schedule",
)
ACTIONS = (
    "start",
    "raise-event",
    "suspend",
    "resume",
    "terminate",
    "purge",
    "rerun",
    "retry",
    "resolve",
    "trigger-schedule",
    "pause-schedule",
    "resume-schedule",
    "delete-schedule",
)
APP_HEADER = "X-Perdure-App"
MAX_BODY_BYTES = 16 << 20
TIMEOUT = aiohttp.ClientTimeout(total=60, sock_connect=5)


def problem(status: int, code: str, message: str) -> web.Response:
    return web.json_response({"errorCode": code, "message": message}, status=status)


class Proxy:
    """The dashboard's `/api/` routes, which forward the browser's calls to an app's sidecar.

    It forwards only the routes in `READS` and `ACTIONS`, and adds the API token, which never
    reaches the browser. A call goes to the app in its `APP_HEADER`, or else to the first.
    """

    def __init__(self, apps: Apps, session: aiohttp.ClientSession) -> None:
        self._apps = apps
        self._session = session

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/api/apps", self._names, allow_head=False),
            *(web.get(f"/api/{name}", self._forward, allow_head=False) for name in READS),
            *(web.post(f"/api/{name}", self._forward) for name in ACTIONS),
        ]

    async def _names(self, _: web.Request) -> web.Response:
        return web.json_response(self._apps.names())

    async def _forward(self, request: web.Request) -> web.Response:
        names = self._apps.names()
        app_id = unquote(request.headers.get(APP_HEADER, "")) or names[0]
        if app_id not in names:
            message = f"This dashboard does not cover the app {app_id!r}. Choose another."
            return problem(502, "ERR_NO_SUCH_APP", message)
        body = None
        if request.method == "POST":
            if request.content_type != "application/json":
                return problem(415, "ERR_MALFORMED_REQUEST", "Send the body as application/json.")
            try:
                body = await request.read()
            except web.HTTPRequestEntityTooLarge:
                message = f"The dashboard sends at most {MAX_BODY_BYTES >> 20} MiB. Use an SDK."
                return problem(413, "ERR_BODY_TOO_LARGE", message)
        try:
            # An action is never sent twice, since the first may have arrived.
            return await self._reach(app_id, request, body, may_repeat=body is None)
        except CannotConnect as error:
            return problem(502, "ERR_NOT_CONNECTED", f"Cannot reach the app {app_id!r}. {error}")

    async def _reach(
        self, app_id: str, request: web.Request, body: bytes | None, *, may_repeat: bool
    ) -> web.Response:
        async with self._apps.connected(app_id) as connection:
            try:
                return await self._call(connection, request, body)
            except (aiohttp.ClientError, TimeoutError):
                may_repeat &= self._apps.give_up(app_id, connection)
        if may_repeat:
            return await self._reach(app_id, request, body, may_repeat=False)
        where = f"of the pod {connection.pod}" if connection.pod else f"at {_address(connection)}"
        return problem(502, "ERR_SIDECAR_UNREACHABLE", f"The sidecar {where} does not answer.")

    async def _call(
        self, connection: Connection, request: web.Request, body: bytes | None
    ) -> web.Response:
        """No header is copied in either direction."""
        headers = dict(connection.headers)
        if body is not None:
            headers["Content-Type"] = "application/json"
        # Decoding the query would replace bytes that are not UTF-8, and the sidecar refuses those.
        route, query = request.rel_url.name, request.rel_url.raw_query_string
        url = URL(f"{connection.base_url}/perdure/v1/{route}?{query}", encoded=True)
        async with self._session.request(
            request.method, url, headers=headers, data=body, allow_redirects=False
        ) as reply:
            answer = await reply.read()
        if reply.status == 401:
            message = (
                "The sidecar refused the API token. Restart the dashboard with the sidecar's "
                "DAPR_API_TOKEN in its environment."
            )
            return problem(502, "ERR_TOKEN_REFUSED", message)
        if reply.content_type != "application/json":
            message = (
                f"{_address(connection)} answered {reply.status}, and not as a Perdure sidecar "
                "does. Check that --address names the sidecar's HTTP port."
            )
            return problem(502, "ERR_NOT_A_SIDECAR", message)
        if reply.status == 404 and b'"ERR_NOT_FOUND"' in answer:
            message = "The sidecar is of an older release, which cannot do this. Upgrade it."
            return problem(501, "ERR_UNSUPPORTED", message)
        return web.Response(status=reply.status, body=answer, content_type="application/json")


def _address(connection: Connection) -> str:
    return URL(connection.base_url).raw_authority
