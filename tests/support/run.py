"""The real `perdure run` in the background, with its output in files."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.sidecar import PERDURE, clean_environment
from tests.support.waiting import TIMEOUT_SECONDS, eventually

EXAMPLES = Path(__file__).parents[2] / "examples"


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


class Run:
    """Ends everything that it has started. `perdure` runs another command in the same setting."""

    def __init__(self, directory, *arguments, env=None):
        self._directory = directory
        self._env = clean_environment() | (env or {})
        self._env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{self._env['PATH']}"
        self._env["XDG_RUNTIME_DIR"] = str(directory)  # It sees no other test's sidecars.
        number = len(list(directory.glob("run-*.out")))
        self._output, self._errors = (directory / f"run-{number}.{x}" for x in ("out", "err"))
        with self._output.open("w") as output, self._errors.open("w") as errors:
            self.process = psutil.Popen(
                [*PERDURE, "run", *map(str, arguments)],
                cwd=directory,
                env=self._env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=errors,
            )
        self._seen = set()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill_everything()
        print(f"{self.output[-4000:]}\n{self.errors[-6000:]}")  # pytest shows this on a failure.

    @property
    def output(self):
        return self._output.read_text()

    @property
    def errors(self):
        return self._errors.read_text()

    def says(self, text, times=1):
        def check():
            ended = self.process.poll() is not None
            found = (self.output + self.errors).count(text) >= times
            if ended and not found:
                raise RuntimeError(f"perdure run ended without saying {text!r}.")
            return found

        eventually(check)
        self.descendants()

    def descendants(self):
        """Includes those seen earlier, which may have become orphans."""
        with suppress(psutil.NoSuchProcess):
            self._seen.update(self.process.children(recursive=True))
        return list(filter(is_alive, self._seen))

    def child(self, *words):
        (found,) = (p for p in self.descendants() if set(words) <= set(p.cmdline()))
        return found

    def kill_everything(self):
        for process in [*self.descendants(), self.process]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.status()

    def status(self):
        """Also checks that nothing is left behind."""
        status = self.process.wait(TIMEOUT_SECONDS)
        eventually(lambda: not self.descendants())
        assert "Traceback" not in self.errors
        return status

    def perdure(self, *arguments):
        return subprocess.run(
            [*PERDURE, *map(str, arguments)],
            cwd=self._directory,
            env=self._env,
            capture_output=True,
            text=True,
            timeout=TIMEOUT_SECONDS,
        )
