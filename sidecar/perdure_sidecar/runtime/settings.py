"""Everything about the runtime that can be set."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields

from perdure.metrics import DEFAULT_LATENCY_BUCKETS
from perdure_sidecar.core.access import Access
from perdure_sidecar.core.policy import Policy

CACHE_BYTES = 64 << 20


@dataclass(frozen=True, slots=True)
class Periods:
    """The runtime's timings, in seconds. Production uses the defaults, and tests shorten them.

    Each field's name is also that of an environment variable, which `options.py` reads, so none of
    them can be renamed.
    """

    janitor_period: float = 20
    start_backstop: float = 5
    backstop_delay: float = 0.5
    """How long a janitor or a start backstop waits to be written, in case it is not needed."""
    fold_wait_timeout: float = 120
    wake_retry_budget: float = 6
    turn_redelivery: float = 60
    """A turn that stays unanswered this long is sent again."""
    deaf_after: float = 15
    """A worker that has turns and answers nothing for this long loses them to other workers."""
    long_pause: float = 20
    """After the process has not run for this long, work that stays unanswered is sent again."""
    suspect_backoff: float = 1
    """How long work waits after it has been lost twice. It doubles, up to 30 times this."""
    reaper_idle_ttl: float = 60
    reaper_scan_interval: float = 5
    sweep_interval: float = 60
    """An alarm has a reminder of its own only once it is within two of these."""
    health_ping_interval: float = 30
    wait_recheck: float = 5
    """How often a long poll reads the store, in case another replica wrote to it."""

    @classmethod
    def names(cls) -> list[str]:
        return [period.name for period in fields(cls)]


@dataclass(frozen=True, slots=True)
class Limit:
    """How many turns, or how many activities, may be with workers at once: in all, and by name.

    None, or a missing name, means no limit. `Permits` combines these, and `WorkQueue` enforces the
    result.
    """

    total: int | None = None
    by_name: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Settings:
    """Everything that the flags and the Configuration tell the runtime.

    It is never changed in place: `Engine.reconfigure` puts a new one in the `Context`, where every
    part reads it.
    """

    policy: Policy
    fast_path: bool = False
    allow_unsigned: bool = False
    """Where history is signed, whether state that has no signature is accepted all the same."""
    workflow_limit: Limit = Limit()
    activity_limit: Limit = Limit()
    """These two are this sidecar's, and the next two its whole app's."""
    global_workflow_limit: Limit = Limit()
    global_activity_limit: Limit = Limit()
    access: Access | None = None
    """What other apps may do. None lets them do anything."""
    periods: Periods = Periods()
    memory_share: float = 1.0
    """Under a small memory limit, the part of its full size that each budget in bytes gets."""
    cache_bytes: int = CACHE_BYTES
    """For instances kept in memory. Past it, the least recently used are unloaded."""
    latency_buckets: Sequence[float] = DEFAULT_LATENCY_BUCKETS
    execution_buckets: Sequence[float] = DEFAULT_LATENCY_BUCKETS
