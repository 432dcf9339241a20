"""Prints tables, documents and times. Control characters in user data are always escaped."""

import json
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from enum import StrEnum
from typing import Annotated

import typer

from perdure.logs import printable

_COLOURS = {
    "RUNNING": "cyan",
    "COMPLETED": "green",
    "FAILED": "red",
    "STALLED": "red",
    "SUSPENDED": "yellow",
    "TERMINATED": "magenta",
}
_UNITS = (("d", 86400), ("h", 3600), ("m", 60), ("s", 1))


class Format(StrEnum):
    """The values of `--output`: a short or wide view for people, or YAML or JSON for programs."""

    SHORT = "short"
    WIDE = "wide"
    YAML = "yaml"
    JSON = "json"


Output = Annotated[Format, typer.Option("--output", "-o", help="The form of the output.")]


def say(line: str) -> None:
    typer.echo(printable(line))


def note(line: str) -> None:
    """Prints a line to standard error, so that it stays out of piped output."""
    typer.echo(printable(line), err=True)


def print_document(document: object, form: str) -> None:
    """Both forms are written in ASCII, with everything else as an escape."""
    if form == Format.JSON:
        typer.echo(json.dumps(document, indent=2))
    else:
        import yaml

        typer.echo(yaml.safe_dump(document, sort_keys=False), nl=False)


def print_table(columns: Mapping[str, str], rows: Sequence[Mapping[str, object]]) -> None:
    """`columns` maps headings to keys. A row is one line however long, so that grep works."""
    from rich.cells import cell_len

    lines = [list(columns), *([_cell(row[key]) for key in columns.values()] for row in rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = (
            (coloured(text) if heading == "STATUS" else text) + " " * (width - cell_len(text))
            for heading, text, width in zip(columns, line, widths, strict=True)
        )
        typer.echo("  ".join(cells).rstrip())


def _cell(value: object) -> str:
    return "-" if value in (None, "") else printable(str(value))


def coloured(status: str) -> str:
    return typer.style(status, fg=_COLOURS[status]) if status in _COLOURS else status


def clipped(text: str, characters: int) -> str:
    return text if len(text) <= characters else text[: characters - 3] + "..."


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def to_the_second(time: str) -> str:
    return time.partition(".")[0].removesuffix("Z") + "Z"


def seconds_since(time: str, now: datetime | None = None) -> float:
    return ((now or datetime.now(UTC)) - datetime.fromisoformat(time)).total_seconds()


def relative(time: str, now: datetime | None = None) -> str:
    seconds = seconds_since(time, now)
    return f"{duration(seconds)} ago" if seconds >= 0 else f"in {duration(-seconds)}"


def duration(seconds: float) -> str:
    """In its two largest units, such as 3h5m."""
    if seconds < 1:
        return f"{max(int(seconds * 1000), 0)}ms"
    left, parts = int(seconds), list[str]()
    for unit, length in _UNITS:
        count, left = divmod(left, length)
        if count or parts:
            parts.append(f"{count}{unit}" if count else "")
    return "".join(parts[:2])


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{round(count, 1):g} {unit}"
        count /= 1024
    return f"{round(count, 1):g} GiB"
