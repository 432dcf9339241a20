"""Waits for whichever comes first: the end of one of several coroutines, or a time limit."""

import asyncio
from collections.abc import Awaitable, Coroutine
from contextlib import suppress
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


async def wait_at_most(seconds: float, awaited: Awaitable[object]) -> None:
    """Returns when `awaited` is done, or cancels it and returns when the time is up."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await awaited


def raise_if_cancelled() -> None:
    """For a loop that has to catch what a `TaskGroup` raises."""
    if (task := asyncio.current_task()) and task.cancelling():
        raise asyncio.CancelledError
