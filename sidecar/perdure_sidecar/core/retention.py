"""The time by which retention is measured, which is real time even in a sidecar that skips time."""

from perdure.instants import SECOND, after
from perdure_sidecar.core.draft import Draft
from perdure_sidecar.core.policy import Policy

MAX_SKIPPED = 200 * 365 * 24 * 3600 * SECOND
"""How far ahead of real time the clock can get. Go's nanoseconds overflow not long after."""


def shift(policy: Policy) -> int:
    """What to add to the clock's time to compare it with a stored expiry.

    Where time is skipped, an expiry is stored as its real time plus `MAX_SKIPPED`. No jump reaches
    it, and none has to rewrite it.
    """
    return 0 if policy.skipped is None else MAX_SKIPPED - policy.skipped


def expire_after(draft: Draft, seconds: float) -> None:
    draft.header.expires_at = after(draft.now + shift(draft.policy), max(0, seconds))


def has_expired(draft: Draft) -> bool:
    header = draft.header
    return header.HasField("expires_at") and header.expires_at <= draft.now + shift(draft.policy)
