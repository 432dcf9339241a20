"""An event loop on a virtual clock that can pause and kill the processes that share it."""

import asyncio
import contextvars
import logging
import math
from collections import deque

import async_solipsism

from perdure.instants import SECOND
from tests.simulation.bugs import resume_with_error

EPOCH = 1_800_000_000 * SECOND

_PROCESS = contextvars.ContextVar("process")


class Gone(Exception):
    """The process that was called has died."""


class _Ready(deque):
    """The loop's queue of callbacks. It sets aside those of processes that are not running."""

    def __init__(self, loop):
        super().__init__()
        self._nothing = asyncio.Handle(int, (), loop)
        self._nothing.cancel()
        self._loop = loop
        self._callbacks = 0
        self._looked_at = None

    def popleft(self):
        handle = super().popleft()
        self._check_time_passes(handle)
        process = handle._context.get(_PROCESS)
        if process is None:
            return handle
        if process.running:
            if process.bugs:
                resume_with_error(handle, process.bugs)
            return handle
        process.held.append(handle)
        return self._nothing

    def _check_time_passes(self, handle):
        self._callbacks += 1
        if self._callbacks % 200_000 == 0:
            if self._looked_at == self._loop.time():
                raise RuntimeError(f"Something spins without ever waiting: {handle}")
            self._looked_at = self._loop.time()


class VirtualLoop(async_solipsism.EventLoop):
    def __init__(self):
        super().__init__()
        self._ready = _Ready(self)
        self.processes = []
        self._selector.clock.advance = self._advance
        # A dead process's tasks must not be collected: that would run their `finally` blocks.
        self._tasks = {}
        self.set_task_factory(self._keep_task)

    def _advance(self, seconds):
        """Rounds up, so that a sleep never ends before its time."""
        self._selector.clock._ticks += math.ceil(seconds * SECOND)

    def _keep_task(self, loop, coro, **options):
        task = asyncio.Task(coro, loop=loop, **options)
        self._tasks[task] = None
        task.add_done_callback(self._tasks.pop, context=contextvars.Context())
        return task

    async def unwind(self):
        """Ends every other task, those of dead processes included."""
        logging.disable()  # What the dead say on their way out is of no interest.
        while others := [task for task in self._tasks if task is not asyncio.current_task()]:
            for process in self.processes:
                process.alive = True
                process.resume()
            for task in others:
                task.cancel()
            await asyncio.wait(others, timeout=1)
        logging.disable(logging.NOTSET)


class Process:
    """Whatever is started through it, and whatever that starts, stops when it does."""

    def __init__(self, name, skew=0.0):
        self.name = name
        self.skew = skew
        self.alive = True
        self.running = True
        self.held = []
        self.bugs = None
        """Is asked, for each await that ends, whether it should raise."""
        self._loop = asyncio.get_running_loop()
        self._loop.processes.append(self)
        self._calls = {}
        self._context = contextvars.Context()
        self._context.run(_PROCESS.set, self)

    # It is its own `Clock`.
    def now(self):
        return EPOCH + round((self._loop.time() + self.skew) * SECOND)

    def monotonic(self):
        return self._loop.time()

    def spawn(self, coro):
        return self._loop.create_task(coro, context=self._context.copy())

    def soon(self, callback, *args, delay=0):
        self._loop.call_later(delay, callback, *args, context=self._context.copy())

    async def call(self, function, *args, **kwargs):
        """Runs a coroutine function in this process, as a request from outside would."""
        if not self.alive:
            raise Gone(self.name)

        async def serve():
            try:
                result = await function(*args, **kwargs)
            except Exception as error:
                if not reply.done():
                    reply.set_exception(error)
            else:
                if not reply.done():
                    reply.set_result(result)

        reply = self._loop.create_future()
        self._calls[reply] = None
        task = self.spawn(serve())
        try:
            return await reply
        finally:
            del self._calls[reply]
            self.soon(task.cancel)

    def pause(self):
        self.running = False

    def resume(self):
        if self.alive:
            self.running = True
            self._loop._ready.extend(self.held)
            self.held = []

    def kill(self):
        self.alive = self.running = False
        for reply in self._calls:
            if not reply.done():
                reply.set_exception(Gone(self.name))


def outside(coro):
    """A task that belongs to no process, such as a request that is already on the wire."""
    return asyncio.get_running_loop().create_task(coro, context=contextvars.Context())


def run(main):
    """Runs a coroutine function on a fresh virtual loop."""

    async def and_unwind():
        try:
            return await main()
        finally:
            await asyncio.get_running_loop().unwind()

    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        return runner.run(and_unwind())


async def until(condition, within, what=None):
    """Virtual seconds pass for nothing, so this can afford to look often."""
    deadline = asyncio.get_running_loop().time() + within
    while not (result := condition()):
        assert asyncio.get_running_loop().time() < deadline, (
            f"not within {within} s: {what() if what else condition}"
        )
        await asyncio.sleep(0.05)
    return result
