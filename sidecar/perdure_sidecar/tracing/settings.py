"""Combines `spec.tracing` and the OpenTelemetry variables into one set of settings."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar
from urllib.parse import unquote, urlsplit

from perdure.manifests import Location, ManifestError
from perdure.manifests.checks.resolving import variable_problem
from perdure.manifests.schema.tracing import (
    Header,
    OtelSpec,
    TracingSpec,
    check_header_name,
    check_header_value,
    check_otlp_address,
    split_header,
)
from perdure.units import parse_bool, parse_duration

DEFAULT_SAMPLING = 0.0001
DEFAULT_TIMEOUT = 10.0

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Otlp:
    """The OTLP collector to which `Export` sends spans. Its `repr` hides the headers."""

    url: str
    grpc: bool
    timeout: float
    headers: Mapping[str, str] = field(repr=False)


@dataclass(frozen=True, slots=True)
class Tracing:
    """The sampling rate and the exporters, as `resolve` returns them when tracing is on."""

    sampling: float
    otlp: Otlp | None
    zipkin_url: str | None = field(repr=False)
    stdout: bool


def resolve(spec: TracingSpec, environ: Mapping[str, str]) -> Tracing | None:
    """None when tracing is off. Raises `ManifestError` for a variable that cannot be used."""
    rate = float(spec.sampling_rate) if spec.sampling_rate else None
    if rate == 0 or environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return None
    otlp, zipkin = _otlp(spec.otel, environ), spec.zipkin.endpoint_address
    if not (otlp or zipkin or spec.stdout):
        return None
    if rate is None:
        rate = 1 if otlp and not spec.otel.endpoint_address else DEFAULT_SAMPLING
    zipkin_url = _url(zipkin, secure=False, default_path="/api/v2/spans") if zipkin else None
    return Tracing(min(rate, 1), otlp, zipkin_url, spec.stdout)


def _otlp(spec: OtelSpec, environ: Mapping[str, str]) -> Otlp | None:
    address, secure = spec.endpoint_address, spec.is_secure
    protocol: str | None = spec.protocol
    is_base = False
    if not address:
        if environ.get("OTEL_TRACES_EXPORTER", "").strip().lower() == "none":
            return None
        if not (address := _variable(environ, "ENDPOINT", check_otlp_address) or ""):
            return None
        is_base = not environ.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "").strip()
        protocol = protocol or _variable(environ, "PROTOCOL", _protocol)
        if secure is None:
            secure = not _variable(environ, "INSECURE", parse_bool)
        elif secure and address.lower().startswith("http://"):
            raise _refusal(
                "spec.tracing.otel",
                "isSecure is true, and the endpoint's variable begins with http://",
                "Remove one of them.",
            )
    grpc = protocol != "http"
    if is_base and not grpc:
        address = f"{address.rstrip('/')}/v1/traces"
    timeout = parse_duration(spec.timeout or "0") or _variable(environ, "TIMEOUT", _milliseconds)
    headers = _variable(environ, "HEADERS", _headers) or {}
    return Otlp(
        _url(address, secure=secure is not False, default_path="" if grpc else "/v1/traces"),
        grpc,
        timeout or DEFAULT_TIMEOUT,
        headers | {header.name: _value(header, environ) for header in spec.headers},
    )


def _url(address: str, *, secure: bool, default_path: str) -> str:
    url = urlsplit(address if "://" in address else f"{'https' if secure else 'http'}://{address}")
    return url._replace(path=url.path if url.path.strip("/") else default_path).geturl()


def _variable(environ: Mapping[str, str], suffix: str, read: Callable[[str], T]) -> T | None:
    for name in (f"OTEL_EXPORTER_OTLP_TRACES_{suffix}", f"OTEL_EXPORTER_OTLP_{suffix}"):
        if environ.get(name, "").strip():
            return _read(environ, name, read)
    return None


def _read(environ: Mapping[str, str], name: str, read: Callable[[str], T]) -> T:
    try:
        return read(environ[name].strip())
    except ValueError as error:
        cause, _, remedy = str(error).partition(". ")
        raise _refusal(name, cause, remedy) from None


def _value(header: Header, environ: Mapping[str, str]) -> str:
    """The rules for `envRef` are those of a Component."""
    if header.value or not (name := header.env_ref):
        return header.value
    if problem := variable_problem(name, environ):
        fault, remedy = problem
        raise _refusal("spec.tracing.otel.headers", f"the variable {name!r} {fault}", remedy)
    return _read(environ, name, check_header_value)


def _protocol(text: str) -> str:
    if text.lower() not in ("grpc", "http", "http/protobuf", "http/json"):
        raise ValueError("this is not a protocol. Write grpc or http/protobuf.")
    return text.lower().partition("/")[0]


def _milliseconds(text: str) -> float:
    if not re.fullmatch(r"[0-9]{1,9}", text):
        raise ValueError("this is not a number of milliseconds. Write it like 10000.")
    return int(text) / 1000


def _headers(text: str) -> dict[str, str]:
    pairs = (split_header(pair) for pair in text.split(",") if pair.strip())
    return {check_header_name(name): check_header_value(unquote(value)) for name, value in pairs}


def _refusal(where: str, cause: str, remedy: str) -> ManifestError:
    return ManifestError([Location(Path(where)).problem(cause, remedy)])
