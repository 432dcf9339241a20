"""The Component resource."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field

from perdure.manifests.problems import Location
from perdure.manifests.schema.model import ClosedModel, Model, Resource, Text, Verbatim

_ALIASES = {"state.sqlite3": "state.sqlite", "state.postgres": "state.postgresql"}

PRIMARY_KEY, SECONDARY_KEY = "primaryEncryptionKey", "secondaryEncryptionKey"


def parse_key(text: str) -> bytes | None:
    """None unless it is hexadecimal for 16, 24 or 32 bytes."""
    digits = text.strip()
    return bytes.fromhex(digits) if re.fullmatch("([0-9a-fA-F]{16}){2,4}", digits) else None


def canonical_type(written: str) -> str:
    return _ALIASES.get(written.lower(), written.lower())


class SecretKeyRef(ClosedModel):
    """A reference to a value in the secret store that `auth.secretStore` names.

    The `Resolver` looks it up when the sidecar starts.
    """

    name: Text
    """The secret's name."""
    key: Text = ""
    """The key within the secret. The default is the secret's name."""


def _unless_empty(reference: Any) -> Any:
    """Go programs write a reference in every item, and leave an unused one empty."""
    is_empty = isinstance(reference, dict) and all(v in (None, "") for v in reference.values())
    return None if is_empty else reference


OptionalSecretKeyRef = Annotated[SecretKeyRef | None, BeforeValidator(_unless_empty)]


class MetadataItem(ClosedModel):
    """One setting of a Component, given by `value`, `secretKeyRef` or `envRef`.

    The value keeps its exact text and is left out of `repr`. The `Resolver` gives it its final
    value.
    """

    unused = ("description",)
    misplaced: ClassVar = {"key": "under secretKeyRef"}

    name: Text
    """The setting's name, in any case."""
    value: Verbatim = Field(default="", repr=False)
    """The value. {appID}, {namespace}, {podName} and {uuid} in it are replaced."""
    secret_key_ref: OptionalSecretKeyRef = None
    """Takes the value from a secret."""
    env_ref: Text = ""
    """Takes the value from this environment variable of the sidecar, if there is no value."""


class ComponentSpec(Model):
    """A Component's `spec`: its type, version and settings, as written.

    `checks.state_store` and `checks.blob_stores` check the settings that each type needs.
    """

    unused = ("initTimeout", "ignoreErrors")
    misplaced: ClassVar = {
        **dict.fromkeys(("scopes", "auth"), "at the top, beside spec"),
        "actorStateStore": "in spec.metadata, as an item with a name and a value",
    }

    type: Text
    """Such as state.postgresql."""
    version: Text = "v1"
    """The version of the type."""
    metadata: list[MetadataItem] = Field(default_factory=list)
    """The settings of the type."""


class Auth(Model):
    """A Component's `auth`, which tells the `Resolver` in which secret store its secrets are."""

    misplaced: ClassVar = {"scopes": "at the top, beside spec"}

    secret_store: Text = ""
    """The name of the secret store Component that secretKeyRef reads."""


class Component(Resource):
    """A Dapr Component as it is written, with its secrets not yet resolved.

    Only Components that workflows could use are validated against this model, so a mistake in an
    unrelated one does not stop the sidecar.
    """

    misplaced: ClassVar = {
        **dict.fromkeys(("type", "version"), "under spec"),
        "secretStore": "under auth",
        "namespace": "under metadata",
    }

    spec: ComponentSpec
    """What the Component is and how to reach it."""
    auth: Auth = Field(default_factory=Auth)
    """Where its secrets are."""
    scopes: list[Text] = Field(default_factory=list)
    """The app ids that load it. Empty means all."""


@dataclass(frozen=True, slots=True)
class ComponentInfo:
    """The name, type and version of a Component in use, which the metadata API reports.

    It holds no settings, so it is safe to show.
    """

    name: str
    type: str
    version: str


@dataclass(frozen=True, slots=True)
class ResolvedComponent:
    """A Component with the values of its settings, from which the sidecar opens a store.

    The settings are left out of `repr`, since they may be secrets. Offline checks also use this
    class, with placeholders for the secrets.
    """

    name: str
    type: str
    """Canonical: never an alias."""
    version: str
    source: Location
    metadata: Mapping[str, str] = field(repr=False)
    """Keys are in lower case. Values may be secrets."""

    @property
    def is_encrypted(self) -> bool:
        return self.type.startswith("state.") and PRIMARY_KEY.lower() in self.metadata
