"""Who is at the other end of a link, and how a certificate says so."""

import hashlib
import re
from dataclasses import dataclass
from typing import Self
from urllib.parse import quote, unquote

_URI = re.compile(r"spiffe://[^/]+/ns/([^/]+)/([^/]+)")
_PLAIN_LABEL = re.compile(r"(?!x--)[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?")


@dataclass(frozen=True, slots=True, order=True)
class Identity:
    """An app in a namespace, or the scheduler, as a certificate names it.

    With TLS, a handler is given its caller's verified identity, and a client states the one that it
    expects of the server.
    """

    namespace: str
    app_id: str

    def __str__(self) -> str:
        return "the scheduler" if self == SCHEDULER else f"{self.namespace}/{self.app_id}"

    @classmethod
    def from_uri(cls, uri: str) -> Self | None:
        match = _URI.fullmatch(uri)
        return cls(unquote(match[1]), unquote(match[2])) if match else None

    def uri(self, trust_domain: str) -> str:
        namespace, app_id = quote(self.namespace, safe=""), quote(self.app_id, safe="")
        return f"spiffe://{trust_domain}/ns/{namespace}/{app_id}"

    @property
    def dns_name(self) -> str:
        """What a client checks in a server's certificate. No two identities share one."""
        if self == SCHEDULER:
            return "scheduler.perdure.internal"
        return f"{_label(self.app_id)}.{_label(self.namespace)}.perdure.internal"


SCHEDULER = Identity("perdure.system", "scheduler")
"""A Kubernetes namespace has no dot in its name, so no pod can be issued this identity."""


def _label(name: str) -> str:
    # DNS ignores case and gives dots a meaning, so other names are spelled as a digest.
    if _PLAIN_LABEL.fullmatch(name):
        return name
    return "x--" + hashlib.sha256(name.encode()).hexdigest()[:40]
