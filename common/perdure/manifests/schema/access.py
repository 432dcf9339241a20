"""The parts of a Configuration that restrict a sidecar."""

import re
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from perdure.manifests.problems import quoted
from perdure.manifests.schema.model import AnyCase, ClosedModel, Flag, Model, Text
from perdure.manifests.spelling import near_miss

_SERVED = ("workflows", "metadata", "shutdown")


def _group_version(version: str) -> str:
    return version.replace(".0", "").replace("-", "")


class ApiRule(Model):
    """A rule in `spec.api` that names one version of one API over one protocol.

    A rule that could not be enforced, such as one with a misspelt name, is refused. `ApiSpec`
    matches calls against it.
    """

    name: Text
    """The API, such as workflows or metadata."""
    version: Text
    """Such as v1, v1alpha1 or v1beta1; or as in a URL: v1.0, v1.0-alpha1, v1.0-beta1."""
    protocol: Annotated[Literal["http", "grpc"], AnyCase]
    """http or grpc."""

    @model_validator(mode="after")
    def _can_be_enforced(self) -> Self:
        if not re.fullmatch(r"v[0-9]+((alpha|beta)[0-9]+)?", _group_version(self.version)):
            raise ValueError(
                f"{quoted(self.version)} is not an API version. Write v1, v1alpha1 or v1beta1."
            )
        if (api := self.name.partition("/")[0]) in _SERVED and api != self.name:
            raise ValueError(f"a rule cannot cover only some routes of an API. Name all of {api}.")
        meant = near_miss(self.name, _SERVED)
        if meant and not self.covers(meant, self.version):
            raise ValueError(f"{quoted(self.name)} is not an API. Did you mean {meant}?")
        return self

    def covers(self, name: str, version: str) -> bool:
        by_route = self.protocol == "http" and "." in self.version
        named = name.startswith(self.name) if by_route else name == self.name
        return named and _group_version(version) == _group_version(self.version)


class ApiSpec(ClosedModel):
    """`spec.api`: which of the Dapr APIs the app may call.

    The sidecar's HTTP and gRPC servers follow `allows`, which applies Dapr's rules.
    """

    allowed: list[ApiRule] = Field(default_factory=list)
    """If a protocol has rules here, it serves only those APIs."""
    denied: list[ApiRule] = Field(default_factory=list)
    """APIs that are not served, even if allowed."""

    def allows(self, name: str, version: str, protocol: str) -> bool:
        """Whether to serve an API, by Dapr's rules. `protocol` is `http` or `grpc`.

        Each protocol is judged by its own rules alone. A denial wins. Otherwise everything is
        served unless the protocol has `allowed` rules, and then only what they name.

        - Workflows are `workflows`, in the version of the route or method: `v1alpha1`
          (`/v1.0-alpha1/`, `...Alpha1`), `v1beta1` (`/v1.0-beta1/`, `...Beta1`) or `v1` (`/v1.0/`).
          Either spelling of a version will do, in a rule and here.
        - `metadata` and `shutdown` are `v1`. `healthz` is always served.
        - The task hub service, which the workflow SDKs use, is never subject to these rules:
          Dapr applies them only to methods under `/dapr.proto.runtime.`. Do not ask about it.
        - Dapr answers a refused gRPC call with UNIMPLEMENTED, "requested endpoint is not
          available". A refused HTTP route is not registered.
        """
        if name == "healthz":
            return True
        protocol = protocol.lower()
        if any(rule.covers(name, version) for rule in self.denied if rule.protocol == protocol):
            return False
        allowed = [rule for rule in self.allowed if rule.protocol == protocol]
        return not allowed or any(rule.covers(name, version) for rule in allowed)


class SecretScope(ClosedModel):
    """Which secrets of one secret store may be read.

    As in Dapr, a list of allowed secrets overrides the other settings. `SecretsSpec` applies it.
    """

    store_name: Text
    """The name of the secret store Component."""
    default_access: Annotated[Literal["allow", "deny"], AnyCase] = "allow"
    """For a secret that neither list names."""
    allowed_secrets: list[Text] = Field(default_factory=list)
    """If not empty, only these may be read."""
    denied_secrets: list[Text] = Field(default_factory=list)
    """These may not be read, unless allowedSecrets names them."""

    def allows(self, secret: str) -> bool:
        if self.allowed_secrets:
            return secret in self.allowed_secrets
        return secret not in self.denied_secrets and self.default_access == "allow"


class SecretsSpec(ClosedModel):
    """`spec.secrets`: which secrets the sidecar may read.

    It has at most one scope for each store. The `Resolver` and the operator call `allows` before
    they read a secret.
    """

    scopes: list[SecretScope] = Field(default_factory=list)
    """At most one for each secret store."""

    @field_validator("scopes")
    @classmethod
    def _one_for_each_store(cls, scopes: list[SecretScope]) -> list[SecretScope]:
        if len({scope.store_name for scope in scopes}) < len(scopes):
            raise ValueError("two scopes have the same storeName. Merge them.")
        return scopes

    def allows(self, store: str, secret: str) -> bool:
        return all(scope.allows(secret) for scope in self.scopes if scope.store_name == store)


class ComponentsSpec(ClosedModel):
    """`spec.components`: which types of Component the sidecar may load.

    `check_allowed` refuses a denied Component that workflows would use.
    """

    deny: list[Text] = Field(default_factory=list)
    """Types that may not be loaded, such as state.redis, or state.redis/v1 for one version."""


class MtlsSpec(Model):
    """`spec.mtls`: whether sidecars must use mutual TLS with each other.

    The sidecar reads it at start-up. The settings for Dapr's Sentry are ignored.
    """

    unused = (
        *("workloadCertTTL", "allowedClockSkew", "sentryAddress", "controlPlaneTrustDomain"),
        "tokenValidators",
    )

    enabled: Flag = False
    """Whether it is required."""


class Handler(Model):
    """One middleware in `spec.httpPipeline`, which only a daprd can run."""

    unused = ("version", "selector")

    name: Text = ""
    """The name of a middleware Component."""
    type: Text = ""
    """That Component's type."""


class PipelineSpec(Model):
    """`spec.httpPipeline`: middleware in front of the HTTP API.

    Perdure runs no middleware. `checks.features` refuses a pipeline unless a daprd runs it, and
    none of Perdure's own routes is left unguarded.
    """

    handlers: list[Handler] = Field(default_factory=list)
    """The middleware, outermost first."""
