"""`spec.workflow` of a Configuration."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

from pydantic import Field, model_validator

from perdure.manifests.model import ClosedModel, Duration, Flag, Int32, Number, Size, Text
from perdure.units import parse_duration


class NamedLimit(ClosedModel):
    """A limit for one name, across all of the app's replicas."""

    unused = ("dispatchMode",)

    name: Text = ""
    """The exact, case-sensitive name of the workflow or activity."""
    max_concurrent: Int32 | None = None
    """How many may execute at once. Zero or less means no limit."""


class RetentionPolicy(ClosedModel):
    """How long an instance is kept once it has ended, as Go durations. Unset means for ever."""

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


class HistorySize(ClosedModel):
    """Fractions of the size limit at which a growing history is signalled."""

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
    """The key that encrypts offloaded payloads."""

    component: Text
    """The name of a crypto Component."""
    key_name: Text
    """The name of a key in that Component."""


class OffloadSweeper(ClosedModel):
    """Deletes offloaded payloads that no instance refers to."""

    enabled: Flag | None = None
    """Whether the sweeper runs."""
    interval: Duration = "6h"
    """The time between sweeps."""
    grace_period: Duration = "24h"
    """How old a payload must be before a sweep may delete it."""


class PayloadOffload(ClosedModel):
    """Keeps large payloads outside the workflow's history."""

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


@dataclass(frozen=True, slots=True)
class WorkflowSettings:
    """A limit is a positive number, or None for no limit."""

    max_concurrent_workflows: int | None
    max_concurrent_activities: int | None
    global_max_concurrent_workflows: int | None
    global_max_concurrent_activities: int | None
    workflow_limits: Mapping[str, int]
    activity_limits: Mapping[str, int]
    retention: Mapping[str, float]
    """Seconds for `completed`, `failed` and `terminated`. One not listed is kept for ever."""

    @property
    def has_global_limits(self) -> bool:
        """Whether any limit spans replicas, as per-name limits do."""
        totals = self.global_max_concurrent_workflows or self.global_max_concurrent_activities
        return bool(totals or self.workflow_limits or self.activity_limits)


class WorkflowSpec(ClosedModel):
    """Limits and retention. For each limit, unset, zero or less means none."""

    unused = ("activityDispatchMode",)
    misplaced: ClassVar = {"features": "directly under spec"}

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
    state_retention_policy: RetentionPolicy = Field(default_factory=RetentionPolicy)
    """When instances that have ended are purged."""
    history_size: HistorySize = Field(default_factory=HistorySize)
    """When a growing history is signalled."""
    payload_offload: PayloadOffload | None = None
    """Where large payloads go while WorkflowPayloadOffload is enabled."""

    def settings(self) -> WorkflowSettings:
        policy = self.state_retention_policy
        periods = {
            status: getattr(policy, status) or policy.any_terminal
            for status in ("completed", "failed", "terminated")
        }
        return WorkflowSettings(
            _limit(self.max_concurrent_workflow_invocations),
            _limit(self.max_concurrent_activity_invocations),
            _limit(self.global_max_concurrent_workflow_invocations),
            _limit(self.global_max_concurrent_activity_invocations),
            _by_name(self.workflow_concurrency_limits),
            _by_name(self.activity_concurrency_limits),
            {status: parse_duration(period) for status, period in periods.items() if period},
        )


def _limit(value: int | None) -> int | None:
    return value if value and value > 0 else None


def _by_name(entries: Sequence[NamedLimit]) -> dict[str, int]:
    return {e.name: limit for e in entries if e.name and (limit := _limit(e.max_concurrent))}
