"""How a sidecar's caches and budgets follow the memory that it may use."""

from contextlib import suppress
from pathlib import Path

BASE_BYTES = 96 << 20
"""About what a sidecar in a cluster uses when it holds no workflow."""
SMALLEST_SAFE_BYTES = 192 << 20
FULL_SIZE_BYTES = 512 << 20
"""From this limit up, every cache and budget has its full size."""
_SMALLEST_SHARE = 1 / 16
_LIMIT_FILES = ("memory.max", "memory/memory.limit_in_bytes")
"""In version 2 of control groups, and in version 1. A container sees its own group at the root."""


def container_limit(root: Path = Path("/sys/fs/cgroup")) -> int:
    """In bytes. It is 0, or a huge number, if there is none."""
    for name in _LIMIT_FILES:
        with suppress(OSError, ValueError):
            return int((root / name).read_text())
    return 0


def share_under(limit: int) -> float:
    """The part of its full size that each cache and budget gets."""
    share = (limit - BASE_BYTES) / (FULL_SIZE_BYTES - BASE_BYTES)
    return min(1.0, max(share, _SMALLEST_SHARE)) if limit else 1.0


def warning_about(limit: int) -> str | None:
    if not 0 < limit < SMALLEST_SAFE_BYTES:
        return None
    return (
        f"The sidecar's memory limit is {limit >> 20} MiB, and it needs about {BASE_BYTES >> 20} "
        "MiB when idle, so a burst of work or large payloads can get it killed. Raise the limit to "
        f"at least {SMALLEST_SAFE_BYTES >> 20}Mi."
    )
