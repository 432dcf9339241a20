"""Reads a Configuration from the Kubernetes API as a sidecar would."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from perdure.logs import printable
from perdure.manifests import Configuration, Location, ManifestError, delivered
from perdure.manifests.checks.features import configure
from perdure.manifests.delivered import TOO_WIDE, is_too_wide, own_annotations
from perdure.manifests.problems import Findings, Problem
from perdure.manifests.source.documents import MAX_DEPTH, Document

_NOWHERE = Location(Path("Configuration"))


@dataclass(frozen=True, slots=True)
class Review:
    """A Configuration as a sidecar would read it, with its problems and warnings.

    If there are problems, a sidecar would refuse it. The catalog uses this to keep the last valid
    version, and the status shows the problems.
    """

    configuration: Configuration
    problems: list[str]
    """Why a sidecar would refuse it, each with a remedy."""
    warnings: list[str]


def review(resource: dict[str, Any], beside_daprd: bool = False) -> Review:
    if is_too_wide(resource):
        return Review(Configuration(), [". ".join(TOO_WIDE)], [])
    findings = Findings()
    fields = {key: value for key, value in resource.items() if key not in ("metadata", "status")}
    fields["metadata"] = {"annotations": own_annotations(resource)}
    try:
        document = Document(_as_text(fields, MAX_DEPTH), {(): _NOWHERE})
    except _TooDeep:
        problem = f"it is nested more than {MAX_DEPTH} levels deep. Flatten it."
        return Review(Configuration(), [problem], [])
    configuration = configure([document], findings, beside_daprd=beside_daprd)
    problems = dict.fromkeys(map(_without_file, findings.problems))
    return Review(configuration, list(problems), list(map(_without_file, findings.warnings)))


def policy_problems(policy: delivered.Resource) -> list[str]:
    """Why a sidecar would refuse a WorkflowAccessPolicy, each with a remedy."""
    try:
        delivered.read_access_policy(policy)
    except ManifestError as error:
        return [f"{each.cause}. {each.remedy}" for each in error.problems]
    return []


def offload_problems(
    written: delivered.Resource,
    configuration: Configuration,
    components: Sequence[delivered.Resource],
) -> tuple[list[str], list[str]]:
    """Returns the problems that keep every sidecar from offloading, and then the warnings."""
    found = delivered.check_offload(written, configuration, components)
    here = printable("Configuration {namespace}/{name}: ".format(**written["metadata"]))
    problems = dict.fromkeys(str(problem).removeprefix(here) for problem in found.problems)
    return list(problems), [warning.removeprefix(here) for warning in found.warnings]


def _without_file(finding: Problem | str) -> str:
    """What is left of the place is the annotation and its line, if the finding is there."""
    return str(finding).removeprefix(f"{_NOWHERE}: ").removeprefix(f"{_NOWHERE}, ")


class _TooDeep(Exception):
    pass


def _as_text(value: Any, levels: int) -> Any:
    """In a `Document` every scalar but null is text."""
    if levels < 0:
        raise _TooDeep
    if isinstance(value, dict):
        return {key: _as_text(inner, levels - 1) for key, inner in value.items()}
    if isinstance(value, list):
        return [_as_text(inner, levels - 1) for inner in value]
    return value if value is None or isinstance(value, str) else json.dumps(value)
