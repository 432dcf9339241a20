"""The published `dapr_scheduler_*` metrics."""

from perdure.metrics import Registry

TYPE = "actor"
"""Dapr files workflow reminders under this `type`, and dashboards select on it."""


class JobMetrics:
    def __init__(self, registry: Registry) -> None:
        self.created, self.not_created, self.deleted, self.triggered, self.failed, self.parked = (
            counters := [
                registry.counter(f"dapr_scheduler_jobs_{name}_total", description, "type")
                for name, description in (
                    ("created", "Jobs stored."),
                    ("created_failed", "Jobs that could not be stored."),
                    ("deleted", "Jobs that a sidecar asked to delete."),
                    ("triggered", "Triggers that a sidecar answered with success."),
                    ("failed", "Triggers that a sidecar answered with failure."),
                    ("undelivered", "Triggers that found no sidecar, or lost the one they had."),
                )
            ]
        )
        for counter in counters:
            counter.add(TYPE, amount=0)
        self.latency = registry.histogram(
            "dapr_scheduler_trigger_latency",
            "Milliseconds from sending a trigger to its answer.",
            (100, 500, 1000, 5000, 10000),
            "type",
        )
        self.sidecar_errors = registry.counter(
            "dapr_scheduler_sidecar_errors_total", "Job streams that ended in a fault.", "reason"
        )
        self.held = registry.gauge("perdure_scheduler_jobs", "Jobs in this replica's partitions.")
        self.partitions = registry.gauge(
            "perdure_scheduler_partitions", "Partitions that this replica owns."
        )
        self.partitions.set(0)
