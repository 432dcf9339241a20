"""How refusals appear on the wire. The codes are daprd's, odd ones included: apps match on them."""

from collections.abc import Mapping
from typing import NamedTuple

from perdure_sidecar.api.grpc_codes import Code
from perdure_sidecar.core import errors


class Codes(NamedTuple):
    """The gRPC code and the HTTP status with which the servers report one kind of error."""

    task_hub: Code
    http: int
    """For the Dapr API. Its gRPC methods answer with the code that corresponds to this."""


_CODES: Mapping[type[errors.WorkflowError], Codes] = {
    errors.InvalidRequest: Codes(Code.INVALID_ARGUMENT, 400),
    errors.TooLarge: Codes(Code.RESOURCE_EXHAUSTED, 413),
    errors.Unsupported: Codes(Code.UNIMPLEMENTED, 501),
    errors.NoSuchInstance: Codes(Code.UNKNOWN, 500),
    errors.NotFound: Codes(Code.NOT_FOUND, 404),
    errors.AlreadyExists: Codes(Code.ALREADY_EXISTS, 500),
    errors.NotFinished: Codes(Code.UNKNOWN, 500),
    errors.WorkflowAccessPolicyDenied: Codes(Code.PERMISSION_DENIED, 403),
    errors.Unavailable: Codes(Code.UNAVAILABLE, 503),
    errors.WorkflowError: Codes(Code.UNKNOWN, 500),
}

_GRPC_FOR_HTTP: Mapping[int, Code] = {
    400: Code.INVALID_ARGUMENT,
    403: Code.PERMISSION_DENIED,
    404: Code.NOT_FOUND,
    413: Code.RESOURCE_EXHAUSTED,
    429: Code.RESOURCE_EXHAUSTED,
    501: Code.UNIMPLEMENTED,
    503: Code.UNAVAILABLE,
}

INTERNAL_ERROR = "The sidecar met an unexpected error. Its log has the details."
ONLY_WORKFLOWS = (
    "Perdure runs only workflows, and has no daprd to pass other calls to. To add one, run "
    "`dapr init` and give `perdure run` the flag --daprd ~/.dapr/bin/daprd, or give the sidecar "
    "--daprd-grpc-address and --daprd-http-address. On Kubernetes, install Dapr and annotate the "
    'pod perdure.io/enabled: "true".'
)


def codes_of(error: errors.WorkflowError) -> Codes:
    return next(_CODES[kind] for kind in type(error).__mro__ if kind in _CODES)


class ApiError(Exception):
    """A request that the Dapr API or the management API refuses.

    Handlers raise it with an HTTP status, Dapr's error code and a message for the caller. The HTTP
    server turns it into a JSON error, and the gRPC server into a status.
    """

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.code = code

    @property
    def grpc_code(self) -> Code:
        return _GRPC_FOR_HTTP.get(self.status, Code.INTERNAL)


def daprd_away(address: str) -> ApiError:
    return ApiError(
        503,
        "ERR_DAPRD_UNAVAILABLE",
        f"Perdure passes this call to daprd, which does not answer at {address}. Check that daprd "
        "is running, and try again.",
    )
