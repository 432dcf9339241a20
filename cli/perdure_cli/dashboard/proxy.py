"""Passes a fixed list of management calls to the sidecar, and adds the API token to them."""

from collections.abc import Mapping
from urllib.parse import unquote

import aiohttp
from aiohttp import web
from yarl import URL

from perdure_cli.connect.base import Connection

READS = (
    "overview",
    "counts",
    "instances",
    "instance",
    "history",
    "explain",
    "family",
    "rerun-plan",
    "verify",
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

    def __init__(
        self, connections: Mapping[str, Connection], session: aiohttp.ClientSession
    ) -> None:
        self._connections = connections
        self._session = session

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/api/apps", self._apps, allow_head=False),
            *(web.get(f"/api/{name}", self._forward, allow_head=False) for name in READS),
            *(web.post(f"/api/{name}", self._forward) for name in ACTIONS),
        ]

    async def _apps(self, _: web.Request) -> web.Response:
        return web.json_response(list(self._connections))

    async def _forward(self, request: web.Request) -> web.Response:
        """Forwards one call. No header is copied in either direction."""
        app_id = unquote(request.headers.get(APP_HEADER, "")) or next(iter(self._connections))
        if (connection := self._connections.get(app_id)) is None:
            message = f"This dashboard does not cover the app {app_id!r}. Choose another."
            return problem(502, "ERR_NO_SUCH_APP", message)
        headers, body = dict(connection.headers), None
        if request.method == "POST":
            if request.content_type != "application/json":
                return problem(415, "ERR_MALFORMED_REQUEST", "Send the body as application/json.")
            try:
                body = await request.read()
            except web.HTTPRequestEntityTooLarge:
                message = f"The dashboard sends at most {MAX_BODY_BYTES >> 20} MiB. Use an SDK."
                return problem(413, "ERR_BODY_TOO_LARGE", message)
            headers["Content-Type"] = "application/json"
        sidecar = URL(connection.base_url)
        # Decoding the query would replace bytes that are not UTF-8, and the sidecar refuses those.
        route, query = request.rel_url.name, request.rel_url.raw_query_string
        url = URL(f"{connection.base_url}/perdure/v1/{route}?{query}", encoded=True)
        try:
            async with self._session.request(
                request.method, url, headers=headers, data=body, allow_redirects=False
            ) as reply:
                answer = await reply.read()
        except (aiohttp.ClientError, TimeoutError):
            message = f"The sidecar at {sidecar.raw_authority} does not answer."
            return problem(502, "ERR_SIDECAR_UNREACHABLE", message)
        if reply.status == 401:
            message = (
                "The sidecar refused the API token. Restart the dashboard with the sidecar's "
                "DAPR_API_TOKEN in its environment."
            )
            return problem(502, "ERR_TOKEN_REFUSED", message)
        if reply.content_type != "application/json":
            message = (
                f"{sidecar.raw_authority} answered {reply.status}, and not as a Perdure sidecar "
                "does. Check that --address names the sidecar's HTTP port."
            )
            return problem(502, "ERR_NOT_A_SIDECAR", message)
        return web.Response(status=reply.status, body=answer, content_type="application/json")
