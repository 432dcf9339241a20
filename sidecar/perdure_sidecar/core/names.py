"""Which names a request may use."""

from perdure.workflow import SUGGESTION_EVENT
from perdure_sidecar.core.errors import InvalidRequest, Unsupported
from perdure_sidecar.core.limits import MAX_APP_ID_BYTES, check_length
from perdure_sidecar.core.policy import Policy
from perdure_sidecar.core.records import MAX_NAME_BYTES

DAPRD_PREFIX = "dapr.internal."


def check_instance(instance_id: str, name: str) -> None:
    check_name("instance ID", instance_id)
    check_name("workflow name", name)
    if name.startswith(DAPRD_PREFIX):
        raise Unsupported(
            f"Workflows whose names begin with {DAPRD_PREFIX!r} run inside daprd itself, so no "
            "worker has their code and Perdure cannot run them. For an MCPServer, call the server "
            "from an activity instead."
        )


def check_event(name: str) -> None:
    check_name("event name", name)
    if name.casefold() == SUGGESTION_EVENT:
        raise InvalidRequest(f"The event name {SUGGESTION_EVENT!r} is reserved. Choose another.")


def check_name(what: str, value: str) -> None:
    if not value:
        raise InvalidRequest(f"The {what} is empty. Give one.")
    check_length(what, value)


def check_target(policy: Policy, app_id: str, namespace: str) -> None:
    if namespace and namespace != policy.namespace:
        check_length("namespace", namespace)
        raise Unsupported(
            f"Workflows cannot call from namespace {policy.namespace!r} into {namespace!r}. "
            "Run both apps in one namespace."
        )
    if app_id and app_id != policy.app_id and not is_plain(app_id, MAX_APP_ID_BYTES):
        check_length("app ID", app_id)
        raise InvalidRequest(
            f"No app can have the ID {app_id[:80]!r}. Use only letters, digits, '-' and '_', and "
            f"at most {MAX_APP_ID_BYTES} bytes."
        )


def can_exist(app_id: str, instance_id: str) -> bool:
    return len(instance_id.encode()) <= MAX_NAME_BYTES and is_plain(app_id, MAX_APP_ID_BYTES)


def is_plain(name: str, most_bytes: int) -> bool:
    fits = len(name.encode()) <= most_bytes
    return fits and all(each.isalpha() or each.isdecimal() or each in "-_" for each in name)
