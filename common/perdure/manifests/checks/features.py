"""Merges Configurations, and refuses the features that Perdure does not support."""

from collections.abc import Sequence
from functools import reduce

from pydantic.alias_generators import to_camel

from perdure.manifests.checks.models import check
from perdure.manifests.problems import Findings, dotted, shortened
from perdure.manifests.schema.configuration import (
    HISTORY_SIGNING,
    PAYLOAD_OFFLOAD,
    WORKFLOW_GATES,
    Configuration,
)
from perdure.manifests.schema.workflow import ActivityPolicySpec, WorkflowPolicySpec
from perdure.manifests.source import annotation, kinds
from perdure.manifests.source.documents import Document

_OFFLOAD = ("spec", "workflow", "payloadOffload")
_HANDLERS = ("spec", "httpPipeline", "handlers")
_ADMITS_EVERYONE = ("oauth2clientcredentials", "ratelimit", "routeralias", "sentinel", "uppercase")
"""The types of HTTP middleware that do not decide who may call."""


def configure(
    documents: Sequence[Document], findings: Findings, *, beside_daprd: bool = False
) -> Configuration:
    """Overlays the documents in order. If they have problems, the result is the default."""
    if not documents:
        return Configuration()
    for document in documents:
        kinds.check_header(document, kinds.CONFIGURATION, findings)
    documents = [layer for each in documents for layer in annotation.with_overlay(each, findings)]
    parsed = [check(Configuration, document, findings) for document in documents]
    whole = reduce(Document.overlaid, documents)
    _check_gates(whole, findings)
    _check_limits(whole, findings)
    configuration = check(Configuration, whole, findings) if all(parsed) else None
    if not beside_daprd:
        _refuse_middleware(whole, findings)
    elif configuration:
        _check_middleware_of_daprd(configuration, whole, findings)
    if configuration and not all(
        configuration.api.allows("workflows", version, "grpc")
        for version in ("v1alpha1", "v1beta1")
    ):
        findings.warn(
            whole.at("spec", "api"),
            "as in Dapr, spec.api does not cover the task hub service that the workflow SDKs "
            "call. Set DAPR_API_TOKEN to restrict it",
        )
    if configuration:
        _check_policies(configuration, whole, findings)
        _check_signing(configuration, whole, findings)
    if configuration and not _check_offload(configuration, whole, findings):
        return Configuration()
    return configuration or Configuration()


def _check_gates(document: Document, findings: Findings) -> None:
    last = {document.text(*item, "name"): item for item in document.items("spec", "features")}
    for name, item in last.items():
        written = document.text(*item, "enabled")
        if name not in WORKFLOW_GATES:
            findings.ignored_keys.append(f"feature {shortened(name)}")
        elif not written:
            findings.warn(document.at(*item), f"{name} is off, since it lacks 'enabled: true'")


def _refuse_middleware(document: Document, findings: Findings) -> None:
    if document.items(*_HANDLERS):
        findings.refuse(
            document.at(*_HANDLERS),
            "Perdure runs no middleware, so spec.httpPipeline would not guard its HTTP API",
            "Remove the handlers, and use DAPR_API_TOKEN or spec.api to restrict the API.",
        )


def _check_middleware_of_daprd(
    configuration: Configuration, document: Document, findings: Findings
) -> None:
    """daprd runs the middleware, but never sees the HTTP calls that Perdure answers itself."""
    own = [*(("workflows", each) for each in ("v1", "v1beta1", "v1alpha1")), ("shutdown", "v1")]
    if not any(configuration.api.allows(name, version, "http") for name, version in own):
        return
    for index, handler in enumerate(configuration.spec.http_pipeline.handlers):
        where, name = document.at(*_HANDLERS, index), shortened(handler.name)
        if handler.type.lower().removeprefix("middleware.http.") in _ADMITS_EVERYONE:
            findings.warn(where, f"the middleware {name} does not apply to workflow calls")
        else:
            findings.refuse(
                where,
                f"the middleware {name} runs in daprd, so it would not guard the HTTP routes that "
                "Perdure serves",
                "Close them: in spec.api.denied, list workflows (v1, v1beta1 and v1alpha1) and "
                "shutdown (v1) for the protocol http. The SDKs use gRPC, and keep working.",
            )


def _check_offload(configuration: Configuration, document: Document, findings: Findings) -> bool:
    """Returns False if offload is refused. `offload.py` checks the Components that it names."""
    offload = configuration.offload
    if not configuration.enabled(PAYLOAD_OFFLOAD):
        if configuration.spec.workflow.payload_offload:
            warning = f"nothing is offloaded, since the feature {PAYLOAD_OFFLOAD} is not enabled"
            findings.warn(document.at(*_OFFLOAD), warning)
    elif offload is None or not offload.component:
        gate = [
            item
            for item in document.items("spec", "features")
            if document.text(*item, "name") == PAYLOAD_OFFLOAD
        ]
        findings.refuse(
            document.at(*(_OFFLOAD if offload else gate[-1])),
            f"{PAYLOAD_OFFLOAD} is enabled, but payloads have nowhere to go",
            f"Name a state or binding Component in {dotted(_OFFLOAD)}.component.",
        )
        return False
    elif not configuration.workflow.retention.keys() - {"stalled"} and not any(
        entry.retention for entry in configuration.spec.workflow.workflow_policies
    ):
        findings.warn(
            document.at(*_OFFLOAD),
            "offloaded payloads are deleted with their instance, and no stateRetentionPolicy "
            "purges ended instances, so the target will only grow. Set "
            "stateRetentionPolicy.anyTerminal",
        )
    return True


def _check_signing(configuration: Configuration, document: Document, findings: Findings) -> None:
    if configuration.enabled(HISTORY_SIGNING) and configuration.spec.workflow.allow_unsigned_state:
        findings.warn(
            document.at("spec", "workflow", "allowUnsignedState"),
            "signing protects nothing while allowUnsignedState is set. Once every sidecar signs, "
            "run `perdure workflow sign --all`, and remove it",
        )


def _check_limits(document: Document, findings: Findings) -> None:
    for key in ("workflowConcurrencyLimits", "activityConcurrencyLimits"):
        for item in document.items("spec", "workflow", key):
            for needed in ("name", "maxConcurrent"):
                if not document.text(*item, needed):
                    warning = f"{dotted(item)} limits nothing, since it has no {needed}"
                    findings.warn(document.at(*item), warning)


def _check_policies(configuration: Configuration, document: Document, findings: Findings) -> None:
    flow = configuration.spec.workflow
    lists: dict[str, Sequence[ActivityPolicySpec | WorkflowPolicySpec]] = {
        "activityPolicies": flow.activity_policies,
        "workflowPolicies": flow.workflow_policies,
    }
    for key, entries in lists.items():
        set_for_all: set[str] = set()
        for index, entry in enumerate(entries):
            item, fields = ("spec", "workflow", key, index), entry.model_fields_set - {"name"}
            if not fields:
                warning = f"{dotted(item)} sets nothing: it has only a name"
                findings.warn(document.at(*item), warning)
            # Each status of a retention is looked up by itself.
            for hidden in sorted(fields & set_for_all - {"retention"}):
                findings.warn(
                    document.at(*item),
                    f"{dotted(item)}.{to_camel(hidden)} has no effect, since an earlier entry "
                    'sets it for "*" and the first match counts. Put that entry last',
                )
            if entry.name == "*":
                set_for_all |= fields
    has_window = any(each.timeout or each.priority for each in flow.activity_policies)
    has_window = has_window or any(each.priority for each in flow.workflow_policies)
    if flow.activities_per_worker and not has_window:
        findings.warn(
            document.at("spec", "workflow", "activitiesPerWorker"),
            "activitiesPerWorker has no effect until an entry of activityPolicies has a timeout, "
            "or any policy has a priority. To limit activities anyway, set "
            "maxConcurrentActivityInvocations",
        )
