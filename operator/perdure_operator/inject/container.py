"""The sidecar's container, as a pod's annotations ask for it."""

from collections.abc import Callable, Sequence
from fractions import Fraction
from pathlib import PurePosixPath
from typing import Any

from perdure.memory import warning_about
from perdure.pre_stop import SECONDS_VARIABLE
from perdure.units import parse_bool, parse_duration, parse_quantity
from perdure_operator.annotations import (
    IMPORT,
    PREFIX,
    SIDECAR,
    SIDECAR_BESIDE_DAPRD,
    TOKEN_AUDIENCE,
    TRUST_ANCHORS,
)
from perdure_operator.inject import daprd, hooks, values
from perdure_operator.inject.values import Annotations, shown
from perdure_operator.settings import OperatorSettings

Object = dict[str, Any]

IDENTITY_VOLUME = "perdure-identity"
SCRATCH_VOLUME = "perdure-run"

_IDENTITY_DIR = "/var/run/secrets/perdure.io/identity"
_SCRATCH_DIR = "/var/run/perdure"
_DELIVERY_PORT = 6500
"""The Service's port, whichever one the operator itself listens on."""
_IMAGE_USER = 65532
_DEFAULT_GRACE = 5
_STARTUP_SECONDS = 600
_NO_LIMIT = 2**31 - 1
_PORTS = (
    ("http-port", "dapr-http", 3500),
    ("grpc-port", "dapr-grpc", 50001),
    ("internal-grpc-port", "dapr-internal", 50002),
    ("public-port", "dapr-public", 3501),
    ("metrics-port", "dapr-metrics", 9090),
)
"""Each port's annotation, its name in the container, and its default."""
_PORTS_BESIDE_DAPRD = (
    ("grpc-port", "dapr-grpc", 50001),
    ("internal-grpc-port", "perdure-peers", 50012),
    ("public-port", "perdure-public", 3511),
    ("metrics-port", "perdure-metrics", 9095),
    ("daprd-http-port", "daprd-http", 3510),
    ("daprd-grpc-port", "daprd-grpc", 50011),
)
_FROM_POD = {
    "NAMESPACE": "metadata.namespace",
    "POD_NAME": "metadata.name",
    "DAPR_HOST_IP": "status.podIP",
}


def literal(text: str) -> str:
    """The kubelet expands `$(NAME)` in arguments and variables, and reads `$$` as `$`."""
    return text.replace("$", "$$")


def sidecar_volumes() -> list[Object]:
    token = {"path": "token", "audience": TOKEN_AUDIENCE, "expirationSeconds": 7200}
    return [
        {"name": IDENTITY_VOLUME, "projected": {"sources": [{"serviceAccountToken": token}]}},
        {"name": SCRATCH_VOLUME, "emptyDir": {"medium": "Memory", "sizeLimit": "16Mi"}},
    ]


class SidecarPlan:
    """The sidecar container that a pod's annotations ask for, with its ports and warnings.

    `inject` builds one for each pod, and gets a `Refusal` if an annotation is invalid or conflicts
    with the pod. `apps` are the other containers that run while the sidecar does, apart from
    Dapr's own, which is `beside`. `ports` is keyed by annotation.
    """

    def __init__(
        self,
        annotations: Annotations,
        app_id: str,
        spec: Object,
        apps: Sequence[Object],
        settings: OperatorSettings,
        trust_anchors: str,
        *,
        beside: Object | None,
        imports: bool,
        drain_seconds: int | None,
    ) -> None:
        self._annotations = annotations
        self._read = annotations.read
        self._daprd = beside
        self._spec = spec
        self._settings = settings
        self.warnings: list[str] = []
        self._grace_period: int = spec.get("terminationGracePeriodSeconds", 30)
        self._drain_seconds = self._checked_drain(drain_seconds)
        self.metrics = self._read("enable-metrics", parse_bool, True)
        self.ports = self._ports(apps)
        if self._read("unix-domain-socket-path", str, None):
            raise self._annotations.refusal(
                "unix-domain-socket-path",
                "Perdure listens only on TCP, which every container of the pod can reach. Remove "
                f"the annotation, and restrict callers with {PREFIX}api-token-secret.",
            )
        health = {"httpGet": {"path": "/v1.0/healthz", "port": self.ports["public-port"]}}
        listening = {"tcpSocket": {"port": self.ports["public-port"]}}
        flags = self._flags(app_id) + [f"--{IMPORT}"] * imports
        # An import waits for Dapr's pods to go, and then takes as long as it has to.
        startup_seconds = _NO_LIMIT if imports else _STARTUP_SECONDS
        self.container: Object = {
            "name": SIDECAR_BESIDE_DAPRD if beside else SIDECAR,
            "image": self._read("sidecar-image", values.image, settings.sidecar_image),
            "imagePullPolicy": settings.sidecar_image_pull_policy,
            "args": ["sidecar", *flags],
            "env": self._environment(trust_anchors),
            "ports": self._declared_ports(),
            "volumeMounts": self._mounts(),
            "resources": self._resources(),
            "securityContext": self._security(),
            # The kubelet holds back the app until a native sidecar has passed this one.
            "startupProbe": health | _timing(0, 3, 1, startup_seconds),
            "readinessProbe": health | self._probe_timing("readiness", 1, 1, 1, 5),
            "livenessProbe": listening
            | self._probe_timing("liveness", 180, 3, 10, 5)
            # A hung sidecar would otherwise use all of a grace period that is meant for activities.
            | {"terminationGracePeriodSeconds": 10},
            "terminationMessagePolicy": "FallbackToLogsOnError",
        }
        if self._drain_seconds:
            self.container["lifecycle"] = hooks.sidecar_lifecycle(_SCRATCH_DIR)

    def _checked_drain(self, asked: int | None) -> int:
        if asked is None:
            return hooks.default_drain_seconds(self._grace_period)
        if asked and asked >= self._grace_period:
            self.warnings.append(
                f"Activities may take {asked} s to finish, and the pod is killed after "
                f"{self._grace_period} s. Raise terminationGracePeriodSeconds."
            )
        return asked

    def _ports(self, apps: Sequence[Object]) -> dict[str, int]:
        holders = {
            port.get("containerPort"): f"the container {shown(app.get('name', ''))}"
            for app in apps
            for port in app.get("ports") or ()
            if port.get("protocol", "TCP") == "TCP"
        }
        if app_port := self._read("app-port", values.whole_number(0, 65535), 0):
            holders.setdefault(app_port, f"the app ({PREFIX}app-port)")
        ports = {}
        if self._daprd:
            holders |= dict.fromkeys(daprd.kept_ports(self._daprd), "daprd")
            holders[daprd.HTTP_PORT] = "Dapr's HTTP API"
            ports["http-port"] = daprd.HTTP_PORT
        for annotation, _, default in _PORTS_BESIDE_DAPRD if self._daprd else _PORTS:
            port = self._read(annotation, values.port, default)
            if annotation == "metrics-port" and not self.metrics:
                continue
            if port in holders:
                raise self._annotations.refusal(
                    annotation,
                    f"the sidecar's port {port} is also used by {holders[port]}. Set this "
                    "annotation to a port that is free in the pod.",
                )
            holders[port] = self._annotations.full_name(annotation)
            ports[annotation] = port
        return ports

    def _declared_ports(self) -> list[Object]:
        table = _PORTS + _PORTS_BESIDE_DAPRD if self._daprd else _PORTS
        names = {annotation: name for annotation, name, _ in table}
        return [
            {"name": names[annotation], "containerPort": port}
            for annotation, port in self.ports.items()
            if not annotation.startswith("daprd-")
        ]

    def _flags(self, app_id: str) -> list[str]:
        read, settings = self._read, self._settings
        hosts = read("sidecar-listen-addresses", values.addresses, None)
        flags = {
            "mode": "kubernetes",
            "app-id": app_id,
            "control-plane-address": f"perdure-operator.{settings.namespace}.svc:{_DELIVERY_PORT}",
            "config": read("config", values.object_name, None),
            "scheduler-host-address": settings.scheduler_host_address,
            "dapr-http-port": self.ports["http-port"],
            "dapr-grpc-port": self.ports["grpc-port"],
            "dapr-listen-addresses": ",".join(hosts) if hosts else None,
            "dapr-internal-grpc-port": self.ports["internal-grpc-port"],
            "dapr-public-port": self.ports["public-port"],
            "dapr-public-listen-address": "0.0.0.0",
            "enable-metrics": str(self.metrics).lower(),
            "metrics-port": self.ports.get("metrics-port"),
            "metrics-listen-address": "0.0.0.0" if self.metrics else None,
            "max-body-size": read("max-body-size", parse_quantity, None),
            "dapr-http-max-request-size": read(
                "http-max-request-size", values.whole_number(-1), None
            ),
            "log-level": read("log-level", values.log_level, "info"),
            "log-as-json": str(read("log-as-json", parse_bool, False)).lower(),
            **self._shutdown(),
        }
        if self._daprd:
            for api in ("grpc", "http"):
                flags[f"daprd-{api}-address"] = f"{daprd.HOST}:{self.ports[f'daprd-{api}-port']}"
        # Joined by `=`, a value cannot be taken for a flag.
        return [literal(f"--{name}={value}") for name, value in flags.items() if value is not None]

    def _shutdown(self) -> dict[str, object]:
        grace = self._read("graceful-shutdown-seconds", values.whole_number(-1), -1)
        block = self._read("block-shutdown-duration", parse_duration, 0.0)
        needed = max(block, 0) + (_DEFAULT_GRACE if grace < 0 else grace)
        allowed = self._grace_period
        self.stop_seconds: float = min(needed, allowed) if grace else allowed  # 0 is no limit.
        if needed > allowed:
            self.warnings.append(
                f"The sidecar may take {needed:g} s to stop, and is killed after {allowed} s. "
                "Raise terminationGracePeriodSeconds."
            )
        return {
            "dapr-graceful-shutdown-seconds": grace,
            "dapr-block-shutdown-duration": self._read("block-shutdown-duration", str, None),
        }

    def _environment(self, trust_anchors: str) -> list[Object]:
        variables: dict[str, Object] = {
            name: {"valueFrom": {"fieldRef": {"fieldPath": path}}}
            for name, path in _FROM_POD.items()
        }
        variables[TRUST_ANCHORS] = {"value": trust_anchors}
        if self._drain_seconds:
            variables[SECONDS_VARIABLE] = {"value": str(self._drain_seconds)}
        if secret := self._read("api-token-secret", values.object_name, None):
            variables["DAPR_API_TOKEN"] = _from_secret(secret, "token")
        plain = self._read("env", values.variables, ())
        hidden = self._read("env-from-secret", values.secret_variables, ())
        added = [("env", name, {"value": literal(value)}) for name, value in plain]
        added += [("env-from-secret", name, _from_secret(*source)) for name, *source in hidden]
        if added:
            variables["DAPR_ENV_KEYS"] = {"value": " ".join(name for _, name, _ in added)}
        for annotation, name, source in added:
            if name in variables:
                raise self._annotations.refusal(
                    annotation,
                    f"{shown(name)} is already set, by Perdure or by an annotation. Remove it.",
                )
            variables[name] = source
        # Perdure must be no easier to call than daprd, however that was given its token.
        for variable in (self._daprd or {}).get("env") or ():
            if variable.get("name") == "DAPR_API_TOKEN":
                variables["DAPR_API_TOKEN"] = variable
        variables.setdefault("TMPDIR", {"value": _SCRATCH_DIR})  # The root is read-only.
        return [{"name": name, **source} for name, source in variables.items()]

    def _mounts(self) -> list[Object]:
        volumes = [volume.get("name") for volume in self._spec.get("volumes") or ()]
        mounts = {
            _IDENTITY_DIR: {"name": IDENTITY_VOLUME, "readOnly": True},
            _SCRATCH_DIR: {"name": SCRATCH_VOLUME, "readOnly": False},
        }
        for annotation, read_only in (("volume-mounts", True), ("volume-mounts-rw", False)):
            for volume, path in self._read(annotation, values.mounts, ()):
                if volume not in volumes:
                    raise self._annotations.refusal(
                        annotation,
                        f"the pod has no volume {shown(volume)}. Add it to spec.volumes, or "
                        "correct the name.",
                    )
                if path in mounts or _nested(path, _IDENTITY_DIR) or _nested(path, _SCRATCH_DIR):
                    raise self._annotations.refusal(
                        annotation,
                        f"{shown(path)} overlaps another of the sidecar's mounts. Choose a path "
                        "of its own, such as one under /mnt.",
                    )
                mounts[path] = {"name": volume, "readOnly": read_only}
        return [{"mountPath": path, **mount} for path, mount in mounts.items()]

    def _resources(self) -> Object:
        parsers: dict[str, Callable[[str], Fraction | int]]
        parsers = {"cpu": values.cores, "memory": values.memory}
        resources: Object = {}
        for resource, parse in parsers.items():
            names = {kind: f"sidecar-{resource}-{kind}" for kind in ("request", "limit")}
            request, limit = (self._read(name, parse, None) for name in names.values())
            if request is not None and limit is not None and request > limit:
                raise self._annotations.refusal(
                    names["request"],
                    f"it is more than {self._annotations.full_name(names['limit'])}. Lower it, or "
                    "raise the limit.",
                )
            texts = {kind: self._read(name, str, None) for kind, name in names.items()}
            if request is None and (default := self._default_request(resource)):
                is_too_much = limit is not None and parse(default) > limit
                texts["request"] = texts["limit"] if is_too_much else default
            for kind, text in texts.items():
                if text:
                    resources.setdefault(f"{kind}s", {})[resource] = text
        if too_small := warning_about(self._read("sidecar-memory-limit", values.memory, 0)):
            self.warnings.append(too_small)
        return resources

    def _default_request(self, resource: str) -> str | None:
        """Kubernetes refuses a pod whose containers together ask for more than the pod does."""
        of_pod = self._spec.get("resources") or {}
        if any(resource in (of_pod.get(kind) or {}) for kind in ("requests", "limits")):
            return None
        return self._settings.sidecar_requests.get(resource)

    def _security(self) -> Object:
        of_pod = self._spec.get("securityContext") or {}
        context: Object = {
            "runAsNonRoot": True,
            "readOnlyRootFilesystem": True,
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
        }
        # Any other user of the pod's is kept, as its volumes and its cluster may insist on it.
        if of_pod.get("runAsUser") == 0:
            context["runAsUser"] = _IMAGE_USER
        kinds = values.one_of("RuntimeDefault", "Localhost", "Unconfined")
        kind = self._read("sidecar-seccomp-profile-type", kinds, None)
        has_own_profile = (of_pod.get("seccompProfile") or {}).get("type") == "Localhost"
        if has_own_profile and kind in (None, "Localhost"):
            return context
        if kind == "Localhost":
            raise self._annotations.refusal(
                "sidecar-seccomp-profile-type",
                "Localhost needs a profile. Name one in the pod's securityContext.seccompProfile.",
            )
        return context | {"seccompProfile": {"type": kind or "RuntimeDefault"}}

    def _probe_timing(
        self, probe: str, delay: int, timeout: int, period: int, threshold: int
    ) -> Object:
        def read(name: str, default: int, lowest: int = 1) -> int:
            return self._read(f"sidecar-{probe}-probe-{name}", values.whole_number(lowest), default)

        return _timing(
            read("delay-seconds", delay, lowest=0),
            read("timeout-seconds", timeout),
            read("period-seconds", period),
            read("threshold", threshold),
        )


def _timing(delay: int, timeout: int, period: int, threshold: int) -> Object:
    return {
        "initialDelaySeconds": delay,
        "timeoutSeconds": timeout,
        "periodSeconds": period,
        "failureThreshold": threshold,
    }


def _from_secret(secret: str, key: str) -> Object:
    return {"valueFrom": {"secretKeyRef": {"name": secret, "key": key}}}


def _nested(one: str, other: str) -> bool:
    return PurePosixPath(one).is_relative_to(other) or PurePosixPath(other).is_relative_to(one)
