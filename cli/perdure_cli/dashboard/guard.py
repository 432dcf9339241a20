"""Keeps other web sites away from the dashboard, which acts with the API token for any caller.

A site can make a browser send requests here in two ways. Under our address they are cross-origin,
and cannot carry `MARK`, since no preflight is granted. Under a name of its own that it has pointed
at this machine (DNS rebinding) they are same-origin, and only `Host` gives them away.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from perdure.transport.addresses import ip_of

MARK = "X-Perdure-Dashboard"

_POLICY = (
    *("default-src 'none'", "script-src 'self'", "style-src 'self'", "img-src 'self'"),
    *("connect-src 'self'", "base-uri 'none'", "form-action 'none'", "frame-ancestors 'none'"),
    # With these, the browser itself refuses to turn a string into markup.
    *("require-trusted-types-for 'script'", "trusted-types 'none'"),
)
RESPONSE_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
    "Cache-Control": "no-store",
}

_HOST = re.compile(r"(\[[0-9a-f:.]+\]|[a-z0-9_.-]+)(:[0-9]{1,5})?")
_OTHER_SITE = "The request came from another site. Open the dashboard in a tab of its own."


def host_name(header: str) -> str | None:
    """Without the port, which a tunnel may change."""
    match = _HOST.fullmatch(header.lower())
    return match[1] if match else None


@dataclass(frozen=True, slots=True)
class Guard:
    """Decides whether a request comes from the dashboard's own pages.

    The server asks `refusal` before it handles any request. Unknown host names are always refused.
    Another site may link to a page, but may not call the API or embed anything.
    """

    names: frozenset[str] = frozenset()
    any_ip: bool = False
    """An IP address cannot be rebound, so an exposed dashboard answers to all of them."""

    def refusal(self, headers: Mapping[str, str], *, api: bool) -> str | None:
        """Why the request is refused, if it is."""
        host = headers.get("Host", "")
        if not self._knows(host_name(host)):
            return (
                "The dashboard does not answer to this host name. Use the address that it "
                "printed, or start it with --allow-host NAME."
            )
        origin = headers.get("Origin")
        if origin is not None and origin.lower() not in (
            f"{scheme}://{host.lower()}" for scheme in ("http", "https")
        ):
            return _OTHER_SITE
        # A link in an alert or a chat may open a page. No page acts by being opened.
        opens_page = not api and headers.get("Sec-Fetch-Dest") == "document"
        if headers.get("Sec-Fetch-Site", "none") not in ("same-origin", "none") and not opens_page:
            return _OTHER_SITE
        if api and MARK not in headers:
            return f"The request lacks the header {MARK}. Scripts should call the sidecar itself."
        return None

    def _knows(self, name: str | None) -> bool:
        if name is None:
            return False
        if ip := ip_of(name):
            return ip.is_loopback or self.any_ip or name in self.names
        return name == "localhost" or name in self.names
