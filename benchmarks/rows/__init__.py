"""The rows. Each takes a `Bench` and returns a `Result`, and its docstring is its heading."""

from benchmarks.rows import (
    comparison,
    dashboard,
    exhaustion,
    growth,
    importing,
    large_requests,
    memory_limit,
    outage,
    overload,
    relay,
    replay,
    resting,
    retained,
    scheduler,
    skipping,
    throughput,
    waiting,
)

ROWS = {
    "sqlite": throughput.sqlite,
    "go": throughput.go,
    "default": throughput.default,
    "signing": throughput.signing,
    "cluster": throughput.cluster,
    "peers": throughput.peers,
    "growth": growth.growth,
    "waiting": waiting.waiting,
    "exhaustion": exhaustion.exhaustion,
    "memory-limit": memory_limit.memory_limit,
    "idle": resting.idle,
    "sleeping": resting.sleeping,
    "retained": retained.retained,
    "scheduler": scheduler.reminders,
    "stored": scheduler.stored,
    "overload": overload.overload,
    "outage": outage.outage,
    "large-requests": large_requests.large_requests,
    "relay": relay.relay,
    "import": importing.importing,
    "skip-time": skipping.skip_time,
    "replay": replay.replay,
    "dashboard": dashboard.dashboard,
}
UNPROFILED = (
    "idle",
    "sleeping",
    "retained",
    "scheduler",
    "stored",
    "outage",
    "import",
    "skip-time",
    "replay",
)
"""These put no sidecar under load."""


def select(names):
    """The rows to run for what `--only` was given."""
    compared = comparison.rows_for(name for name in names if name not in ROWS)
    return compared | {name: ROWS[name] for name in names if name in ROWS}
