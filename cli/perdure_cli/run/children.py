"""Starts the processes of a run, and makes sure that none outlives it."""

import asyncio
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

# -P keeps the app's own modules, in the working directory, from shadowing ours.
PERDURE = (sys.executable, "-P", "-m", "perdure_cli")

_LEFTOVER_TIMEOUT_SECONDS = 2.0
"""Seconds from asking what an app has left behind to stop, to killing it."""

# A shell whose input ends only if `perdure run` is killed. Its last line then lists the processes
# that would be orphans: first those that use the others, and after a slash the rest. Each of the
# two sets gets SIGTERM, and SIGKILL after 10 s.
_WATCHDOG = """
while read -r line; do targets=$line; done
exec >/dev/null 2>&1
for stage in "${targets%/*}" "${targets#*/}"; do
  kill -s TERM -- $stage
  left=100
  for target in $stage; do
    while kill -s 0 -- "$target"; do
      [ $((left -= 1)) -gt 0 ] || { kill -s KILL -- "$target"; break; }
      sleep 0.1
    done
  done
done
"""


class Child:
    """One process that `Children` has started. A signal to one that has ended does nothing."""

    def __init__(self, process: asyncio.subprocess.Process, *, leads_group: bool) -> None:
        self.pid = process.pid
        self.target = -process.pid if leads_group else process.pid
        """A negative id names a process group, which also holds what the process starts."""
        self._process = process
        self.ended = asyncio.create_task(self._wait())
        """Its exit status, as a shell reports it, once what it left behind has ended too."""

    @property
    def is_running(self) -> bool:
        return self._process.returncode is None

    async def wait(self) -> int:
        """Awaits `ended`, and leaves it intact if the caller is cancelled."""
        return await asyncio.shield(self.ended)

    def send(self, number: int, *, to_group: bool = True) -> None:
        if self.is_running:
            _send(self.target if to_group else self.pid, number)

    async def _wait(self) -> int:
        code = await self._process.wait()
        if self.target < 0:
            kill_at = time.monotonic() + _LEFTOVER_TIMEOUT_SECONDS
            _send(self.target, signal.SIGTERM)
            # They are not our children, so nothing reports their exit.
            while _send(self.target, 0) and time.monotonic() < kill_at:  # noqa: ASYNC110
                await asyncio.sleep(0.02)
            _send(self.target, signal.SIGKILL)
        return 128 - code if code < 0 else code


class Children:
    """Starts the supervisor's processes, and has a watchdog end them if the supervisor is killed.

    The watchdog holds the descriptors that it is given, such as locks, until they have all ended.
    """

    def __init__(self) -> None:
        self._running: dict[Child, bool] = {}
        self._input: asyncio.StreamWriter | None = None

    async def start_watchdog(self, held: Sequence[int]) -> Child:
        process = await asyncio.create_subprocess_exec(
            *("/bin/sh", "-c", _WATCHDOG),
            stdin=subprocess.PIPE,
            pass_fds=held,
            start_new_session=True,
        )
        self._input = process.stdin
        return Child(process, leads_group=False)

    async def start(self, command: Sequence[str], *, stops_first: bool, **options: Any) -> Child:
        """`options` are those of `subprocess.Popen`. Raises `OSError`."""
        process = await asyncio.create_subprocess_exec(*command, **options)
        child = Child(process, leads_group=options.get("process_group") == 0)
        self._running[child] = stops_first
        self._tell_watchdog()
        child.ended.add_done_callback(lambda _: self._forget(child))
        return child

    def _forget(self, child: Child) -> None:
        """The id of a process that has ended may be given to another."""
        if not child.ended.cancelled():  # If the supervisor fails, the watchdog has to take over.
            del self._running[child]
            self._tell_watchdog()

    def _tell_watchdog(self) -> None:
        stages = (
            " ".join(str(child.target) for child, first in self._running.items() if first == stage)
            for stage in (True, False)
        )
        if self._input and not self._input.is_closing():
            self._input.write("/".join(stages).encode() + b"\n")


def _send(target: int, number: int) -> bool:
    """Whether anything was there to receive it."""
    with suppress(ProcessLookupError, PermissionError):
        os.kill(target, number)
        return True
    return False
