"""`perdure validate`."""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from perdure.logs import printable
from perdure.units import format_duration

if TYPE_CHECKING:
    from perdure.manifests import Component, Configuration, WorkflowAccessPolicy
    from perdure.manifests.schema.workflow import WorkflowSpec


def validate(
    files: Annotated[
        list[Path],
        typer.Argument(
            metavar="FILE...", readable=False, help="Manifest files, or directories of them."
        ),
    ],
    beside_daprd: Annotated[
        bool,
        typer.Option("--beside-daprd", help="A daprd will serve everything but workflows."),
    ] = False,
) -> None:
    """Check manifest files offline, and show the resulting settings."""
    from perdure.manifests import Configuration, ManifestError, WorkflowAccessPolicy
    from perdure.manifests.offline import survey

    try:
        result = survey(files, os.environ, beside_daprd)
    except ManifestError as error:
        print(error, file=sys.stderr)
        raise typer.Exit(1) from None

    for file, resource in result.understood:
        if isinstance(resource, Configuration):
            kind, lines = "Configuration", _configuration_lines(resource)
        elif isinstance(resource, WorkflowAccessPolicy):
            kind, lines = "WorkflowAccessPolicy", _access_lines(resource)
        else:
            kind, lines = "Component", _store_lines(resource)
        print(printable(f"{file}: {kind} {resource.metadata.name}".rstrip()))
        for line in lines:
            print(f"  {printable(line)}")
    for note in result.notes:
        print(note)
    for warning in result.warnings:
        print(f"Warning: {warning}")
    print("No problems found.", flush=True)


def _configuration_lines(configuration: "Configuration") -> Iterator[str]:
    from perdure.manifests.schema.configuration import FAST_PATH, FAST_PATH_WITH_LIMITS
    from perdure.metrics import DEFAULT_LATENCY_BUCKETS

    flow, metrics, spec = configuration.workflow, configuration.metrics, configuration.spec
    yield f"features: {', '.join(sorted(configuration.enabled_features())) or 'none'}"
    if configuration.enabled(FAST_PATH) and not configuration.fast_path:
        yield f"fast path: off under global or per-name limits without {FAST_PATH_WITH_LIMITS}"
    yield "workflow limits: " + _limits(
        flow.max_concurrent_workflows, flow.global_max_concurrent_workflows, flow.workflow_limits
    )
    yield "activity limits: " + _limits(
        flow.max_concurrent_activities, flow.global_max_concurrent_activities, flow.activity_limits
    )
    yield from _policy_lines(spec.workflow)
    kept = [f"{status} {format_duration(seconds)}" for status, seconds in flow.retention.items()]
    yield f"retention: {', '.join(kept) or 'for ever'}"
    if "history_size" in spec.workflow.model_fields_set:
        yield f"history size: suggest at {flow.suggest_ratio:g}, warn at {flow.warn_ratio:g}"
    if offload := configuration.offload:
        yield (
            f"offload: {offload.threshold} bytes or more to {offload.component}, "
            f"under {offload.key_prefix}/"
        )
        if offload.crypto:
            yield "offload key: {1} of {0}".format(*offload.crypto)
        every, grace = map(format_duration, (offload.sweep_interval, offload.grace_period))
        sweeps = f"every {every}, after {grace}"
        yield f"sweeper: {sweeps if offload.sweeper_enabled else 'off'}"
    if not metrics.enabled:
        yield "metrics: off"
    if metrics.latency_buckets != DEFAULT_LATENCY_BUCKETS:
        yield f"latency buckets (ms): {_numbers(metrics.latency_buckets)}"
    if metrics.workflow_buckets != metrics.latency_buckets:
        yield f"execution latency buckets (ms): {_numbers(metrics.workflow_buckets)}"
    restrictions = {
        "APIs allowed": [f"{r.name} {r.version} over {r.protocol}" for r in spec.api.allowed],
        "APIs denied": [f"{r.name} {r.version} over {r.protocol}" for r in spec.api.denied],
        "component types denied": spec.components.deny,
        "secret stores scoped": [scope.store_name for scope in spec.secrets.scopes],
        "metrics relabelled": [rule.name for rule in spec.metrics.rules or spec.metric.rules],
    }
    yield from (f"{what}: {', '.join(names)}" for what, names in restrictions.items() if names)


def _policy_lines(written: "WorkflowSpec") -> Iterator[str]:
    from perdure.manifests.schema.workflow import settings_in_words

    if "on_replay_error" in written.model_fields_set:
        yield f"on a replay error: {written.on_replay_error}"
    for policy in written.activity_policies:
        yield f"activities named {policy.name}: {settings_in_words(policy)}"
    for entry in written.workflow_policies:
        yield f"workflows named {entry.name}: {settings_in_words(entry)}"
    if written.activities_per_worker:
        yield f"activities per worker: {written.activities_per_worker}"


def _access_lines(policy: "WorkflowAccessPolicy") -> Iterator[str]:
    namespace = policy.metadata.namespace
    apps = ", ".join(policy.scopes) or "all apps"
    yield f"protects: {apps}" + (f" in the namespace {namespace}" if namespace else "")
    for rule in policy.spec.rules:
        callers = ", ".join(caller.app_id for caller in rule.callers)
        for what, entry in (
            *((f"{', '.join(each.operations)} workflows", each) for each in rule.workflows),
            *(("schedule activities", each) for each in rule.activities),
        ):
            events = ", ".join(f"{e.event_type} {e.name} in {e.app_id}" for e in entry.requires)
            yield f"{callers} may {what} named {entry.name}" + (events and f", after {events}")
    if not policy.spec.rules:
        yield "no other app may call"


def _limits(per_sidecar: int | None, overall: int | None, by_name: Mapping[str, int]) -> str:
    limits = [(per_sidecar, "per sidecar"), (overall, "across replicas")]
    limits += [(limit, f"for {name}") for name, limit in sorted(by_name.items())]
    return ", ".join(f"{limit} {scope}" for limit, scope in limits if limit) or "none"


def _numbers(values: Sequence[float]) -> str:
    return ", ".join(f"{value:.12g}" for value in values)


def _store_lines(component: "Component") -> Iterator[str]:
    from perdure.manifests.checks.resolving import describe

    info = describe(component)
    yield f"workflow state store: {info.type} {info.version}"
    namespace = component.metadata.namespace
    apps = ", ".join(component.scopes) or "all"
    yield f"apps: {apps}" + (f" in the namespace {namespace}" if namespace else "")
    # Names only: any value may hold a password.
    settings = []
    for item in component.spec.metadata:
        if item.secret_key_ref:
            settings.append(f"{item.name} (secret {item.secret_key_ref.name})")
        elif item.value:
            settings.append(item.name)
        else:
            settings.append(f"{item.name} ({f'${item.env_ref}' if item.env_ref else 'empty'})")
    yield f"settings: {', '.join(sorted(settings))}"
