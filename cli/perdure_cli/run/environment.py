"""The variables through which an app finds its sidecar."""

from collections.abc import Mapping
from typing import Any

from perdure_cli.run.plan import AppPlan

# SDKs prefer these to the port variables.
_STALE_VARIABLES = (
    *("DAPR_GRPC_ENDPOINT", "DAPR_HTTP_ENDPOINT", "DAPR_RUNTIME_HOST", "DAPR_HOST"),
    *("DAPR_SIDECAR_IP", "DAPR_METRICS_PORT"),
)


def environment(
    inherited: Mapping[str, str], plan: AppPlan, sidecar: Mapping[str, Any]
) -> dict[str, str]:
    """`sidecar` is what the sidecar announced when it became ready."""
    variables = {name: value for name, value in inherited.items() if name not in _STALE_VARIABLES}
    variables["APP_ID"] = sidecar["app_id"]
    for kind in ("grpc", "http", "metrics"):
        if port := sidecar.get(f"{kind}_port"):
            variables[f"DAPR_{kind.upper()}_PORT"] = str(port)
    hosts = sidecar["hosts"]
    if hosts and {"127.0.0.1", "localhost", "0.0.0.0", "::"}.isdisjoint(hosts):
        host = f"[{hosts[0]}]" if ":" in hosts[0] else hosts[0]
        variables["DAPR_GRPC_ENDPOINT"] = f"{host}:{sidecar['grpc_port']}"
        variables["DAPR_HTTP_ENDPOINT"] = f"http://{host}:{sidecar['http_port']}"

    if plan.flag("app-port") not in ("", "0"):
        variables["APP_PORT"] = plan.flag("app-port")
    if address := plan.flag("app-channel-address"):
        variables["APP_CHANNEL_ADDRESS"] = address
    protocol = plan.flag("app-protocol").lower() or variables.get("APP_PROTOCOL", "http")
    secure = plan.flag("app-ssl") == "true" and protocol in ("http", "grpc")
    variables["APP_PROTOCOL"] = f"{protocol}s" if secure else protocol
    return variables | dict(plan.env)
