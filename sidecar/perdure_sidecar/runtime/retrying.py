"""How soon to ask a blob target again."""

SOONEST = 0.5
LATEST = 30.0


def retry_delay(failing_for: float) -> float:
    """An outage is noticed to be over within a quarter of its length."""
    return min(LATEST, max(SOONEST, failing_for / 4))
