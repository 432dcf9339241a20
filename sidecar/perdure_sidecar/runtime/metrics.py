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
    """The instruments that the runtime counts on, reached as `context.metrics`.

    Their names and labels are published, and never change. No label holds a payload or an instance
    ID.
    """

    def __init__(self, registry: Registry, settings: Settings) -> None:
        def counter(name: str, description: str, *labels: str) -> Counter:
            return registry.counter(PREFIX + name, description, *labels)

        def gauge(name: str, description: str, *labels: str) -> Gauge:
            return registry.gauge(PREFIX + name, description, *labels)

        def latency(name: str, what: str, *labels: str) -> Histogram:
            of_execution = name.endswith("execution_latency")
            buckets = settings.execution_buckets if of_execution else settings.latency_buckets
            return registry.histogram(PREFIX + name, f"Milliseconds {what}", buckets, *labels)

        def ratio(name: str, description: str, *labels: str) -> Histogram:
            return registry.histogram(PREFIX + name, description, RATIO_BUCKETS, *labels)

        workflow, activity, status = "workflow_name", "activity_name", "status"
        self.commits = counter(
            "state_commit_count", "Durable writes of a workflow instance to the state store."
        )
        self.cache_lookups = counter(
            "instance_cache_lookup_count",
            "Times that a workflow instance was needed, by whether it was in memory: hit or miss.",
            "result",
        )
        self.cache_size = gauge(
            "instance_cache_bytes", "Estimated bytes of the workflow instances that are in memory."
        )
        self.store_reachable = gauge(
            "state_store_reachable", "1 if this sidecar can reach the state store, and 0 if not."
        )
        self.store_full = gauge(
            "state_store_full",
            "1 from when the state store has no room for a write until one succeeds, and else 0.",
        )
        self.wakes = counter(
            "local_wake_count",
            "Workflow turns run on the fast path, and turns that had to be recovered, by status.",
            status,
        )
        self.wake_latency = latency(
            "local_wake_drive_latency",
            "from waking a workflow on the fast path to the end of its turn.",
            status,
        )
        self.drives = counter(
            "local_activity_count",
            "Activity attempts run on the fast path, and activities that had to be recovered.",
            status,
        )
        self.drive_latency = latency(
            "local_activity_drive_latency",
            "that a worker spent on an activity attempt on the fast path.",
            status,
        )
        self.folds = counter(
            "completions_fold_count",
            "Activity outcomes that waited in memory for a turn, by whether it committed them.",
            status,
        )
        self.fold_latency = latency(
            "completions_fold_wait_latency",
            "that an activity's outcome waited in memory for a turn to commit it.",
        )
        self.lock_wait = latency(
            "lock_wait",
            "that a read or change of an instance queued behind earlier ones.",
            "operation",
        )
        self.operations = counter(
            "operation_count",
            "Requests to start a workflow, add an event to one, or purge one.",
            "operation",
            status,
        )
        self.operation_latency = latency(
            "operation_latency",
            "taken to start a workflow, add an event to one, or purge one.",
            "operation",
            status,
        )
        self.executions = counter(
            "execution_count",
            "Workflows that ended. The status recoverable counts turns that were lost and retried.",
            workflow,
            status,
        )
        self.execution_latency = latency(
            "execution_latency", "from a workflow's first turn to its end.", workflow, status
        )
        self.scheduling_latency = latency(
            "scheduling_latency",
            "from a workflow's creation, or its scheduled start, to its first turn.",
            workflow,
        )
        self.handovers = counter(
            "activity_operation_count",
            "Activity attempts that were sent to a worker.",
            activity,
            status,
        )
        self.handover_latency = latency(
            "activity_operation_latency",
            "that an activity attempt waited for a worker.",
            activity,
            status,
        )
        self.activities = counter(
            "activity_execution_count",
            "Activity attempts that succeeded, failed, or were lost with their worker.",
            activity,
            status,
        )
        self.activity_latency = latency(
            "activity_execution_latency",
            "from sending an activity to a worker to its answer or its loss.",
            activity,
            status,
        )
        self.size_ratio = ratio(
            "payload_size_ratio",
            "The stored size of each workflow turn, divided by --max-body-size.",
            workflow,
        )
        self.history_ratio = registry.histogram(
            PREFIX + "history_size_ratio",
            "The size of a workflow's history at each turn, divided by its nearest limit.",
            (*RATIO_BUCKETS, 0.2, 0.8),
            workflow,
        )
        self.history_events = registry.histogram(
            PREFIX + "history_event_count",
            "The number of events in a workflow's history at each turn.",
            EVENT_BUCKETS,
            workflow,
        )
        self.suggestions = counter(
            "continue_as_new_suggested_total",
            "Workflow executions that were advised to continue as new.",
            "reason",
        )
        self.stalled = gauge(
            "stalled_instances",
            "Stalled workflows of the whole app. Every replica reports the same number.",
            "reason",
        )
        self.activity_size_ratio = ratio(
            "activity_payload_size_ratio",
            "The stored size of each activity request, divided by --max-body-size.",
            workflow,
            activity,
        )
        self.routes = counter(
            "completion_route_count",
            "Workers' answers that were passed on to the sidecar that gave out the work.",
            "task_type",
            "route",
        )
        self.schedule_runs = counter(
            "schedule_run_count",
            "Due times and triggers of each schedule, by outcome: started, missed or overlapped.",
            "schedule",
            "outcome",
        )
        self.schedule_problems = counter(
            "schedule_problem_count",
            "Times that a schedule's start was refused, or that the schedule was found unreadable.",
            "schedule",
            "cause",
        )
        self.access_allowed = counter(
            "acl_action_allowed_total",
            "Calls from other apps that a WorkflowAccessPolicy allowed.",
            *("src_app_id", "type", "operation"),
        )
        self.access_denied = counter(
            "acl_action_denied_total",
            "Calls from other apps that were denied, since no WorkflowAccessPolicy allows them.",
            *("src_app_id", "type", "operation"),
        )
        self.undelivered = gauge(
            "undelivered_messages",
            "Calls and results that this sidecar has yet to deliver to the target app.",
            "target_app_id",
        )
        self.schedulers_connected = gauge(
            "schedulers_connected", "Schedulers that this sidecar exchanges reminders with."
        )
        self.backlog = gauge(
            "backlog",
            "Turns and activities in this sidecar that are running, waiting or held by a limit.",
            "state",
        )
        self.backlog_oldest = gauge(
            "backlog_oldest_wait_seconds",
            "Seconds that the oldest turn or activity that is queued in this sidecar has waited.",
        )

        def of_limit(name: str, description: str) -> Gauge:
            return gauge(f"limit_{name}", description, "kind", "name")

        self.limit_configured = of_limit(
            "configured", "The app-wide concurrency limit that this sidecar's Configuration sets."
        )
        self.limit_effective = of_limit(
            "effective", "The app-wide concurrency limit in force, after rounding to equal shares."
        )
        self.limit_permits = of_limit(
            "permits", "Turns or activities that this sidecar may run at once under this limit."
        )
        self.limit_in_flight = of_limit(
            "in_flight", "Turns or activities under this limit that this sidecar's workers have."
        )
        self.limit_waiting = of_limit(
            "waiting", "Turns or activities that are queued under this limit in this sidecar."
        )
        self.limit_oldest = of_limit(
            "oldest_wait_seconds",
            "Seconds that the oldest work queued under this limit in this sidecar has waited.",
        )
        self.of_limits = (
            *(self.limit_configured, self.limit_effective, self.limit_permits),
            *(self.limit_in_flight, self.limit_waiting, self.limit_oldest),
        )
        self.of_max_running = tuple(
            gauge(f"max_running_{name}", f"{what} One replica of the app reports it.", "name")
            for name, what in (
                ("limit", "How many workflows this maxRunning allows."),
                ("running", "Started and unfinished workflows under this maxRunning."),
                ("waiting", "Workflows that are PENDING behind this maxRunning."),
                ("oldest_wait_seconds", "Seconds since the next one to start was created."),
            )
        )
        self.timeouts = counter(
            "timeout_count", "Workflows that were terminated by their policy's timeout.", workflow
        )
        self.duplicate_starts = counter(
            "duplicate_start_count", "Starts that were refused because their instance ID was taken."
        )

        def of_rate(name: str, description: str) -> Gauge:
            return gauge(f"rate_limit_{name}", description, "kind", "name")

        self.rate_configured = of_rate(
            "configured", "Hand-overs a second that this rateLimit allows the whole app."
        )
        self.rate_share = of_rate(
            "share", "Hand-overs a second that this sidecar may now make under this rateLimit."
        )
        self.rate_waiting = of_rate(
            "waiting", "First turns or activities queued under this rateLimit in this sidecar."
        )
        self.rate_oldest = of_rate(
            "oldest_wait_seconds",
            "Seconds that the oldest work queued under this rateLimit in this sidecar has waited.",
        )
        self.priority_waiting = gauge(
            "priority_waiting",
            "Turns or activities that are queued at this priority in this sidecar.",
            *("kind", "priority"),
        )
        self.priority_oldest = gauge(
            "priority_oldest_wait_seconds",
            "Seconds that the oldest work queued at this priority in this sidecar has waited.",
            *("kind", "priority"),
        )
        self.of_policies = (
            *(self.rate_configured, self.rate_share, self.rate_waiting, self.rate_oldest),
            *(self.priority_waiting, self.priority_oldest),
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
