"""Reads an export, one line at a time."""

import codecs
import io
import json
from collections.abc import Iterator
from functools import partial
from typing import Any

from perdure_sidecar.core import exports
from perdure_sidecar.core.exports import Export, Unreadable

MAX_LINE_CHARACTERS = 512 << 20
MOST_DAMAGED_LINES = 20
"""If a file begins with this many, it is some other kind of file."""


class Unusable(Exception):
    """The file as a whole cannot be replayed. The message gives the cause and the remedy."""


def histories(source: Any) -> Iterator[tuple[int, Export | Unreadable]]:
    """Yields each line's number with its history, or with what is wrong with it."""
    source = io.BufferedReader(source)
    # Windows PowerShell's `>` writes UTF-16.
    is_wide = source.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    text = io.TextIOWrapper(
        source, *(("utf-16", "replace") if is_wide else ("utf-8", "surrogateescape"))
    )
    damaged, has_history = list[str](), False
    for number, line in enumerate(iter(partial(text.readline, MAX_LINE_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_LINE_CHARACTERS:
            raise Unusable(
                f"Line {number} has over {MAX_LINE_CHARACTERS:,} characters. Leave it out."
            )
        if not (stripped := line.lstrip("\ufeff").strip()):  # Joined files have several BOMs.
            continue
        found = _read(stripped)
        if isinstance(found, Export):
            has_history = True
        elif not has_history:
            damaged.append(f"Line {number}: {found}")
            if len(damaged) == MOST_DAMAGED_LINES:
                break
        yield number, found
    if not has_history:
        advice = damaged[0] if damaged else "Check the export's filters, and that it succeeded."
        raise Unusable(f"The file has no history that can be replayed. {advice}")


def _read(line: str) -> Export | Unreadable:
    try:
        return exports.read(json.loads(line))
    except Unreadable as error:
        return error
    except (ValueError, RecursionError):
        return Unreadable(
            "It is not JSON, and may have been cut short. Export it again, and keep each history "
            "on one line."
        )
