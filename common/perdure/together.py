"""Runs coroutines that make sense only together."""

import asyncio
from collections.abc import Coroutine
from typing import Any


async def until_one_ends(*work: Coroutine[Any, Any, object]) -> None:
    """Cancels the rest when one ends, and raises the error of the first listed that had one.

    A `TaskGroup` that is cancelled while a task fails raises only the failure, so a loop that
    retries around it can never be stopped. Here the cancellation wins. A `TaskGroup` also
    ignores a task that ends in a cancellation which nobody asked for, as it does when it awaits a
    cancelled future or gRPC call. Here that is an error.
    """
    tasks = [asyncio.create_task(each) for each in work]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        outcomes = await asyncio.gather(*tasks, return_exceptions=True)
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise outcome
    for task in tasks:
        if task.cancelled() and not task.cancelling():
            raise RuntimeError(f"{task.get_coro()} awaited something that had been cancelled.")


def raise_if_cancelled() -> None:
    """For a loop that has to catch what a `TaskGroup` raises."""
    if (task := asyncio.current_task()) and task.cancelling():
        raise asyncio.CancelledError
