"""Resolves the secrets, environment variables and placeholders in a Component's settings."""

import json
import re
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias

from perdure.manifests.checks.models import check
from perdure.manifests.problems import Findings, Location, ManifestError, listed, quoted
from perdure.manifests.schema.component import (
    Component,
    ComponentInfo,
    MetadataItem,
    canonical_type,
)
from perdure.manifests.schema.configuration import Configuration
from perdure.manifests.source import files, kinds
from perdure.manifests.source.documents import Document
from perdure.units import parse_bool

_FILE, _ENV = "secretstores.local.file", "secretstores.local.env"
KUBERNETES = "secretstores.kubernetes"
BUILT_IN_STORE = "kubernetes"
"""In a cluster, this secret store is the default, and needs no Component."""

ClusterSecrets: TypeAlias = Mapping[tuple[str, str], str]
"""Values from the Kubernetes Secrets of the app's namespace, by name and key."""
_Lookup: TypeAlias = Callable[[str, str], str | None]
"""From a secret's name and key to its value."""


def _refusal(where: Location, cause: str, remedy: str) -> ManifestError:
    return ManifestError([where.problem(cause, remedy)])


@cache
def _uuid(setting: str, position: int) -> str:
    """It stays the same within a process, or each reload would find the Component changed."""
    return str(uuid.uuid4())


def describe(component: Component) -> ComponentInfo:
    spec = component.spec
    return ComponentInfo(component.metadata.name, canonical_type(spec.type), spec.version.lower())


def check_allowed(
    component: Component, document: Document, configuration: Configuration, findings: Findings
) -> None:
    info = describe(component)
    for entry in configuration.spec.components.deny:
        kind, _, version = entry.partition("/")
        if canonical_type(kind) == info.type and version.lower() in ("", info.version):
            findings.refuse(
                document.at("spec", "type"),
                f"workflows need {kinds.label(document)}, which spec.components.deny forbids",
                f"Use another type, or take {quoted(entry)} off that list.",
            )


class Resolver:
    """Resolves the values in Components' settings for one app.

    It opens a secret store at most once, and only when a value is needed from it. It enforces the
    Configuration's secret scopes, and adds failures to the findings instead of raising them.
    `app.assemble` and the offload checks use it.
    """

    def __init__(
        self,
        components: Sequence[Document],
        configuration: Configuration,
        findings: Findings,
        *,
        app_id: str,
        namespace: str,
        environ: Mapping[str, str],
        cluster_secrets: ClusterSecrets | None = None,
    ) -> None:
        self._cluster_secrets = cluster_secrets
        self._components = components
        self._configuration = configuration
        self._findings = findings
        self._app_id = app_id
        self._namespace = namespace
        self._environ = environ
        self._lookups: dict[str, _Lookup | None] = {}
        self.opened: list[tuple[Document, ComponentInfo]] = []
        self.secret_files: list[Path] = []

    def metadata(self, component: Component, document: Document) -> dict[str, str] | None:
        """Returns None if a value cannot be resolved, and adds the reasons to the findings."""
        items = component.spec.metadata
        values = [self.value(component, document, index) for index in range(len(items))]
        if None in values:
            return None
        return {item.name.lower(): value or "" for item, value in zip(items, values, strict=True)}

    def value(self, component: Component, document: Document, index: int) -> str | None:
        item, where = component.spec.metadata[index], document.at("spec", "metadata", index)
        try:
            if item.secret_key_ref:
                return self._secret(component.auth.secret_store, item, where)
            if item.env_ref and not item.value:
                return self._variable(item.env_ref, where)
            return self._filled(item.value, f"{component.metadata.name}/{index}", where)
        except ManifestError as error:
            self._findings.problems += error.problems
            return None

    def _filled(self, value: str, setting: str, where: Location) -> str:
        if "{podName}" in value and not self._environ.get("POD_NAME"):
            raise _refusal(where, "{podName} has no value", "Set the variable POD_NAME.")
        known = {
            "appID": self._app_id,
            "namespace": f"{self._namespace}.{self._app_id}",
            "podName": self._environ.get("POD_NAME"),
        }
        pattern = r"\{(appID|namespace|podName|uuid)\}"
        return re.sub(pattern, lambda at: known.get(at[1]) or _uuid(setting, at.start()), value)

    def _variable(self, name: str, where: Location) -> str:
        if problem := variable_problem(name, self._environ):
            fault, remedy = problem
            raise _refusal(where, f"the environment variable {quoted(name)} {fault}", remedy)
        return self._environ[name]

    def _secret(self, store: str, item: MetadataItem, where: Location) -> str | None:
        assert item.secret_key_ref
        name, key = item.secret_key_ref.name, item.secret_key_ref.key or item.secret_key_ref.name
        if not store and self._cluster_secrets is not None:
            store = BUILT_IN_STORE
        if not store:
            raise _refusal(
                where,
                f"{quoted(item.name)} refers to a secret, but no secret store is named",
                "Add auth.secretStore at the top of the Component, beside spec.",
            )
        if not self._configuration.spec.secrets.allows(store, name):
            raise _refusal(
                where,
                f"spec.secrets.scopes forbids reading {quoted(name)} from {quoted(store)}",
                "Allow that secret in the Configuration.",
            )
        if store not in self._lookups:
            self._lookups[store] = None  # If opening fails, this keeps it to one report.
            self._lookups[store] = self._open(store, where)
        if (lookup := self._lookups[store]) is None:
            if self._findings.problems:
                return None
            cause = f"the secret store {quoted(store)} needs a secret that depends on itself"
            raise _refusal(where, cause, "Give that setting a plain value.")
        if (value := lookup(name, key)) is None:
            within = f" with the key {quoted(key)}" if key != name else ""
            raise _refusal(
                where,
                f"the secret store {quoted(store)} has no secret {quoted(name)}{within}",
                "Add the secret, or correct secretKeyRef.",
            )
        return value

    def _open(self, store: str, wanted_at: Location) -> _Lookup | None:
        stores = [
            document
            for document in self._components
            if document.text("spec", "type").lower().startswith("secretstores.")
        ]
        named = [document for document in stores if document.text("metadata", "name") == store]
        in_cluster = self._cluster_secrets is not None
        if not named and in_cluster and store == BUILT_IN_STORE:
            return self._cluster_secret
        if not named:
            others = listed(kinds.label(document) for document in stores)
            raise _refusal(
                wanted_at,
                f"this app has no secret store named {quoted(store)}",
                f"Name one of {others}." if others else f"Add a {_FILE} or {_ENV} Component.",
            )
        document = named[0]
        if other := next((other for other in named if other.data != document.data), None):
            cause = f"a secret store named {quoted(store)} is also at {document.at()}"
            raise _refusal(other.at(), cause, "Rename or remove one.")
        kind = document.text("spec", "type").lower()
        readable = (KUBERNETES, _FILE, _ENV) if in_cluster else (_FILE, _ENV)
        if kind not in readable:
            raise _refusal(
                document.at("spec", "type"),
                f"a Component needs a secret from {quoted(kind)}, which Perdure cannot read",
                f"Use {', '.join(readable)} or envRef.",
            )
        kinds.check_header(document, kinds.COMPONENT, self._findings)
        if (component := check(Component, document, self._findings)) is None:
            return None
        check_allowed(component, document, self._configuration, self._findings)
        if (settings := self.metadata(component, document)) is None:
            return None
        self.opened.append((document, describe(component)))
        if kind == KUBERNETES:
            elsewhere = settings.get("defaultnamespace", "") not in ("", self._namespace)
            if elsewhere or settings.get("kubeconfigpath"):
                raise _refusal(
                    document.at("spec", "metadata"),
                    "Secrets are read only from the app's own namespace and cluster",
                    "Remove defaultNamespace and kubeconfigPath, and put the Secret there.",
                )
            return self._cluster_secret
        if kind == _FILE:
            lookup = _file_lookup(settings, document.at("spec", "metadata"))
            self.secret_files.append(Path(settings["secretsfile"].strip()))
            return lookup
        prefix = settings.get("prefix", "")
        return lambda name, key: (
            None if key != name or _is_reserved(prefix + name) else self._environ.get(prefix + name)
        )

    def _cluster_secret(self, name: str, key: str) -> str | None:
        return (self._cluster_secrets or {}).get((name, key))


def variable_problem(name: str, environ: Mapping[str, str]) -> tuple[str, str] | None:
    """Why an `envRef` may not read this variable, and the remedy. None if it may."""
    if _is_reserved(name):
        return "is reserved for the sidecar", "Use another name."
    if (allowed := environ.get("DAPR_ENV_KEYS", "").split()) and name not in allowed:
        return "is not in DAPR_ENV_KEYS", "Add it to that list."
    if name not in environ:
        return "is not set", "Set it for the sidecar."
    return None


def _is_reserved(variable: str) -> bool:
    return variable.upper() == "APP_API_TOKEN" or variable.upper().startswith("DAPR_")


def _file_lookup(settings: Mapping[str, str], where: Location) -> _Lookup:
    if not (path := settings.get("secretsfile", "").strip()) or "\0" in path:
        raise _refusal(where, f"{_FILE} needs secretsFile", "Give it the path of a JSON file.")
    try:
        multi_valued = parse_bool(settings.get("multivalued") or "false")
    except ValueError:
        raise _refusal(where, "multiValued is neither true nor false", "Correct it.") from None
    separator = settings.get("nestedseparator") or ":"
    secrets: dict[tuple[str, str], str] = {}
    for (first, *rest), value in _read_secrets(Path(path), where):
        whole = separator.join((first, *rest))
        secrets[(first, separator.join(rest)) if multi_valued and rest else (whole, whole)] = value
    return lambda name, key: secrets.get((name, key))


def _read_secrets(file: Path, named_at: Location) -> list[tuple[tuple[str, ...], str]]:
    try:
        tree = json.loads(files.read_bytes(file), parse_int=str, parse_float=str)
        if isinstance(tree, dict):
            return list(_leaves(tree, ()))
        where = Location(file, 1)
    except ManifestError as error:
        problem = error.problems[0]
        cause = f"secretsFile {file.absolute()}: {problem.cause}"
        remedy = f"{problem.remedy} A relative path starts at the sidecar's working directory."
        raise _refusal(named_at, cause, remedy) from None
    except (ValueError, RecursionError) as error:
        where = Location(file, getattr(error, "lineno", None))
    raise _refusal(where, "this is not a JSON object in UTF-8", 'Write {"name": "value"}.')


def _leaves(tree: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], str]]:
    if isinstance(tree, dict | list):
        for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from _leaves(value, (*path, str(key)))
    elif tree is not None:
        yield path, tree if isinstance(tree, str) else json.dumps(tree)
