"""The published `dapr_scheduler_*` metrics."""

from perdure.metrics import Registry

TYPE = "actor"
"""Dapr files workflow reminders under this `type`, and dashboards select on it."""


class JobMetrics:
    """The job service's Prometheus metrics, which its streams and its watcher update.

    Those named `dapr_scheduler_*` have the names and labels of Dapr's scheduler.
    """

    def __init__(self, registry: Registry) -> None:
        self.created, self.not_created, self.deleted, self.triggered, self.failed, self.parked = (
            counters := [
                registry.counter(f"dapr_scheduler_jobs_{name}_total", description, "type")
                for name, description in (
                    ("created", "Jobs that this scheduler stored in etcd for sidecars."),
                    ("created_failed", "Jobs that this scheduler failed to store in etcd."),
                    ("deleted", "Jobs that this scheduler deleted at a sidecar's request."),
                    ("triggered", "Job triggers that a sidecar answered with success."),
                    ("failed", "Job triggers that a sidecar answered with failure."),
                    ("undelivered", "Job triggers that found no sidecar, or lost their stream."),
                )
            ]
        )
        for counter in counters:
            counter.add(TYPE, amount=0)
        self.latency = registry.histogram(
            "dapr_scheduler_trigger_latency",
            "Milliseconds from sending a job trigger to a sidecar until its answer arrives.",
            (100, 500, 1000, 5000, 10000),
            "type",
        )
        self.sidecar_errors = registry.counter(
            "dapr_scheduler_sidecar_errors_total",
            "Job streams and requests that this scheduler ended because the sidecar was silent, "
            "sent a malformed message or gave a wrong identity.",
            "reason",
        )
        self.held = registry.gauge(
            "perdure_scheduler_jobs", "Jobs in the partitions that this scheduler replica owns."
        )
        self.partitions = registry.gauge(
            "perdure_scheduler_partitions",
            "Job partitions, of 32, that this scheduler replica owns.",
        )
        self.partitions.set(0)
        self.etcd_size = registry.gauge(
            "perdure_scheduler_etcd_size_bytes",
            "Bytes in the database file of an etcd member, which etcd's quota limits.",
        )
        self.etcd_in_use = registry.gauge(
            "perdure_scheduler_etcd_in_use_bytes",
            "Bytes of an etcd member's database file that defragmenting would not free.",
        )
        self.etcd_full = registry.counter(
            "perdure_scheduler_etcd_full_total",
            "Times that this scheduler replica found etcd over its quota, and tried to free space.",
        )
        self.etcd_full.add(amount=0)
