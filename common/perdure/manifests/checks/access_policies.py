"""Finds an app's WorkflowAccessPolicies. When in doubt, a policy applies."""

import re
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from perdure.manifests.checks.models import check
from perdure.manifests.problems import Findings, Location, ManifestError
from perdure.manifests.schema.access_policy import ONE_APP_ID, WorkflowAccessPolicy
from perdure.manifests.source import files, kinds
from perdure.manifests.source.documents import Document, parse
from perdure.manifests.spelling import near_miss

_MAY_HOLD_ONE = re.compile(r"kind\W+\w*(workflow|polic)|callers", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class FoundPolicies:
    """An app's policies, by their source: a file, or a Kubernetes resource.

    A source with a problem is listed as invalid, so that the sidecar cannot take it for absent.
    """

    valid: Mapping[str, Sequence[WorkflowAccessPolicy]] = field(default_factory=dict)
    invalid: Mapping[str, str] = field(default_factory=dict)
    """What is wrong with each."""


def read(document: Document, findings: Findings) -> WorkflowAccessPolicy | None:
    before = len(findings.problems)
    kinds.check_header(document, kinds.ACCESS_POLICY, findings)
    policy = check(WorkflowAccessPolicy, document, findings)
    return policy if len(findings.problems) == before else None


def may_cover(scopes: object, app_id: str) -> bool:
    """False only if the scopes are a list of app IDs, and this one is not among them."""
    if not isinstance(scopes, list) or not scopes:
        return True
    named = [each.strip() if isinstance(each, str) else "" for each in scopes]
    return app_id in named or not all(re.fullmatch(ONE_APP_ID, each) for each in named)


def in_files(
    config_files: Sequence[Path],
    resource_files: Sequence[Path],
    findings: Findings,
    *,
    app_id: str,
    namespace: str,
    environ: Mapping[str, str],
    known: Container[str] = (),
) -> FoundPolicies:
    """`known` names the files that held a policy before, in which any damage counts."""
    # As in Dapr, a policy's namespace counts only for a sidecar that was given one.
    namespace = namespace if namespace != "default" or environ.get("NAMESPACE") else ""
    valid, invalid = {}, {}
    for file in {files.identity(each): each for each in (*resource_files, *config_files)}.values():
        own = Findings(warnings=findings.warnings, ignored_resources=findings.ignored_resources)
        variables = environ if file in config_files else None
        policies = [
            read(document, own)
            for document in _documents(file, variables, str(file) in known, own)
            if _applies(document, app_id, namespace, own)
        ]
        findings.problems += own.problems
        if own.problems:
            invalid[str(file)] = str(ManifestError(own.problems))
        elif policies:
            valid[str(file)] = [policy for policy in policies if policy]
    return FoundPolicies(valid, invalid)


def _documents(
    file: Path, environ: Mapping[str, str] | None, is_known: bool, findings: Findings
) -> list[Document]:
    try:
        text = files.read_text(file)
        if not (is_known or _MAY_HOLD_ONE.search(text)):
            return []
        text = text if environ is None else files.expand(text, file, environ, findings)
        documents = files.check_for_lost_content(parse(text, file), file, findings)
    except ManifestError as error:
        findings.problems += error.problems
        return []
    if is_known and not documents:  # It may be half written.
        findings.refuse(Location(file), "the file is now empty", "Delete it to end its policy.")
    return [document for document in documents if kinds.kind_of(document) == kinds.ACCESS_POLICY]


def _applies(document: Document, app_id: str, namespace: str, findings: Findings) -> bool:
    if document.flaws:  # Of two `scopes`, only the last can be seen.
        return True
    is_here = not namespace or document.text("metadata", "namespace") in ("", namespace)
    if is_here and may_cover(document.get("scopes"), app_id):
        return True
    findings.ignored_resources.append(f"{kinds.label(document)} of another app")
    if is_here and (similar := near_miss(app_id, document.get("scopes"))):
        warning = f"{kinds.label(document)} protects {similar}, and not this app, {app_id}"
        findings.warn(document.at("scopes"), warning)
    return False
