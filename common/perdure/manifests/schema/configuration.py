"""The Configuration resource."""

from functools import cached_property
from typing import ClassVar

from pydantic import Field, field_validator

from perdure.manifests.problems import quoted
from perdure.manifests.schema.access import (
    ApiSpec,
    ComponentsSpec,
    MtlsSpec,
    PipelineSpec,
    SecretsSpec,
)
from perdure.manifests.schema.metrics import MetricsSettings, MetricsSpec, merged
from perdure.manifests.schema.model import Flag, Model, Resource, Text
from perdure.manifests.schema.tracing import TracingSpec
from perdure.manifests.schema.workflow import OffloadSettings, WorkflowSettings, WorkflowSpec
from perdure.manifests.spelling import near_miss

FAST_PATH = "WorkflowsFastPath"
FAST_PATH_WITH_LIMITS = "WorkflowsFastPathWithLimits"
CLUSTERED_DEPLOYMENT = "WorkflowsClusteredDeployment"
REMOTE_ACTIVITY_REMINDER = "WorkflowsRemoteActivityReminder"
HISTORY_SIGNING = "WorkflowHistorySigning"
PAYLOAD_OFFLOAD = "WorkflowPayloadOffload"

WORKFLOW_GATES = (
    *(FAST_PATH, FAST_PATH_WITH_LIMITS, CLUSTERED_DEPLOYMENT, REMOTE_ACTIVITY_REMINDER),
    *(HISTORY_SIGNING, PAYLOAD_OFFLOAD),
)
KNOWN_GATES = (*WORKFLOW_GATES, "HotReload", "ActorStateTTL", "SchedulerReminders")


class Feature(Model):
    """One feature gate in `spec.features`.

    A name that looks like a typo of a known gate is refused, and other unknown names are ignored.
    Callers ask `Configuration.enabled`.
    """

    name: Text
    """The gate's case-sensitive name, such as WorkflowsFastPath."""
    enabled: Flag = False
    """Whether it is on."""

    @field_validator("name")
    @classmethod
    def _not_misspelt(cls, name: str) -> str:
        if name not in KNOWN_GATES and (meant := near_miss(name, KNOWN_GATES)):
            raise ValueError(f"{quoted(name)} is not a known feature. Did you mean {meant}?")
        return name


class ConfigurationSpec(Model):
    """A Configuration's `spec`, as written.

    Every section has defaults, so readers need not check for a missing one.
    """

    # accessControl and appHttpPipeline guard service invocation, which Perdure does not serve.
    unused = ("accessControl", "appHttpPipeline", "nameResolution", "logging", "wasm")
    misplaced: ClassVar = {
        **dict.fromkeys(WorkflowSpec.written_fields(), "under spec.workflow"),
        **dict.fromkeys(("allowed", "denied"), "under spec.api"),
        "deny": "under spec.components",
        "handlers": "under spec.httpPipeline",
    }

    features: list[Feature] = Field(default_factory=list)
    """Feature gates. Of several entries for one name, the last counts."""
    workflow: WorkflowSpec = Field(default_factory=WorkflowSpec)
    """Concurrency limits, activity policies and retention."""
    metrics: MetricsSpec = Field(default_factory=MetricsSpec)
    """What the metrics port publishes."""
    metric: MetricsSpec = Field(default_factory=MetricsSpec)
    """The older spelling of metrics, which wins field by field."""
    tracing: TracingSpec = Field(default_factory=TracingSpec)
    """Where traces go, and how many."""
    api: ApiSpec = Field(default_factory=ApiSpec)
    """Which of the Dapr APIs the app may call."""
    secrets: SecretsSpec = Field(default_factory=SecretsSpec)
    """Which secrets the sidecar may read."""
    components: ComponentsSpec = Field(default_factory=ComponentsSpec)
    """Which types of Component the sidecar may load."""
    mtls: MtlsSpec = Field(default_factory=MtlsSpec)
    """Mutual TLS between sidecars. If enabled, a replica without certificates does not start."""
    http_pipeline: PipelineSpec = Field(default_factory=PipelineSpec)
    """Middleware for the HTTP API. A sidecar refuses to start if there is any."""


class Configuration(Resource):
    """A Dapr Configuration. `spec` is as written, and the properties give effective values.

    The sidecar, the operator and `perdure validate` all read this model, so they agree on what a
    manifest means. `Configuration()` has the defaults.
    """

    misplaced: ClassVar = dict.fromkeys(ConfigurationSpec.written_fields(), "under spec")

    spec: ConfigurationSpec = Field(default_factory=ConfigurationSpec)
    """The settings."""

    def enabled(self, gate_name: str) -> bool:
        return gate_name in self.enabled_features()

    def enabled_features(self) -> list[str]:
        gates = {feature.name: feature.enabled for feature in self.spec.features}
        return [name for name, enabled in gates.items() if enabled]

    @property
    def fast_path(self) -> bool:
        """Whether the fast path is asked for, and no limit switches it off."""
        disabled = self.workflow.has_global_limits and not self.enabled(FAST_PATH_WITH_LIMITS)
        return self.enabled(FAST_PATH) and not disabled

    @property
    def workflow(self) -> WorkflowSettings:
        return self.spec.workflow.settings()

    @property
    def offload(self) -> OffloadSettings | None:
        """None unless the gate is on. It is checked against the Components only at the start."""
        written = self.spec.workflow.payload_offload
        return written.settings() if written and self.enabled(PAYLOAD_OFFLOAD) else None

    @cached_property
    def metrics(self) -> MetricsSettings:
        return merged(self.spec.metrics, self.spec.metric)

    @property
    def api(self) -> ApiSpec:
        return self.spec.api
