"""What a row works with: its sizes, a scratch directory, and sidecars that end when it does."""

import itertools
import os
import pstats
import signal
import sys
import tempfile
import time
import traceback
from contextlib import ExitStack
from pathlib import Path

from benchmarks.results import Result
from tests.support.sidecar import Sidecar
from tests.support.waiting import TIMEOUT_SECONDS

ROOT = Path(__file__).parents[1]


class Bench(ExitStack):
    def __init__(self, options):
        super().__init__()
        self.rounds, self.users, self.scale = options.rounds, options.users, options.scale
        self._profile, self._profiles = options.profile, itertools.count(1)
        self.profiling = options.profile is not None
        self.against, self.daprd = (
            getattr(options, "against", None),
            getattr(options, "daprd", None),
        )
        """A commit and a program to compare with, which only `python -m benchmarks` offers."""
        self._directories = itertools.count()
        scratch = tempfile.TemporaryDirectory(prefix="benchmark-", dir=options.directory.absolute())
        self._scratch = Path(self.enter_context(scratch))

    def scaled(self, count, least=1):
        return max(least, round(count * self.scale))

    def directory(self):
        path = self._scratch / str(next(self._directories))
        path.mkdir()
        return path

    def sidecar(self, **settings):
        """On SQLite, and not started yet."""
        sidecar = Sidecar(self.directory(), **settings)
        self.callback(sidecar.kill)
        return sidecar

    def start(self, sidecar, name):
        """Starts a sidecar, under the profiler if that was asked for."""
        if not self.profiling:
            return sidecar.start()
        number = next(self._profiles)
        path = f"{self._profile.absolute()}{f'.{number}' if number > 1 else ''}"
        command = sidecar._command()
        position = command.index("perdure_cli")
        command[position : position + 1] = ["benchmarks.profiled", path]
        sidecar._command = lambda: command
        sidecar.env["PYTHONPATH"] = str(ROOT)
        os.kill(sidecar.start().pid, signal.SIGUSR1)
        self.callback(_save_profile, sidecar, name, path)
        return sidecar

    def log_endings(self):
        """For a row that failed, whose logs are about to be removed."""
        logs = {path: path.read_text(errors="replace") for path in self._scratch.rglob("*.log")}
        return "".join(
            f"--- {path.relative_to(self._scratch)}\n{text[-1000:]}\n"
            for path, text in sorted(logs.items())
            if text
        )


def measure(row, options):
    """A row that fails is a result too, so that the others still run."""
    with Bench(options) as bench:
        try:
            return row(bench)
        except Exception as error:
            print(bench.log_endings(), traceback.format_exc(), sep="", file=sys.stderr)
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            return Result(failure=f"{type(error).__name__}: {error}".splitlines()[0])


def seconds_to_ready(sidecar):
    """Kills it, and times a start. `Sidecar.start` looks too seldom for that."""
    sidecar.kill()
    began = time.perf_counter()
    sidecar.launch()
    while not sidecar._healthy():
        if time.perf_counter() - began > TIMEOUT_SECONDS:
            raise TimeoutError(f"The sidecar was not ready after {TIMEOUT_SECONDS} s.")
        time.sleep(0.01)
    return time.perf_counter() - began


def _save_profile(sidecar, name, path):
    if sidecar.running:
        sidecar.stop()
        print(f"Profile of {name}:")
        pstats.Stats(path).strip_dirs().sort_stats("tottime").print_stats(25)
