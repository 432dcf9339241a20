"""The settings that the core's decisions depend on."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

from perdure_sidecar.core.records import Status

DEFAULT_MAX_DISPATCH_SIZE = 128 << 20
DEFAULT_MAX_DELIVERIES = 10
DEFAULT_PRIORITY = 3
MAX_REMEMBERED_NAMES = 4096
"""For each kind of policy. Past it, the lookups are forgotten and worked out again."""

Reaction: TypeAlias = Literal["fail", "stall"]


class Rate(NamedTuple):
    """A `rateLimit`: `count` hand-overs in `per` seconds.

    Every name that takes it from the entry `glob` shares it.
    """

    glob: str
    count: int  # type: ignore[assignment]  # It hides `tuple.count`, which nothing here needs.
    per: float


class MaxRunning(NamedTuple):
    """A `maxRunning`: how many workflows may be started and unfinished.

    Every name that takes it from the entry `glob` shares it.
    """

    glob: str
    limit: int


class ActivityPolicy(NamedTuple):
    """One entry of the Configuration's `activityPolicies`. None means that it does not say.

    `Policy.for_activity` combines the entries whose glob, `name`, matches an activity.
    """

    name: str
    timeout: float | None = None
    """Seconds from the hand-over to a worker."""
    max_deliveries: int | None = None
    on_missing: Reaction | None = None
    rate_limit: Rate | None = None
    priority: int | None = None


class WorkflowPolicy(NamedTuple):
    """One entry of the Configuration's `workflowPolicies`. None means that it does not say.

    `Policy.for_workflow` combines the entries whose glob, `name`, matches a workflow.
    """

    name: str
    priority: int | None = None
    rate_limit: Rate | None = None
    max_running: MaxRunning | None = None
    id_reuse: Literal["allow", "reject"] | None = None
    timeout: float | None = None
    """Seconds from the first start."""
    retention: Mapping[Status, float] | None = None
    """Read it through `Policy.retention_of`, which looks up each status by itself."""


_Entry = TypeVar("_Entry", ActivityPolicy, WorkflowPolicy)


@dataclass(frozen=True, slots=True)
class Offload:
    """The settings for offloading payloads, read from the Configuration at start-up.

    A `Draft` moves each payload of `threshold` bytes or more to the blob store `component`. The two
    periods are in seconds, and are for the collector of unreferenced blobs.
    """

    component: str
    threshold: int = 256 << 10
    key_prefix: str = "dapr-wf-payloads"
    crypto: tuple[str, str] | None = None
    max_dispatch_size: int | None = None
    """The limit on a turn's restored size. None means the receive limit of each worker's SDK."""
    sweep_interval: float | None = 6 * 3600
    grace_period: float = 24 * 3600


@dataclass(frozen=True, slots=True)
class Policy:
    """The app's identity and the settings that the core needs.

    It is immutable. The runtime passes it in, so that the core never reads configuration itself.
    """

    app_id: str
    namespace: str = "default"
    max_body_size: int = 4 << 20
    """In bytes. Zero or less turns off the suggestion, the warning and the stall for size."""
    retention: Mapping[Status, float] = field(default_factory=dict)
    """Seconds to keep an instance in each status. With no entry, it is kept for ever."""
    trace_sampling: float = 0.0
    """The share of new traces to record. Zero means that tracing is off."""
    suggest_ratio: float = 0.5
    warn_ratio: float = 0.8
    offload: Offload | None = None
    store_id: str = ""
    on_replay_error: Reaction = "stall"
    activity_policies: tuple[ActivityPolicy, ...] = ()
    activities_per_worker: int | None = None
    """How many a worker is sent at once under timeouts or priorities. None leaves it to its SDK."""
    workflow_policies: tuple[WorkflowPolicy, ...] = ()
    skipped: int | None = None
    """Under `--skip-time`, the microseconds by which the clock is ahead of real time."""
    _activities: dict[str, ActivityPolicy] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )
    _workflows: dict[str, WorkflowPolicy] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )
    orders_turns: bool = field(init=False, repr=False, compare=False)
    """Some workflow has a priority."""
    orders_activities: bool = field(init=False, repr=False, compare=False)
    """Some workflow or activity has a priority."""
    has_window: bool = field(init=False, repr=False, compare=False)
    """`activities_per_worker` applies."""

    def __post_init__(self) -> None:
        of_turns = any(entry.priority for entry in self.workflow_policies)
        of_activities = of_turns or any(entry.priority for entry in self.activity_policies)
        has_timeouts = any(entry.timeout for entry in self.activity_policies)
        object.__setattr__(self, "orders_turns", of_turns)
        object.__setattr__(self, "orders_activities", of_activities)
        object.__setattr__(self, "has_window", of_activities or has_timeouts)

    def priority_of(self, workflow: str, inherited: int) -> int:
        """Zero if no policy gives the workflow one, and nor did its parent."""
        return self.for_workflow(workflow).priority or inherited

    def for_activity(self, name: str) -> ActivityPolicy:
        """Each field comes from the first matching entry that sets it."""
        known = self._activities
        return known.get(name) or _combine(ActivityPolicy(name), self.activity_policies, known)

    def for_workflow(self, name: str) -> WorkflowPolicy:
        """Each field comes from the first matching entry that sets it."""
        known = self._workflows
        return known.get(name) or _combine(WorkflowPolicy(name), self.workflow_policies, known)

    def retention_of(self, name: str, status: Status) -> float | None:
        """Seconds to keep an instance of this workflow in this status. None is for ever."""
        for entry in self.workflow_policies:
            if entry.retention and status in entry.retention and fnmatchcase(name, entry.name):
                return entry.retention[status]
        return self.retention.get(status)

    @property
    def max_request_size(self) -> int:
        """The most bytes that a client or worker may send. Zero or less means no limit."""
        if self.offload is None or self.max_body_size <= 0:
            return self.max_body_size
        return max(self.max_body_size, self.offload.max_dispatch_size or DEFAULT_MAX_DISPATCH_SIZE)


def _combine(found: _Entry, entries: tuple[_Entry, ...], known: dict[str, _Entry]) -> _Entry:
    for entry in entries:
        if fnmatchcase(found.name, entry.name):
            merged: Iterator[Any] = (
                a if a is not None else b for a, b in zip(found, entry, strict=True)
            )
            found = type(found)(*merged)
    if len(known) >= MAX_REMEMBERED_NAMES:
        known.clear()
    known[found.name] = found
    return found
