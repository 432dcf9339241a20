"""Copies the output of a run file's processes to the console and to log files."""

import os
import re
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import BinaryIO
from urllib.parse import quote

from perdure_cli.run.plan import CONSOLE, FILE, AppPlan

_LONGEST_LINE = 1 << 16
"""Bytes. A longer line is split."""
_END = b"\0end of output\0\n"
"""Ends the copying, even if a process that the app detached still holds the pipe."""
_COLOUR = re.compile(rb"\x1b\[[\d;]*m")
_ALWAYS_SHOWN = {
    "perdure": re.compile(rb'^(?!.*?level"?[=:] ?"?(debug|info)\b)'),
    # daprd logs several errors a second while Dapr's scheduler or placement service is away.
    "daprd": re.compile(rb'level"?[=:] ?"?fatal\b|^panic:|^unknown flag'),
}
"""The lines that reach the console even if the log goes only to a file."""
_console_lock = threading.Lock()


@contextmanager
def labelled_output(plan: AppPlan, source: str) -> Iterator[int]:
    """Yields a descriptor for the output of `source`, which is app, perdure or daprd.

    All that was written has been copied when it ends. Raises `OSError` if the file cannot be made.
    """
    is_app = source == "app"
    destination = plan.app_log if is_app else plan.sidecar_log
    label = f"== {source.upper()} - {plan.app_id} == ".encode()
    if not is_app and plan.flag("log-as-json") == "true":
        label = b""  # Each line names its app, and stays JSON.

    def copy(pipe: BinaryIO, file: BinaryIO | None) -> None:
        held = b""
        for piece in iter(partial(pipe.readline, _LONGEST_LINE), b""):
            chunk, held = held + piece, b""
            if not chunk.endswith(b"\n"):  # The split may have fallen inside `_END`.
                chunk, held = chunk[: -len(_END)], chunk[-len(_END) :]
            if text := chunk.removesuffix(_END):
                line = text.removesuffix(b"\n") + b"\n"
                # Neither a full disk nor a closed console may leave a process blocked on its pipe.
                if file:
                    with suppress(OSError):
                        file.write(_COLOUR.sub(b"", line))
                if destination != FILE or (not is_app and _ALWAYS_SHOWN[source].search(line)):
                    with suppress(OSError), _console_lock:
                        console = (sys.stdout if is_app else sys.stderr).buffer
                        console.write(label + line)
                        console.flush()
            if text != chunk:
                break

    with ExitStack() as stack:
        file = None
        if destination != CONSOLE:
            plan.log_directory.mkdir(parents=True, exist_ok=True)
            name = f"{quote(plan.app_id, safe='')}_{source}_{time.strftime('%Y%m%d%H%M%S')}.log"
            file = stack.enter_context(open(plan.log_directory / name, "ab", buffering=0))
        reader, writer = os.pipe()
        stack.callback(os.close, writer)
        pipe = stack.enter_context(open(reader, "rb"))
        thread = threading.Thread(target=copy, args=(pipe, file), daemon=True)
        thread.start()
        stack.callback(thread.join)
        stack.callback(os.write, writer, _END)
        yield writer
