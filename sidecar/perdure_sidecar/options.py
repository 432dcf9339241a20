"""What a sidecar process is told, and the runtime's settings that follow from it."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from perdure.clock import Clock
from perdure.manifests import Configuration
from perdure.manifests.schema.configuration import FAST_PATH, HISTORY_SIGNING
from perdure.manifests.schema.workflow import ActivityPolicySpec, WorkflowPolicySpec
from perdure.memory import share_under
from perdure.transport import Identity
from perdure.units import parse_duration
from perdure_sidecar import tracing
from perdure_sidecar.api.listeners import Endpoint
from perdure_sidecar.api.relay.daprd import DaprdAddresses
from perdure_sidecar.core.policy import (
    ActivityPolicy,
    MaxRunning,
    Offload,
    Policy,
    Rate,
    WorkflowPolicy,
)
from perdure_sidecar.core.records import Status
from perdure_sidecar.runtime.settings import CACHE_BYTES, Limit, Periods, Settings

if TYPE_CHECKING:
    from perdure.transport.tls import TlsFiles
    from perdure_sidecar.signing.signer import Signer

log = logging.getLogger(__name__)

FAST_PATH_DISABLED = (
    "WorkflowsFastPath is enabled but scheduler-enforced workflow concurrency limits are "
    "configured; disabling the fast path so the limits are enforced"
)


class BadOption(Exception):
    """A flag or environment variable has a value with which the sidecar cannot start.

    The message names it and gives the remedy. `perdure sidecar` prints the message and exits.
    """


@dataclass(frozen=True, slots=True, kw_only=True)
class ClusterOptions:
    """How a sidecar that is one of several replicas reaches the schedulers and its peers.

    The command line builds it, and `join_cluster` uses it.
    """

    schedulers: tuple[str, ...]
    port: int
    listen_host: str
    host_ip: str
    """Where the other sidecars reach this one, if that is not where it listens."""
    tls: "TlsFiles | None"
    insecure: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class PodOptions:
    """How a sidecar in Kubernetes reaches the operator and proves which pod it is in.

    The command line builds it, and `OperatorLink` uses it.
    """

    operator: str
    """HOST:PORT. The operator's certificate has to be valid for the host."""
    configuration: str
    """A name, or empty for none."""
    token_file: Path
    tls: "TlsFiles"
    """Where the sidecar writes its key and the certificates that it is given."""
    import_from_dapr: bool = False
    """Whether to import daprd's workflows before the first turn."""
    drain_seconds: float = 0
    """How long the pod's preStop hooks wait for running activities. With 0, it has no hooks."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Options:
    """Everything that the command line tells one sidecar process.

    `perdure sidecar` builds it from its flags and passes it to `serve`. It does not change while
    the process runs.
    """

    app_id: str
    namespace: str
    grpc: Endpoint
    http: Endpoint
    public: Endpoint | None
    metrics: Endpoint | None
    config_files: tuple[Path, ...]
    resource_paths: tuple[Path, ...]
    data_dir: Path
    max_body_size: int
    shutdown_block: float
    """Seconds to go on as usual after a stop signal."""
    shutdown_grace: float
    """Seconds from the end of the block to the end of the process."""
    cluster: ClusterOptions | None
    """None for a sidecar that runs its own scheduler."""
    memory_limit: int = 0
    """The bytes that the process may use, or 0 for no limit."""
    cache_size: int | None = None
    """None to follow the memory limit."""
    pod: PodOptions | None = None
    """None in standalone mode."""
    daprd: DaprdAddresses | None = None
    """None for a sidecar that refuses calls to Dapr's other building blocks."""
    grpc_server: str = "native"
    """Which server takes the apps' gRPC calls: native or grpcio."""
    skip_time: bool = False
    tls: "TlsFiles | None" = None
    """The sidecar's certificate, which also signs history."""
    retired_ca: Path | None = None
    """Earlier CAs, which still verify the history that was signed under them."""


def settings_for(
    options: Options, configuration: Configuration, environ: Mapping[str, str]
) -> Settings:
    if options.cluster and configuration.spec.mtls.enabled and not options.cluster.tls:
        raise BadOption(
            "The Configuration enables spec.mtls, and this sidecar has no certificate. Give "
            "--tls-cert, --tls-key and --tls-ca."
        )
    policy = policy_for(options.app_id, options.namespace, configuration, environ)
    share = share_under(options.memory_limit)
    settings = Settings(
        policy=replace(policy, max_body_size=options.max_body_size),
        fast_path=configuration.enabled(FAST_PATH),
        periods=_periods(environ),
        memory_share=share,
        cache_bytes=options.cache_size or int(CACHE_BYTES * share),
        latency_buckets=configuration.metrics.latency_buckets,
        execution_buckets=configuration.metrics.workflow_buckets,
    )
    return with_workflow_settings(settings, configuration)


def signer_for(options: Options, configuration: Configuration, clock: Clock) -> "Signer | None":
    if not configuration.enabled(HISTORY_SIGNING):
        return None
    identity = Identity(options.namespace, options.app_id)
    return load_signer(options.tls, options.retired_ca, identity, clock)


def load_signer(
    files: "TlsFiles | None", retired_ca: Path | None, identity: Identity, clock: Clock
) -> "Signer":
    if files is None:
        raise BadOption(
            f"The Configuration enables {HISTORY_SIGNING}, and there is no certificate to sign "
            "with. Give --tls-cert, --tls-key and --tls-ca."
        )
    from perdure.transport.tls import BadCertificate  # These load `cryptography`.
    from perdure_sidecar.signing.signer import Signer

    try:
        return Signer(files, retired_ca, identity, clock)
    except BadCertificate as error:
        raise BadOption(str(error)) from None


def policy_for(
    app_id: str, namespace: str, configuration: Configuration, environ: Mapping[str, str]
) -> Policy:
    return Policy(
        app_id,
        namespace,
        retention=_retention(configuration.workflow.retention),
        workflow_policies=_workflow_policies(configuration),
        trace_sampling=tracing.sampling(configuration, environ),
        offload=_offload(configuration),
    )


def with_workflow_settings(settings: Settings, configuration: Configuration) -> Settings:
    """The part of the settings that can change while a sidecar runs."""
    if settings.fast_path and not configuration.fast_path:
        log.warning(FAST_PATH_DISABLED)
    flow, written = configuration.workflow, configuration.spec.workflow
    return replace(
        settings,
        policy=replace(
            settings.policy,
            retention=_retention(flow.retention),
            suggest_ratio=flow.suggest_ratio,
            warn_ratio=flow.warn_ratio,
            on_replay_error=written.on_replay_error,
            activity_policies=_activity_policies(configuration),
            workflow_policies=_workflow_policies(configuration),
            activities_per_worker=written.activities_per_worker,
        ),
        fast_path=configuration.fast_path,
        allow_unsigned=written.allow_unsigned_state,
        workflow_limit=Limit(flow.max_concurrent_workflows),
        activity_limit=Limit(flow.max_concurrent_activities),
        global_workflow_limit=Limit(flow.global_max_concurrent_workflows, flow.workflow_limits),
        global_activity_limit=Limit(flow.global_max_concurrent_activities, flow.activity_limits),
    )


def api_token(environ: Mapping[str, str]) -> str:
    token = environ.get("DAPR_API_TOKEN", "")
    if token != token.strip() or not (token.isascii() and token.isprintable()):
        raise BadOption(
            "DAPR_API_TOKEN holds a character that a header cannot carry, so no call could match "
            "it. Use printable ASCII, with no space or line break at either end."
        )
    return token


def _retention(kept: Mapping[str, float]) -> dict[Status, float]:
    return {Status[name.upper()]: seconds for name, seconds in kept.items()}


def _activity_policies(configuration: Configuration) -> tuple[ActivityPolicy, ...]:
    return tuple(
        ActivityPolicy(
            entry.name,
            timeout=parse_duration(entry.timeout) if entry.timeout else None,
            max_deliveries=entry.max_deliveries,
            on_missing=entry.on_missing,
            rate_limit=_rate(entry),
            priority=entry.priority,
        )
        for entry in configuration.spec.workflow.activity_policies
    )


def _workflow_policies(configuration: Configuration) -> tuple[WorkflowPolicy, ...]:
    return tuple(
        WorkflowPolicy(
            entry.name,
            priority=entry.priority,
            rate_limit=_rate(entry),
            max_running=MaxRunning(entry.name, entry.max_running) if entry.max_running else None,
            id_reuse=entry.id_reuse,
            timeout=parse_duration(entry.timeout) if entry.timeout else None,
            retention=_retention(entry.retention.seconds()) if entry.retention else None,
        )
        for entry in configuration.spec.workflow.workflow_policies
    )


def _rate(entry: ActivityPolicySpec | WorkflowPolicySpec) -> Rate | None:
    rate = entry.rate_limit
    return Rate(entry.name, rate.count, parse_duration(rate.per)) if rate else None


def _offload(configuration: Configuration) -> Offload | None:
    if (asked := configuration.offload) is None:
        return None
    return Offload(
        asked.component,
        asked.threshold,
        asked.key_prefix,
        asked.crypto,
        asked.max_dispatch_size if asked.max_dispatch_size_is_set else None,
        asked.sweep_interval if asked.sweeper_enabled else None,
        asked.grace_period,
    )


def _periods(environ: Mapping[str, str]) -> Periods:
    overrides = {}
    for name in Periods.names():
        variable = f"DAPR_WORKFLOW_{name.upper()}"
        if text := environ.get(variable):
            try:
                overrides[name] = parse_duration(text)
            except ValueError as error:
                raise BadOption(f"{variable}: {error}") from None
            if overrides[name] <= 0:
                raise BadOption(f"{variable} is {text!r}. Give a duration above zero, or unset it.")
    return Periods(**overrides)
