"""`spec.workflow` of a Configuration."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from perdure.manifests.problems import quoted
from perdure.manifests.schema.model import (
    AnyCase,
    ClosedModel,
    Count,
    Duration,
    Flag,
    Int32,
    Number,
    PositiveDuration,
    Priority,
    Size,
    Text,
)
from perdure.units import parse_duration, parse_quantity

SMALLEST_THRESHOLD = 1 << 10
"""Below this, the envelope that stands for a payload would be about as large."""
LONGEST_KEY_PREFIX = 100
LONGEST_RATE_INTERVAL = 3600
"""Seconds between hand-overs. A sidecar has to stay up for that long to make its first one."""
_LARGEST_MESSAGE = (1 << 31) - 1

Reaction = Annotated[Literal["stall", "fail"], AnyCase]


class NamedLimit(ClosedModel):
    """A concurrency limit for one workflow or activity name, across all of the app's replicas.

    An entry without a name or a positive limit is left out of `WorkflowSettings`.
    """

    unused = ("dispatchMode",)

    name: Text = ""
    """The exact, case-sensitive name of the workflow or activity."""
    max_concurrent: Int32 | None = None
    """How many may execute at once. Zero or less means no limit."""


class RateLimit(ClosedModel):
    """How often work may be handed to workers, across all of the app's replicas.

    Every name that takes its rate from one entry shares that rate.
    """

    count: Count
    """How many hand-overs each period allows."""
    per: PositiveDuration = "1s"
    """The length of the period. Default: 1s."""

    @model_validator(mode="after")
    def _not_too_slow(self) -> Self:
        if parse_duration(self.per) > self.count * LONGEST_RATE_INTERVAL:
            raise ValueError(
                f"{self.count} per {self.per} is less than one an hour. Each restart begins the "
                "wait again, so work might never start. Raise the rate, or use a schedule."
            )
        return self


class ActivityPolicySpec(ClosedModel):
    """One entry of `activityPolicies`, for the activities whose names match its glob.

    A field that is unset is left to the later entries, and then to its default. The sidecar turns
    each entry into the core's `ActivityPolicy`.
    """

    name: Text
    """A case-sensitive glob for the activity's name, such as charge* or *."""
    timeout: PositiveDuration | None = None
    """How long a worker has to answer before the activity fails. There is no limit by default."""
    max_deliveries: Count | None = None
    """How many workers may be lost while they hold it before its workflow stalls. Default: 10."""
    on_missing: Reaction | None = None
    """When no worker has the activity: fail it, which is the default, or stall its workflow."""
    rate_limit: RateLimit | None = None
    """How often the matching activities, together, may be handed to workers."""
    priority: Priority | None = None
    """From 1, which goes first, to 5. Default: that of the activity's workflow."""


class RetentionPolicy(ClosedModel):
    """How long an instance is kept once it has ended, as Go durations. Unset means for ever.

    No duration is negative. The sidecar reads them, in seconds, from `WorkflowSettings.retention`.
    """

    any_terminal: Duration | None = None
    """For a completed, failed or terminated instance that has no value of its own."""
    completed: Duration | None = None
    """For a completed instance."""
    failed: Duration | None = None
    """For a failed instance."""
    terminated: Duration | None = None
    """For a terminated instance."""
    stalled: Duration | None = None
    """For a stalled instance, which anyTerminal does not cover."""

    def periods(self) -> dict[str, str | None]:
        """How long each status is kept, as written. None is for ever."""
        endings = ("completed", "failed", "terminated")
        periods = {ending: getattr(self, ending) or self.any_terminal for ending in endings}
        return periods | ({"stalled": self.stalled} if self.stalled else {})

    def seconds(self) -> dict[str, float]:
        """The same in seconds, without the statuses that are kept for ever."""
        return {status: parse_duration(kept) for status, kept in self.periods().items() if kept}


class WorkflowPolicySpec(ClosedModel):
    """One entry of `workflowPolicies`, for the workflows whose names match its glob.

    A field that is unset is left to the later entries, and then to its default. The sidecar turns
    each entry into the core's `WorkflowPolicy`.
    """

    name: Text
    """A case-sensitive glob for the workflow's name, such as order* or *."""
    priority: Priority | None = None
    """From 1, which goes first, to 5. Default: that of the workflow's parent, or else 3."""
    rate_limit: RateLimit | None = None
    """How often the matching workflows, together, may have their first turn."""
    max_running: Count | None = None
    """How many of the matching workflows may be started and unfinished. The rest stay PENDING."""
    id_reuse: Annotated[Literal["allow", "reject"], AnyCase] | None = None
    """Whether a start may reuse the ID of a finished instance: allow, the default, or reject."""
    timeout: PositiveDuration | None = None
    """How long after its first start the workflow is terminated. There is no limit by default."""
    retention: RetentionPolicy | None = None
    """When these instances are purged. A status that it leaves out follows stateRetentionPolicy."""


class HistorySize(ClosedModel):
    """The fractions of the size limit at which the sidecar signals a growing history.

    The suggestion to continue as new never comes later than the warning.
    """

    suggest_ratio: Number = Field(default=0.5, gt=0, le=1)
    """Where continue-as-new is suggested to the workflow."""
    warn_ratio: Number = Field(default=0.8, gt=0, le=1)
    """Where a warning is logged."""

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if self.suggest_ratio > self.warn_ratio:
            raise ValueError(
                f"suggestRatio ({self.suggest_ratio}) is above warnRatio ({self.warn_ratio}). "
                "Lower the first or raise the second."
            )
        return self


class OffloadCrypto(ClosedModel):
    """The key with which the sidecar encrypts offloaded payloads.

    The key's name cannot point outside the crypto Component's directory.
    """

    component: Text
    """The name of a crypto Component."""
    key_name: Text
    """The name of a key in that Component."""

    @field_validator("key_name")
    @classmethod
    def _inside_the_component(cls, name: str) -> str:
        if not is_key_name(name):
            raise ValueError(
                f"{quoted(name)} is not a file within the Component's directory. "
                "Write its name alone, with no leading / and no '..'."
            )
        return name


class OffloadSweeper(ClosedModel):
    """Settings for the sidecar's deletion of offloaded payloads that no instance refers to.

    Both durations are above zero.
    """

    enabled: Flag | None = None
    """Whether the sweeper runs. It does unless this is false."""
    interval: PositiveDuration = "6h"
    """The time between sweeps."""
    grace_period: PositiveDuration = "24h"
    """How old a payload must be before a sweep may delete it."""


@dataclass(frozen=True, slots=True)
class OffloadSettings:
    """The effective offload settings, with sizes in bytes and times in seconds.

    `Configuration.offload` returns them to the sidecar, and only while the feature gate is on.
    """

    component: str
    threshold: int
    key_prefix: str
    crypto: tuple[str, str] | None
    """The Component, and the name of the key in it."""
    max_dispatch_size: int
    max_dispatch_size_is_set: bool
    sweeper_enabled: bool
    sweep_interval: float
    grace_period: float
    acknowledge_unencrypted: bool = False

    @property
    def components(self) -> tuple[str, ...]:
        return (self.component, self.crypto[0]) if self.crypto else (self.component,)


class PayloadOffload(ClosedModel):
    """`spec.workflow.payloadOffload` as written: where large payloads are kept.

    Its key prefix is valid in every type of target. Callers read `Configuration.offload`.
    """

    component: Text = ""
    """The name of the state or binding Component that holds the payloads."""
    threshold: Size = "256Ki"
    """Payloads of this size or more are offloaded."""
    key_prefix: Text = "dapr-wf-payloads"
    """Starts every key. Nothing else may write under it."""
    acknowledge_unencrypted: Flag = False
    """Allows unencrypted payloads although the state store is encrypted."""
    crypto: OffloadCrypto | None = None
    """Encrypts payloads before they are offloaded."""
    max_dispatch_size: Size = "128Mi"
    """The most that is sent to a worker at once, with payloads restored."""
    sweeper: OffloadSweeper = Field(default_factory=OffloadSweeper)
    """Deletes payloads that were left behind."""

    @field_validator("threshold")
    @classmethod
    def _worth_offloading(cls, text: str) -> str:
        if parse_quantity(text) < SMALLEST_THRESHOLD:
            raise ValueError(f"{quoted(text)} is below 1Ki. Write a size such as 256Ki.")
        return text

    @field_validator("max_dispatch_size")
    @classmethod
    def _fits_a_message(cls, text: str) -> str:
        if parse_quantity(text) > _LARGEST_MESSAGE:
            raise ValueError(f"{quoted(text)} is more than gRPC can carry. Keep it under 2Gi.")
        return text

    @field_validator("key_prefix")
    @classmethod
    def _safe_in_any_target(cls, prefix: str) -> str:
        if len(prefix) > LONGEST_KEY_PREFIX or not all(
            re.fullmatch(r"[A-Za-z0-9_.-]+", segment) and segment not in (".", "..")
            for segment in prefix.split("/")
        ):
            raise ValueError(
                f"{quoted(prefix)} cannot start a key. Write up to {LONGEST_KEY_PREFIX} ASCII "
                "letters, digits, '-', '_' and '.', with single slashes between segments, none of "
                "which is '.' or '..'."
            )
        return prefix

    def settings(self) -> OffloadSettings:
        return OffloadSettings(
            component=self.component,
            threshold=parse_quantity(self.threshold),
            key_prefix=self.key_prefix,
            crypto=(self.crypto.component, self.crypto.key_name) if self.crypto else None,
            max_dispatch_size=parse_quantity(self.max_dispatch_size),
            max_dispatch_size_is_set="max_dispatch_size" in self.model_fields_set,
            sweeper_enabled=self.sweeper.enabled is not False,
            sweep_interval=parse_duration(self.sweeper.interval),
            grace_period=parse_duration(self.sweeper.grace_period),
            acknowledge_unencrypted=self.acknowledge_unencrypted,
        )


@dataclass(frozen=True, slots=True)
class WorkflowSettings:
    """The effective limits and retention, which `Configuration.workflow` returns to the sidecar.

    Each limit is a positive number, or None for no limit.
    """

    max_concurrent_workflows: int | None
    max_concurrent_activities: int | None
    global_max_concurrent_workflows: int | None
    global_max_concurrent_activities: int | None
    workflow_limits: Mapping[str, int]
    activity_limits: Mapping[str, int]
    retention: Mapping[str, float]
    """Seconds for `completed`, `failed`, `terminated` and `stalled`. The rest are kept for ever."""
    suggest_ratio: float
    warn_ratio: float

    @property
    def has_global_limits(self) -> bool:
        """Whether any limit spans replicas, as per-name limits do."""
        totals = self.global_max_concurrent_workflows or self.global_max_concurrent_activities
        return bool(totals or self.workflow_limits or self.activity_limits)


class WorkflowSpec(ClosedModel):
    """`spec.workflow` as written. A limit that is unset, zero or negative means no limit.

    Unknown keys are refused, so a typo cannot remove a limit. Callers read
    `Configuration.workflow`.
    """

    unused = ("activityDispatchMode",)
    misplaced: ClassVar = {
        "features": "directly under spec",
        "onMissing": "in an entry of activityPolicies",
        "maxRunning": "in an entry of workflowPolicies",
        "idReuse": "in an entry of workflowPolicies",
    }

    max_concurrent_workflow_invocations: Int32 | None = None
    """Workflow turns executing at once in one sidecar."""
    max_concurrent_activity_invocations: Int32 | None = None
    """Activities executing at once in one sidecar."""
    global_max_concurrent_workflow_invocations: Int32 | None = None
    """Workflow turns executing at once across the app's replicas."""
    global_max_concurrent_activity_invocations: Int32 | None = None
    """Activities executing at once across the app's replicas."""
    workflow_concurrency_limits: list[NamedLimit] = Field(default_factory=list)
    """Limits on the turns of workflows, by name."""
    activity_concurrency_limits: list[NamedLimit] = Field(default_factory=list)
    """Limits on activities, by name."""
    on_replay_error: Reaction = "stall"
    """When a running workflow's code no longer matches its history: stall, the default, or fail."""
    activity_policies: list[ActivityPolicySpec] = Field(default_factory=list)
    """Timeouts and more, by activity name. For each field, the first match that sets it counts."""
    workflow_policies: list[WorkflowPolicySpec] = Field(default_factory=list)
    """Limits and more, by workflow name. For each field, the first match that sets it counts."""
    activities_per_worker: Count | None = None
    """Activities sent to a worker at once under a timeout or a priority. Default: by its SDK."""
    state_retention_policy: RetentionPolicy = Field(default_factory=RetentionPolicy)
    """When instances that have ended are purged."""
    history_size: HistorySize = Field(default_factory=HistorySize)
    """When a growing history is signalled."""
    payload_offload: PayloadOffload | None = None
    """Where large payloads go while WorkflowPayloadOffload is enabled."""
    allow_unsigned_state: Flag = False
    """Accept unsigned state while WorkflowHistorySigning is being turned on or off."""

    def settings(self) -> WorkflowSettings:
        return WorkflowSettings(
            _limit(self.max_concurrent_workflow_invocations),
            _limit(self.max_concurrent_activity_invocations),
            _limit(self.global_max_concurrent_workflow_invocations),
            _limit(self.global_max_concurrent_activity_invocations),
            _by_name(self.workflow_concurrency_limits),
            _by_name(self.activity_concurrency_limits),
            self.state_retention_policy.seconds(),
            self.history_size.suggest_ratio,
            self.history_size.warn_ratio,
        )


def settings_in_words(entry: ActivityPolicySpec | WorkflowPolicySpec) -> str:
    """What an entry sets, as `perdure validate` and the Configuration's status show it."""
    fields = entry.model_dump(exclude={"name"}, exclude_none=True)
    if rate := entry.rate_limit:
        fields["rateLimit"] = f"{rate.count} per {rate.per}"
    if "retention" in fields:
        kept = " and ".join(f"{status} {period}" for status, period in fields["retention"].items())
        fields["retention"] = f"({kept})"
    return ", ".join(f"{key} {value}" for key, value in fields.items()) or "nothing is set"


def is_key_name(name: str) -> bool:
    """Whether it stays within the directory that it is looked up in."""
    return name.isprintable() and "\\" not in name and not {"", ".."} & set(name.split("/"))


def _limit(value: int | None) -> int | None:
    return value if value and value > 0 else None


def _by_name(entries: Sequence[NamedLimit]) -> dict[str, int]:
    return {e.name: limit for e in entries if e.name and (limit := _limit(e.max_concurrent))}
