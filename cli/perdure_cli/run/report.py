"""The lines that `perdure run` itself writes."""

import logging
import sys
from contextlib import suppress

from perdure import logs
from perdure_cli.run.plan import namespace

log = logging.getLogger("perdure_cli.run")


class Report:
    """Writes the supervisor's messages to standard error, one line each, and never fails.

    They share that stream with the sidecars' logs, so they are JSON if those are.
    """

    def __init__(self, as_json: bool, **fields: object) -> None:
        self.as_json = as_json
        if as_json:
            logs.configure("info", True, **fields, namespace=namespace())

    def info(self, message: str) -> None:
        self._write(logging.INFO, message)

    def error(self, message: str) -> None:
        self._write(logging.ERROR, message)

    def _write(self, level: int, message: str) -> None:
        if self.as_json:
            log.log(level, "%s", message)
            return
        with suppress(OSError):  # The terminal may be gone, and the children still need stopping.
            sys.stderr.write(f"perdure run: {logs.printable(message)}\n")
            sys.stderr.flush()
