"""`spec.tracing`."""

import re
from typing import Annotated, Any, ClassVar, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from perdure.manifests.problems import quoted
from perdure.manifests.schema.component import OptionalSecretKeyRef, SecretKeyRef
from perdure.manifests.schema.model import ClosedModel, Duration, Flag, Model, Text, Verbatim

# No message here quotes an address or a header, since either may hold a credential.


def check_address(text: str) -> str:
    try:
        url = urlsplit(text if "://" in text else f"http://{text}")
        usable = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        usable = False
    if not usable or not re.fullmatch(r"[!-~]+", text):
        raise ValueError("this is not an address. Write HOST:PORT, or an http or https URL.")
    return text


def check_otlp_address(text: str) -> str:
    if "@" in urlsplit(f"//{check_address(text).split('://', 1)[-1]}").netloc:
        raise ValueError("the address holds a user name. Send credentials in a header.")
    return text


def check_header_name(text: str) -> str:
    """gRPC takes fewer names than HTTP does."""
    if not re.fullmatch(r"[A-Za-z0-9_.-]+", text) or text.lower().endswith("-bin"):
        raise ValueError(
            "a header's name is not valid. Use letters, digits, '-', '_' and '.', and do not end "
            "it in -bin."
        )
    return text.lower()


def check_header_value(text: str) -> str:
    if not re.fullmatch(r"[ -~]*", text := text.strip()):
        raise ValueError("a header's value is not one line of ASCII. Correct it.")
    return text


def split_header(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise ValueError("a header has no '='. Write it as name=value.")
    return name.strip(), value


class Header(ClosedModel):
    """A header that the OTLP exporter sends. A file may also give it as the text name=value.

    Its name and value are valid for both gRPC and HTTP, and no error message or `repr` shows the
    value.
    """

    name: Annotated[Text, AfterValidator(check_header_name)]
    """The header's name."""
    value: Verbatim = Field(default="", repr=False)
    """Its value."""
    env_ref: Text = ""
    """Takes the value from this environment variable of the sidecar, if there is no value."""
    secret_key_ref: OptionalSecretKeyRef = None
    """Refused. Use envRef, with the annotation dapr.io/env-from-secret."""

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, data: Any) -> Any:
        if isinstance(data, str):
            return dict(zip(("name", "value"), split_header(data), strict=True))
        return data

    @field_validator("value")
    @classmethod
    def _sendable(cls, value: str) -> str:
        return check_header_value(value)

    @field_validator("secret_key_ref")
    @classmethod
    def _not_read(cls, reference: SecretKeyRef | None) -> None:
        if reference is None:
            return
        raise ValueError(
            "Perdure reads no secret store for a tracing header. Put the secret in a variable of "
            "the sidecar (in a pod, with the annotation dapr.io/env-from-secret) and name that in "
            "envRef."
        )


def _lowered(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


class OtelSpec(Model):
    """`spec.tracing.otel`: an OTLP collector for the sidecar to export spans to.

    An address that holds credentials, or whose scheme contradicts `isSecure`, is refused.
    """

    misplaced: ClassVar = {"samplingRate": "under spec.tracing"}

    endpoint_address: Annotated[Text, AfterValidator(check_otlp_address)] = ""
    """HOST:PORT, or a URL. Empty means that the OTEL_EXPORTER_OTLP variables give it."""
    protocol: Annotated[Literal["grpc", "http"], BeforeValidator(_lowered)] | None = None
    """grpc or http. The default is grpc."""
    is_secure: Flag | None = None
    """Whether to use TLS. The default is true, unless the address begins with http://."""
    timeout: Duration | None = None
    """For one export, retries included. The default is 10s."""
    headers: list[Header] = Field(default_factory=list)
    """Sent with each export."""

    @model_validator(mode="after")
    def _agrees_on_tls(self) -> Self:
        opposite = "http://" if self.is_secure else "https://"
        if self.is_secure is not None and self.endpoint_address.lower().startswith(opposite):
            raise ValueError("isSecure contradicts the address's scheme. Remove one of them.")
        return self


class ZipkinSpec(Model):
    """`spec.tracing.zipkin`: a Zipkin collector for the sidecar to export spans to.

    No error message shows the address, since it may hold credentials.
    """

    misplaced: ClassVar = {"samplingRate": "under spec.tracing"}

    endpoint_address: Annotated[Text, AfterValidator(check_address)] = ""
    """A URL such as http://zipkin:9411/api/v2/spans."""


class TracingSpec(Model):
    """`spec.tracing`: where traces go, and what share of them is sampled.

    The sidecar reads it once, at start-up, together with the OpenTelemetry environment variables.
    """

    misplaced: ClassVar = {"endpointAddress": "under otel or zipkin"}

    sampling_rate: Verbatim = ""
    """The share of new traces to record, from "0" (tracing is off) to "1"."""
    stdout: Flag = False
    """Whether to print each span, as a line of JSON."""
    zipkin: ZipkinSpec = Field(default_factory=ZipkinSpec)
    """A Zipkin collector."""
    otel: OtelSpec = Field(default_factory=OtelSpec)
    """An OTLP collector."""

    @field_validator("sampling_rate")
    @classmethod
    def _a_share(cls, text: str) -> str:
        if not re.fullmatch(r"([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?", text.strip()[:64]):
            raise ValueError(f'{quoted(text)} is not a share. Write "0" to "1", as in "0.05".')
        return text.strip()[:64]
