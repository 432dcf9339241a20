"""Keeps a web page that is open on this machine from using the API through the browser."""

from ipaddress import ip_address

from aiohttp import web

from perdure_sidecar.api.errors import ApiError


def refuse_web_pages(request: web.Request, *, has_token: bool) -> None:
    host = request.headers.get("Host", "")
    if request.headers.get("Origin") not in (None, f"http://{host}"):
        raise ApiError(
            403,
            "ERR_FOREIGN_ORIGIN",
            "Web pages may not call this API. Use `perdure dashboard`, or send no Origin header.",
        )
    # A page can point its own name at 127.0.0.1, and is then of the same origin.
    if not has_token and _came_by_loopback(request) and not _cannot_be_rebound(host):
        raise ApiError(
            403,
            "ERR_FOREIGN_HOST",
            "The Host header is not this machine's. Call localhost or 127.0.0.1, or set "
            "DAPR_API_TOKEN on the sidecar.",
        )
    # A page can send a form or plain text anywhere without asking first, but not JSON.
    if request.method == "POST" and request.content_type != "application/json":
        raise ApiError(
            415, "ERR_CONTENT_TYPE", "The body must be JSON. Send Content-Type: application/json."
        )


def _came_by_loopback(request: web.Request) -> bool:
    local = request.get_extra_info("sockname")
    return not local or ip_address(local[0].removeprefix("::ffff:")).is_loopback


def _cannot_be_rebound(host: str) -> bool:
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    try:
        ip_address(name)
    except ValueError:
        return name.lower() in ("localhost", "localhost.")
    return True
