"""Every period of the scheduler's job service, in seconds."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class SchedulerSettings:
    """The job service's intervals and timeouts, in seconds. Only tests change the defaults."""

    lease_ttl: int = 5
    """A dead replica's partitions move this long after it last renewed its lease."""
    heartbeat_interval: float = 1.0
    """The time between lease renewals, between health checks, and between stream heartbeats."""
    ready_for: float = 3.0
    """How long the replica stays ready after a successful health check."""
    watch_timeout: float = 10.0
    """A watch that is this far behind is given up, and the replica loads its jobs afresh."""
    stream_timeout: float = 5.0
    """A sidecar that has sent nothing for this long loses its stream."""
    retry_delay: float = 0.25
    """The wait after a failed call to etcd."""
    acknowledge_delay: float = 0.1
    """Finished jobs are collected for this long, and then deleted in one transaction."""
    compact_interval: float = 10.0
    history_kept: float = 30.0
    """The margin that compaction leaves for watchers and paged reads."""
    stop_deadline: float = 3.0
