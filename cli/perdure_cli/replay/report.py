"""What a replay found, for people and for programs."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from perdure_cli.terminal import Format, note, print_document, say
from perdure_sidecar.core.replay import Divergence


class Outcome(StrEnum):
    """What became of one history. The values appear in the JSON output."""

    PASSED = "passed"
    DIVERGED = "diverged"
    MISSING = "missing"
    UNCHECKED = "unchecked"
    EMPTY = "empty"


_SUMMARY = {
    Outcome.PASSED: "passed",
    Outcome.DIVERGED: "diverged",
    Outcome.MISSING: "of a workflow that the app lacks",
    Outcome.UNCHECKED: "not checked",
    Outcome.EMPTY: "with no turn to replay",
}


class Finding(NamedTuple):
    """The result for one line of the file."""

    outcome: Outcome
    line: int
    instance_id: str | None = None
    workflow: str | None = None
    reason: str | None = None
    position: int | None = None
    """How many events of the history had been replayed when it diverged."""
    divergence: Divergence | None = None


@dataclass(slots=True)
class Results:
    """Counts every history, and keeps the findings of those that need attention."""

    counts: Counter[Outcome] = field(default_factory=Counter)
    findings: list[Finding] = field(default_factory=list)
    error: str | None = None
    """Why the check stopped early."""
    refused: Sequence[str] = ()

    def add(self, finding: Finding) -> None:
        self.counts[finding.outcome] += 1
        if finding.outcome not in (Outcome.PASSED, Outcome.EMPTY):
            self.findings.append(finding)

    @property
    def exit_status(self) -> int:
        if self.counts[Outcome.DIVERGED] or self.counts[Outcome.MISSING]:
            return 1
        return 3 if self.counts[Outcome.UNCHECKED] else 0


def show(results: Results, form: Format) -> None:
    if results.refused:
        note(f"These calls of the app were refused: {', '.join(results.refused)}.")
    if results.error:
        note(f"Error: {results.error}")
    if form in (Format.JSON, Format.YAML):
        document = {
            "counts": {outcome.value: results.counts[outcome] for outcome in Outcome},
            "error": results.error,
            "findings": list(map(_record, results.findings)),
        }
        print_document(document, form)
        return
    for finding in results.findings:
        _print(finding, with_message=form == Format.WIDE)
    counts, total = results.counts, results.counts.total()
    parts = (f"{counts[each]:,} {words}" for each, words in _SUMMARY.items() if counts[each])
    say(f"{total:,} {'history' if total == 1 else 'histories'}: {', '.join(parts)}.")


def _print(finding: Finding, *, with_message: bool) -> None:
    subject = f"line {finding.line}"
    if finding.instance_id is not None:
        subject = f"{finding.instance_id} ({finding.workflow}, {subject})"
    heading = f"{finding.outcome.upper()} {subject}"
    if (divergence := finding.divergence) is None:
        say(f"{heading}: {finding.reason}")
        return
    step = "" if divergence.step is None else f" at step {divergence.step},"
    say(f"{heading}{step} after {finding.position} events")
    say(f"  expected: {divergence.expected}")
    say(f"  got:      {divergence.got}")
    if with_message and divergence.error_message:
        say(f"  message:  {divergence.error_message}")


def _record(finding: Finding) -> dict[str, object]:
    keys = "step", "expected", "got", "errorMessage"
    return {
        "outcome": finding.outcome.value,
        "line": finding.line,
        "instanceId": finding.instance_id,
        "workflow": finding.workflow,
        "reason": finding.reason,
        "position": finding.position,
        **dict(zip(keys, finding.divergence or [None] * len(keys), strict=True)),
    }
