"""Every period of the scheduler's job service, in seconds."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class SchedulerSettings:
    lease_ttl: int = 5
    """A dead replica's partitions move this long after it last renewed its lease."""
    beat_interval: float = 1.0
    """Between renewals of the lease, proofs of health, and heartbeats on a stream."""
    ready_for: float = 3.0
    """How long one proof of health lasts."""
    watch_timeout: float = 10.0
    """A watch that is this far behind is given up, and the replica loads its jobs afresh."""
    stream_silence: float = 5.0
    """A sidecar that has sent nothing for this long loses its stream."""
    retry_delay: float = 0.25
    """After a failed call to etcd."""
    acknowledge_delay: float = 0.02
    """Finished jobs gather for this long, to be deleted in one transaction."""
    compact_interval: float = 10.0
    history_kept: float = 30.0
    """The margin that compaction leaves for watchers and paged reads."""
    stop_deadline: float = 3.0
