"""Reads the values of a pod's annotations, and refuses bad ones with a remedy."""

import re
from collections.abc import Callable, Mapping
from difflib import get_close_matches
from fractions import Fraction
from ipaddress import ip_address
from posixpath import normpath
from typing import Any, TypeVar

from perdure.logs import LEVELS
from perdure.units import parse_quantity
from perdure_operator.annotations import OWN_PREFIX, PREFIX, annotations_of

T = TypeVar("T")
D = TypeVar("D")

_LABEL = r"[a-z0-9]([a-z0-9-]*[a-z0-9])?"
_VARIABLE = r"[A-Za-z_][A-Za-z0-9_]*"
_MAX_APP_ID = 58
_MAX_NAME = 253
_MAX_INT32 = 2**31 - 1
_MAX_ENTRIES = 256
_MAX_WARNINGS = 20
_MAX_SHOWN = 64

_NO_CALLS = "Perdure never calls the app: its workers connect to the sidecar"
_WHY_UNUSED = {
    "app-": _NO_CALLS,
    "enable-app-health-check": _NO_CALLS,
    "placement-host-address": "the schedulers place workflows",
    "scheduler-host-address": "a sidecar always uses its own control plane's schedulers",
    "disable-builtin-k8s-secret-store": "Perdure gives apps no access to secrets",
}

_SHARED = (
    *("app-id", "app-port", "grpc-port", "sidecar-listen-addresses", "unix-domain-socket-path"),
    *("api-token-secret", "block-shutdown-duration"),
)
"""Beside daprd, the two containers have to agree on these."""
_INHERITED = (
    *("config", "max-body-size", "http-max-request-size", "enable-metrics", "log-level"),
    *("log-as-json", "env", "env-from-secret", "volume-mounts", "volume-mounts-rw"),
    *("graceful-shutdown-seconds", "sidecar-seccomp-profile-type"),
)
"""Beside daprd, these apply to both, unless `perdure.io/` gives Perdure a value of its own."""


class Refusal(Exception):
    """A pod is not admitted. The webhook returns the text, a cause and a remedy, to its creator."""


def shown(text: str) -> str:
    """Returns a user's text, shortened and made safe for a terminal."""
    return ascii(text if len(text) <= _MAX_SHOWN else f"{text[:_MAX_SHOWN]}...")


class Annotations:
    """Reads one pod's annotations with one prefix for `inject`, and refuses invalid values.

    It remembers which were read, so that every other one can be reported as ignored.
    """

    def __init__(self, pod: Mapping[str, Any], prefix: str) -> None:
        self._values = annotations_of(pod, prefix)
        self._prefix = prefix
        self._asked: list[str] = []

    def read(self, name: str, parse: Callable[[str], T], default: D) -> T | D:
        """An empty value counts as none, since templates write them for what is unset."""
        self._asked.append(name)
        if not (text := self._values.get(name)):
            return default
        try:
            return parse(text)
        except ValueError as error:
            raise self.refusal(name, str(error)) from None

    def full_name(self, name: str) -> str:
        return self._prefix + name

    def refusal(self, name: str, reason: str) -> Refusal:
        return Refusal(f"{self.full_name(name)}: {reason}")

    def ignored(self) -> list[str]:
        unread = sorted(name for name in self._values if name not in self._asked)
        warnings = [
            f"{shown(self._prefix + name)} is ignored: {self._why_unused(name)}."
            for name in unread[:_MAX_WARNINGS]
        ]
        if len(unread) > _MAX_WARNINGS:
            warnings.append(f"{len(unread) - _MAX_WARNINGS} more annotations are ignored.")
        return warnings

    def _why_unused(self, name: str) -> str:
        if close := get_close_matches(name[:_MAX_SHOWN], self._asked, n=1, cutoff=0.85):
            return f"it may be a misspelling of {self._prefix}{close[0]}"
        if self._prefix == OWN_PREFIX:
            return "in this pod, Perdure has no such setting or takes it from dapr.io/"
        reasons = (why for start, why in _WHY_UNUSED.items() if name.startswith(start))
        return next(reasons, "Perdure does not use it")


class AnnotationsBesideDaprd(Annotations):
    """Reads `perdure.io/*`, and those of `dapr.io/*` that apply to both containers.

    `inject` uses it for a pod that Dapr injects too. Every other `dapr.io/*` annotation is daprd's
    alone, and is neither read nor reported.
    """

    def __init__(self, pod: Mapping[str, Any]) -> None:
        super().__init__(pod, OWN_PREFIX)
        self._daprs = Annotations(pod, PREFIX)

    def read(self, name: str, parse: Callable[[str], T], default: D) -> T | D:
        if not self._is_daprs(name):
            return super().read(name, parse, default)
        if name in _INHERITED:
            self._asked.append(name)
        return self._daprs.read(name, parse, default)

    def full_name(self, name: str) -> str:
        return (PREFIX if self._is_daprs(name) else OWN_PREFIX) + name

    def _is_daprs(self, name: str) -> bool:
        return name in _SHARED or (name in _INHERITED and not self._values.get(name))


def app_id(text: str) -> str:
    if len(text) > _MAX_APP_ID or not re.fullmatch(_LABEL, text):
        raise ValueError(
            f"{shown(text)} is not an app ID. Use up to {_MAX_APP_ID} lower-case letters, digits "
            "and '-', with no '-' at either end."
        )
    return text


def object_name(text: str) -> str:
    if not _is_object_name(text):
        raise ValueError(
            f"{shown(text)} is not the name of a Kubernetes object. Name one in the pod's "
            "namespace, in lower-case letters, digits, '-' and '.'."
        )
    return text


def whole_number(lowest: int, highest: int = _MAX_INT32) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch(r"[+-]?[0-9]{1,10}", text) or not lowest <= int(text) <= highest:
            raise ValueError(
                f"{shown(text)} is not allowed. Give a whole number from {lowest} to {highest}."
            )
        return int(text)

    return parse


def one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        for choice in choices:
            if choice.lower() == text.lower():
                return choice
        raise ValueError(f"{shown(text)} is not known. Use one of {', '.join(choices)}.")

    return parse


port = whole_number(1, 65535)
log_level = one_of(*LEVELS)


def cores(text: str) -> Fraction:
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]{0,9})?|\.[0-9]{1,9})(m?)", text)
    if not match:
        raise ValueError(f"{shown(text)} is not an amount of CPU. Write it like 250m, 0.5 or 2.")
    return Fraction(match[1]) / (1000 if match[2] else 1)


def memory(text: str) -> int:
    if (size := parse_quantity(text)) < 0:
        raise ValueError(f"{shown(text)} is negative. Write it like 256Mi.")
    return size


def image(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9\[][A-Za-z0-9._:/@+\[\]-]{0,511}", text):
        raise ValueError(f"{shown(text)} is not an image. Write it like NAME:TAG.")
    if re.split("[:@]", text.rpartition("/")[2])[0] == "daprd":
        raise ValueError(
            f"{shown(text)} is Dapr's image, which cannot join Perdure's control plane. Remove "
            "the annotation, or name a Perdure image."
        )
    return text


def addresses(text: str) -> list[str]:
    hosts = [host.strip("[]") for host in _entries(text, ",")]
    for host in hosts:
        try:
            ip_address("127.0.0.1" if host == "localhost" else host)
        except ValueError:
            raise ValueError(
                f"{shown(host)} is not an IP address. Write them like 127.0.0.1,[::1]."
            ) from None
    return hosts


def variables(text: str) -> list[tuple[str, str]]:
    """`A=1,B=2`. A comma belongs to a value unless a name and `=` follow it."""
    found = []
    for number, entry in enumerate(_entries(text.rstrip(","), rf",(?=\s*{_VARIABLE}=)"), start=1):
        name, equals, value = entry.partition("=")
        # The entry is not quoted, as it may be somebody's password.
        if not equals or not re.fullmatch(_VARIABLE, name) or "\0" in value:
            raise ValueError(f"entry {number} is not NAME=value. Write them like A=1,B=2.")
        found.append((name, value))
    return found


def secret_variables(text: str) -> list[tuple[str, str, str]]:
    """`A=secret:key`, or `A=secret` for a key that is named like its Secret."""
    found = []
    for name, reference in variables(text):
        secret, colon, key = reference.strip().partition(":")
        key = key if colon else secret
        if not _is_object_name(secret) or not re.fullmatch(r"[A-Za-z0-9._-]{1,253}", key):
            raise ValueError(f"{shown(name)} names no Secret and key. Write it like A=secret:key.")
        found.append((name, secret, key))
    return found


def mounts(text: str) -> list[tuple[str, str]]:
    found = []
    for entry in _entries(text, ","):
        volume, _, path = (part.strip() for part in entry.partition(":"))
        if not path.startswith("/") or ":" in path or not path.isprintable():
            raise ValueError(f"{shown(entry)} is not VOLUME:/PATH. Write it like certs:/mnt/certs.")
        found.append((volume, normpath("/" + path.lstrip("/"))))
    return found


def _is_object_name(text: str) -> bool:
    return len(text) <= _MAX_NAME and bool(re.fullmatch(rf"{_LABEL}(\.{_LABEL})*", text))


def _entries(text: str, separator: str) -> list[str]:
    entries = [entry.strip() for entry in re.split(separator, text) if entry.strip()]
    if len(entries) > _MAX_ENTRIES:
        raise ValueError(f"it has {len(entries)} entries. Give at most {_MAX_ENTRIES}.")
    return entries
