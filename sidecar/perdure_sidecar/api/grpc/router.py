"""The way from a call's path and token to its method."""

from collections.abc import Callable, Mapping

from perdure_sidecar.api.access import BAD_TOKEN, Access
from perdure_sidecar.api.errors import ONLY_WORKFLOWS
from perdure_sidecar.api.grpc.methods import Method, refusing
from perdure_sidecar.api.grpc_codes import Code

TASK_HUB = "/TaskHubSidecarService/"

_UNAUTHENTICATED = refusing(Code.UNAUTHENTICATED, BAD_TOKEN)


class Router:
    """Finds the method for each call. Both servers ask it before they read the request.

    A call with a wrong token or an unknown path gets a method that refuses it.
    """

    def __init__(
        self,
        methods: Mapping[str, Method],
        access: Access,
        relay: Callable[[str], Method] | None = None,
    ) -> None:
        """`relay` gives the method for a path that is not Perdure's."""
        self._methods = methods
        self._access = access
        self._relay = relay
        self.needs_token = bool(access.token)

    def find(self, path: str, token: str) -> Method:
        if self.needs_token and not self._access.accepts(token):
            return _UNAUTHENTICATED
        if method := self._methods.get(path):
            return method
        if path.startswith(TASK_HUB):  # daprd would answer from workflows of its own.
            advice = "Perdure does not have this workflow call."
        elif self._relay:
            return self._relay(path)
        else:
            advice = ONLY_WORKFLOWS
        return refusing(Code.UNIMPLEMENTED, f"{path[:200]} is not served. {advice}")
