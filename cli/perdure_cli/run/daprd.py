"""Finds the daprd that runs beside a sidecar, and writes its command line."""

import os
import shutil
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path

from perdure_cli.daprd_flags import FOR_DAPRD
from perdure_cli.run.plan import AppPlan, Flags, as_arguments, namespace
from perdure_cli.run.ports import LOOPBACK, reserve_port

_SHARED = (
    *("app-id", "config", "resources-path", "max-body-size", "dapr-http-max-request-size"),
    *("log-level", "log-as-json", "dapr-graceful-shutdown-seconds"),
)
"""The flags that both the sidecar and daprd are given."""
_SERVICES = (
    ("placement-host-address", "placement-host-address", 50005),
    ("daprd-scheduler-host-address", "scheduler-host-address", 50006),
)
"""Our flag, daprd's flag, and the port on which `dapr init` runs the service."""
_SENTRY = "localhost:50001"


class Daprd:
    """The command line of one app's daprd, whose ports are on loopback and hidden from the app.

    The ports are chosen once, so that the sidecar finds daprd again after the supervisor has
    restarted it.
    """

    def __init__(self, program: str, plan: AppPlan) -> None:
        grpc_port, self._http_port, self.metrics_port = (reserve_port() for _ in range(3))
        self.sidecar_flags: Flags = {
            "daprd-grpc-address": [f"{LOOPBACK}:{grpc_port}"],
            "daprd-http-address": [f"{LOOPBACK}:{self._http_port}"],
        }
        # Other daprds are told to call this address, so it is the one to listen on.
        host = os.environ.get("DAPR_HOST_IP") or LOOPBACK
        self.environment = {**os.environ, "DAPR_HOST_IP": host}

        chosen: dict[str, object] = {
            "dapr-listen-addresses": LOOPBACK,
            "dapr-grpc-port": grpc_port,
            "dapr-http-port": self._http_port,
            "dapr-internal-grpc-listen-address": host,
            "dapr-internal-grpc-port": _port(plan, _internal_port_flag(plan)),
            "metrics-listen-address": LOOPBACK,
            "metrics-port": self.metrics_port,
            "enable-metrics": plan.flag("enable-metrics", "true"),
            "log-level": plan.flag("log-level", "info").lower().replace("warning", "warn"),
        }
        if plan.flag("enable-profiling") == "true":
            chosen["profile-port"] = _port(plan, "profile-port")
        for ours, theirs, port in _SERVICES:
            address = plan.flag(ours, "localhost").strip()
            chosen[theirs] = f"{address}:{port}" if address and ":" not in address else address
        home = dapr_home(plan.flag("runtime-path"))
        for name, default in (("resources-path", "components"), ("config", "config.yaml")):
            if not plan.paths(name) and os.path.exists(home / default):
                chosen[name] = home / default
        if plan.enables_mtls():
            chosen |= {
                "enable-mtls": "true",
                "sentry-address": plan.flag("sentry-address", _SENTRY),
            }
        if plan.flag("app-port") == "0":
            chosen["app-port"] = ""

        flags = {name: plan.flags.get(name, ()) for name in (*_SHARED, *FOR_DAPRD)}
        flags |= {name: [str(value)] for name, value in chosen.items()}
        given = {name: list(filter(None, values)) for name, values in flags.items()}
        self.command = [program, *as_arguments(given)]

    def is_ready(self) -> bool:
        """Whether it has loaded its Components. Its plain `healthz` also waits for the app."""
        connection = HTTPConnection(LOOPBACK, self._http_port, timeout=1)
        with suppress(OSError, HTTPException), closing(connection):
            connection.request("GET", "/v1.0/healthz/outbound")
            return connection.getresponse().status == 204
        return False


def dapr_home(runtime_path: str) -> Path:
    """The directory in which `dapr init` installs daprd and the default manifests."""
    base = runtime_path.strip() or os.environ.get("DAPR_RUNTIME_PATH", "").strip()
    return Path(base or os.path.expanduser("~"), ".dapr").absolute()


def installed(plan: AppPlan) -> str | None:
    return shutil.which(str(dapr_home(plan.flag("runtime-path")) / "bin" / "daprd"))


def is_needed(plan: AppPlan) -> bool:
    from perdure.manifests.app import has_work_for_daprd

    return has_work_for_daprd(plan.paths("resources-path"), plan.app_id, namespace())


def _internal_port_flag(plan: AppPlan) -> str:
    """The flag of `dapr run` is the sidecar's if it is part of a cluster, and otherwise daprd's."""
    taken = plan.flag("scheduler-host-address") or plan.flag("daprd-internal-grpc-port")
    return "daprd-internal-grpc-port" if taken else "dapr-internal-grpc-port"


def _port(plan: AppPlan, flag: str) -> str:
    port = plan.flag(flag)
    return str(reserve_port()) if port in ("", "0") else port
