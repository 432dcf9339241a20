"""A guard for loops that catch what a `TaskGroup` raises."""

import asyncio


def raise_if_cancelled() -> None:
    """Before Python 3.13, a group that is failing swallows a cancellation of its parent task."""
    if (task := asyncio.current_task()) and task.cancelling():
        raise asyncio.CancelledError
