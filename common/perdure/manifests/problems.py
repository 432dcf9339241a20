"""The problems and warnings found in manifests, and how they are printed."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

from perdure.logs import printable

KeyPath: TypeAlias = tuple[str | int, ...]

_MOST_SHOWN = 50


def shortened(text: str) -> str:
    return text if len(text) <= 80 else f"{text[:77]}..."


def quoted(text: str) -> str:
    return repr(shortened(text))


def dotted(path: KeyPath) -> str:
    steps = (f"[{step}]" if isinstance(step, int) else f".{shortened(step)}" for step in path)
    return "".join(steps).removeprefix(".")


def listed(items: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(items))
    rest = len(distinct) - _MOST_SHOWN
    return ", ".join(distinct[:_MOST_SHOWN]) + (f" and {rest} more" if rest > 0 else "")


@dataclass(frozen=True, slots=True)
class Location:
    """A place in a manifest file, which prints as `file:line` with control characters escaped.

    A `Document` has one for each value, so that checks can say where a problem is.
    """

    file: Path
    line: int | None = None
    """Counted from 1. None stands for the file as a whole."""

    def __str__(self) -> str:
        return printable(f"{self.file}:{self.line}" if self.line else str(self.file))

    def problem(self, cause: str, remedy: str) -> "Problem":
        return Problem(self.file, self.line, cause, remedy)


@dataclass(frozen=True, slots=True)
class Problem:
    """One reason to refuse a manifest, with its place, its cause and its remedy.

    It prints as a single line. Checks add these to `Findings`.
    """

    file: Path
    line: int | None
    cause: str
    remedy: str

    def __str__(self) -> str:
        return printable(f"{Location(self.file, self.line)}: {self.cause}. {self.remedy}")


class ManifestError(Exception):
    """The manifests cannot be used.

    The message has one line for each distinct problem, sorted by file and line, and holds no
    secret. Loaders raise it, and the sidecar and `perdure validate` print it.
    """

    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = sorted(dict.fromkeys(problems), key=lambda p: (p.file, p.line or 0))
        super().__init__(self.problems)

    def __str__(self) -> str:
        lines = [str(problem) for problem in self.problems[:_MOST_SHOWN]]
        if rest := self.problems[_MOST_SHOWN:]:
            lines.append(f"There are {len(rest)} more problems.")
        return "\n".join(lines)


@dataclass(slots=True)
class Findings:
    """Collects the problems, warnings and ignored settings that checks find.

    A loader passes one to every check and then calls `raise_problems`, so that a single run reports
    every problem and not only the first.
    """

    problems: list[Problem] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    ignored_resources: list[str] = field(default_factory=list)
    ignored_keys: list[str] = field(default_factory=list)

    def refuse(self, where: Location, cause: str, remedy: str) -> None:
        self.problems.append(where.problem(cause, remedy))

    def warn(self, where: Location, text: str) -> None:
        if (warning := printable(f"{where}: {text}")) not in self.warnings:
            self.warnings.append(warning)

    def notes(self) -> list[str]:
        groups = {"resources": self.ignored_resources, "settings": self.ignored_keys}
        return [
            printable(f"Ignored {what} that Perdure does not use: {listed(names)}")
            for what, names in groups.items()
            if names
        ]

    def raise_problems(self) -> None:
        if self.problems:
            raise ManifestError(self.problems)
