"""The published `dapr_runtime_workflow_*` metrics. Latencies are in milliseconds."""

from perdure.metrics import Counter, Gauge, Histogram, Registry
from perdure_sidecar.runtime.settings import Settings

PREFIX = "dapr_runtime_workflow_"

RATIO_BUCKETS = (0.1, 0.25, 0.5, 0.75, 0.9, 0.95, 0.99, 1, 1.5, 2)
EVENT_BUCKETS = (10, 30, 100, 300, 1000, 3000, 10_000, 30_000, 100_000)

# Exported from the start, so that "never happened" differs from "not scraped".
WAKE_RECOVERIES = (
    "janitor_recovered",
    "janitor_fold_recovered",
    "stale_turn_rejected",
    "unstartable_failed",
    "reminder_arm_detached",
    "reminder_arm_detached_failed",
    "pending_start_redriven",
)
ACTIVITY_RECOVERIES = (
    "janitor_redispatched",
    "janitor_redispatch_escalated",
    "janitor_escalation_reaped",
    "claim_evicted",
    "escalated",
)


class Metrics:
    def __init__(self, registry: Registry, settings: Settings) -> None:
        def counter(name: str, description: str, *labels: str) -> Counter:
            return registry.counter(PREFIX + name, description, *labels)

        def gauge(name: str, description: str, *labels: str) -> Gauge:
            return registry.gauge(PREFIX + name, description, *labels)

        def latency(name: str, description: str, *labels: str) -> Histogram:
            of_execution = name.endswith("execution_latency")
            buckets = settings.execution_buckets if of_execution else settings.latency_buckets
            return registry.histogram(PREFIX + name, description, buckets, *labels)

        def ratio(name: str, description: str, *labels: str) -> Histogram:
            return registry.histogram(PREFIX + name, description, RATIO_BUCKETS, *labels)

        workflow, activity, status = "workflow_name", "activity_name", "status"
        self.commits = counter("state_commit_count", "Durable writes of one instance.")
        self.wakes = counter("local_wake_count", "Local turns, and recoveries of turns.", status)
        self.wake_latency = latency("local_wake_drive_latency", "One local turn.", status)
        self.drives = counter(
            "local_activity_count", "Local activity attempts, and recoveries of them.", status
        )
        self.drive_latency = latency(
            "local_activity_drive_latency", "One local activity attempt.", status
        )
        self.folds = counter(
            "completions_fold_count", "Activity outcomes held for a turn's commit.", status
        )
        self.fold_latency = latency("completions_fold_wait_latency", "The wait for that commit.")
        self.lock_wait = latency("lock_wait", "Queueing to change an instance.", "operation")
        self.operations = counter("operation_count", "Management calls.", "operation", status)
        self.operation_latency = latency(
            "operation_latency", "Management calls.", "operation", status
        )
        self.executions = counter(
            "execution_count", "Instances that ended, and turns to retry.", workflow, status
        )
        self.execution_latency = latency(
            "execution_latency", "From first turn to end.", workflow, status
        )
        self.scheduling_latency = latency(
            "scheduling_latency", "From creation or scheduled start to first turn.", workflow
        )
        self.handovers = counter(
            "activity_operation_count", "Activities handed to a worker.", activity, status
        )
        self.handover_latency = latency(
            "activity_operation_latency", "An activity's wait for a worker.", activity, status
        )
        self.activities = counter(
            "activity_execution_count", "Activity attempts that ended.", activity, status
        )
        self.activity_latency = latency(
            "activity_execution_latency", "From a worker's receipt to its answer.", activity, status
        )
        self.size_ratio = ratio("payload_size_ratio", "A turn over the message limit.", workflow)
        self.history_ratio = registry.histogram(
            PREFIX + "history_size_ratio",
            "A history over the nearer of its limits.",
            (*RATIO_BUCKETS, 0.2, 0.8),
            workflow,
        )
        self.history_events = registry.histogram(
            PREFIX + "history_event_count", "A history's events.", EVENT_BUCKETS, workflow
        )
        self.suggestions = counter(
            "continue_as_new_suggested_total", "Executions that were told.", "reason"
        )
        self.stalled = gauge("stalled_instances", "Of the whole app.", "reason")
        self.activity_size_ratio = ratio(
            "activity_payload_size_ratio", "An activity over the message limit.", workflow, activity
        )
        self.routes = counter(
            "completion_route_count", "Answers by where they arrived.", "task_type", "route"
        )

        self.undelivered = gauge(
            "undelivered_messages", "Work and outcomes that wait for an app.", "target_app_id"
        )
        self.backlog = gauge("backlog", "Turns and activities with no answer yet.", "state")
        of_limit = "kind", "name"
        self.limit_configured = gauge("limit_configured", "As this sidecar has it.", *of_limit)
        self.limit_effective = gauge("limit_effective", "As enforced for the app.", *of_limit)
        self.limit_permits = gauge("limit_permits", "This sidecar's part of that.", *of_limit)
        self.limit_in_flight = gauge("limit_in_flight", "With this sidecar's workers.", *of_limit)
        self.limit_waiting = gauge("limit_waiting", "Queued in this sidecar.", *of_limit)
        self.limit_oldest = gauge("limit_oldest_wait_seconds", "Of those queued.", *of_limit)
        self.of_limits = (
            *(self.limit_configured, self.limit_effective, self.limit_permits),
            *(self.limit_in_flight, self.limit_waiting, self.limit_oldest),
        )
        self.before_scrape = registry.before_scrape

        self.commits.add(amount=0)
        for recovery in WAKE_RECOVERIES:
            self.wakes.add(recovery, amount=0)
        for recovery in ACTIVITY_RECOVERIES:
            self.drives.add(recovery, amount=0)
        for outcome in ("folded", "fold_nacked"):
            self.folds.add(outcome, amount=0)

    def operation(self, name: str, succeeded: bool, seconds: float) -> None:
        status = "success" if succeeded else "failed"
        self.operations.add(name, status)
        self.operation_latency.observe(seconds * 1000, name, status)
