"""Raises an exception that no code expects, at any await of a sidecar or a scheduler."""

import asyncio
from collections import Counter

_NOT_EXCEPTION_SAFE = ("Lock.acquire", "Semaphore.acquire", "TaskGroup.__aexit__")
"""asyncio never raises an error at these awaits, and would corrupt its own state if it did."""


class Bug(Exception):
    """Stands for a mistake in Perdure or in a library."""


def is_injected(error):
    if isinstance(error, BaseExceptionGroup):
        return all(map(is_injected, error.exceptions))
    return isinstance(error, Bug)


def awaiting(task):
    """The lines of Perdure's code at which a task is suspended, outermost first."""
    lines, coro = [], task.get_coro()
    while frame := getattr(coro, "cr_frame", None):
        if frame.f_code.co_qualname in _NOT_EXCEPTION_SAFE:
            return ()
        if frame.f_globals["__name__"].startswith("perdure"):
            lines.append((frame.f_code.co_qualname, frame.f_lineno))
        coro = coro.cr_await
    return tuple(lines)


def resume_with_error(handle, strikes):
    """If this callback resumes a task at an await that `strikes` picks, that await raises."""
    task = getattr(handle._callback, "__self__", None)
    if not isinstance(task, asyncio.Task) or not handle._args or handle._args[0].cancelled():
        return
    if (where := awaiting(task)) and strikes(where):
        handle._args[0].exception()  # Or asyncio would complain that nobody had read it.
        failed = task.get_loop().create_future()
        failed.set_exception(Bug(f"at {where[-1]}"))
        handle._args = (failed,)


class RandomAwaits:
    """Picks a share of all awaits, and strikes each of those a few times.

    Striking all of them would always hit a loop first, and the restart that follows would hide
    whatever else was left half done. A busy await is struck ever more rarely, for the same reason.
    """

    def __init__(self, rng, share):
        self._rng = rng
        self._share = share
        self._picked = {}
        self._passes = Counter()

    def __call__(self, where):
        if where not in self._picked:
            self._picked[where] = self._rng.random() < self._share
        self._passes[where] += 1
        return self._picked[where] and self._rng.random() < 0.6 / self._passes[where]


class FirstAwaitIn:
    """Strikes once, in the named function or anything that it has called."""

    def __init__(self, function):
        self._function = function
        self.struck = False

    def __call__(self, where):
        if self.struck or not any(name == self._function for name, _ in where):
            return False
        self.struck = True
        return True
