"""Ways for a worker or a store to misbehave at one chosen moment."""

import asyncio

from perdure_sidecar.core.records import Section
from tests.simulation.loop import outside, until


class HeldTurns:
    """Keeps a worker's answers to turns back, until the test lets them through."""

    def __init__(self, sidecar):
        self._sidecar = sidecar
        self.answers = []
        sidecar.worker.meddle = self.answers.append

    async def caught(self, number=1, within=5):
        await until(lambda: len(self.answers) >= number, within)

    async def pass_one(self):
        sidecar = self._sidecar
        await sidecar.process.call(sidecar.engine.turn_answered, self.answers.pop(0), "worker")

    def stop_holding(self):
        self._sidecar.worker.meddle = lambda response: response

    async def release(self):
        self.stop_holding()
        while self.answers:
            await self.pass_one()


class CrashingWorkers:
    """Until `stop`, each worker dies of its first turn. Its successor is connected by then."""

    def __init__(self, sidecar):
        self._sidecar = sidecar
        self._doom(sidecar.worker)

    def stop(self):
        self._sidecar.worker.meddle = lambda response: response

    def _doom(self, worker):
        def die(response):
            self._doom(successor := self._sidecar.start_worker())
            outside(_hand_over(worker, successor))

        worker.meddle = die


async def replace_worker(sidecar):
    """Kills the worker, but never leaves the sidecar without one."""
    await _hand_over(sidecar.worker, sidecar.start_worker())


async def _hand_over(worker, successor):
    await until(lambda: successor.connected, 1)
    worker.kill()


def refuse_commits(sidecar, number):
    """The next `number` commits are lost on their way to the store."""
    left = iter(range(number))
    sidecar.link.refuses = lambda method, *_: method == "commit" and next(left, None) is not None


def refuse_loads(sidecar):
    sidecar.link.refuses = lambda method, *_: method == "load"


def refuse_nothing(sidecar):
    sidecar.link.refuses = lambda *_: False


def after_commit(store, matches, act):
    """Acts once the store has applied a write, and before its writer hears of that."""
    commit, happened = store.commit, asyncio.Event()

    async def watched(write):
        await commit(write)
        if not happened.is_set() and matches(write):
            happened.set()
            act()

    store.commit = watched
    return happened


def writes_to(write, section: Section):
    return any(entry[0] == section for entry in write.put)
