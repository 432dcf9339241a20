"""Who may call (the API token), and what (the Configuration's `spec.api`)."""

import hmac
from dataclasses import dataclass, field

from perdure.manifests import ApiSpec

TOKEN_HEADER = "dapr-api-token"
BAD_TOKEN = (
    f"invalid api token: send the sidecar's DAPR_API_TOKEN as {TOKEN_HEADER!r}. "
    "SDKs do so when the app has the same variable."
)
NOT_ALLOWED = (
    "requested endpoint is not available: spec.api in the sidecar's Configuration rules it out."
)


@dataclass(frozen=True, slots=True)
class Access:
    """The API token and the `spec.api` rules that the HTTP and gRPC servers enforce.

    Tokens are compared in constant time, and the token never appears in a `repr`.
    """

    rules: ApiSpec
    token: str = field(repr=False)
    """Empty lets everybody in."""

    def accepts(self, presented: str) -> bool:
        return not self.token or hmac.compare_digest(_bytes(presented), _bytes(self.token))


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
