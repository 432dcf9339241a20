"""Logs of one line a record, as `key=value` pairs or as JSON, with the keys that daprd uses."""

import json
import logging
import os
import re
import sys
from collections.abc import Mapping
from datetime import UTC, datetime

from perdure.shortening import shortened

MAX_FIELD_CHARACTERS = 8192

LEVELS: Mapping[str, int] = {
    "debug": logging.DEBUG,
    "info": logging.INFO,
    "warn": logging.WARNING,
    "warning": logging.WARNING,
    "error": logging.ERROR,
    "fatal": logging.CRITICAL,
}

_OUR_PACKAGES = tuple(
    f"perdure{part}" for part in ("", "_cli", "_sidecar", "_scheduler", "_operator")
)
_NOT_EXTRA = frozenset(vars(logging.makeLogRecord({}))) | {"message", "asctime"}
_BARE = re.compile(r"[\w./@:+,-]+", re.ASCII)


def configure(level: str, as_json: bool, **constant_fields: object) -> None:
    """Sends all logging to standard error. `level` is a key of `LEVELS`, in any case."""
    threshold = LEVELS.get(level.lower())
    if threshold is None:
        raise ValueError(f"{level!r} is not a log level. Use debug, info, warn, error or fatal.")
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(Formatter(as_json, constant_fields))
    # Below warnings, libraries print requests, and so payloads and secrets.
    logging.basicConfig(handlers=[handler], level=max(threshold, logging.WARNING), force=True)
    for package in _OUR_PACKAGES:
        logging.getLogger(package).setLevel(threshold)
    logging.captureWarnings(True)
    # gRPC's core writes its notices itself, in a format of its own. It reads this when loaded.
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")


def printable(text: str) -> str:
    """Escapes whatever could break a line or drive a terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else json.dumps(char)[1:-1] for char in text)


class Formatter(logging.Formatter):
    """Formats a log record as exactly one line, with its `extra` fields and any traceback.

    A field that is too long is cut. `configure` installs it for the whole process.
    """

    def __init__(self, as_json: bool, constant_fields: Mapping[str, object]) -> None:
        super().__init__()
        self._as_json = as_json
        self._constant_fields = constant_fields

    def format(self, record: logging.LogRecord) -> str:
        moment = datetime.fromtimestamp(record.created, UTC)
        fields: dict[str, object] = {
            "time": moment.strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
            "level": "fatal" if record.levelno >= logging.CRITICAL else record.levelname.lower(),
            "msg": record.getMessage(),
            "scope": record.name,
        }
        extra = {key: value for key, value in vars(record).items() if key not in _NOT_EXTRA}
        for key, value in {**self._constant_fields, **extra}.items():
            fields[f"fields.{key}" if key in fields else key] = value
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        for key, value in fields.items():
            if len(text := str(value)) > MAX_FIELD_CHARACTERS:
                fields[key] = shortened(text, MAX_FIELD_CHARACTERS)
        if self._as_json:
            return json.dumps(fields, default=str)
        return " ".join(f"{key}={_quoted(value)}" for key, value in fields.items())


def _quoted(value: object) -> str:
    text = str(value).lower() if isinstance(value, bool) else str(value)
    return text if _BARE.fullmatch(text) else printable(json.dumps(text, ensure_ascii=False))
