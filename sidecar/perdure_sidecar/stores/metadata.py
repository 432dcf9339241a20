"""Reads a state Component's metadata. Errors name the key and never repeat its value."""

import re
from collections.abc import Mapping

from perdure.units import parse_bool, parse_duration
from perdure_sidecar.stores.protocol import StoreUnusable

DEFAULT_TIMEOUT = 20.0


class Metadata:
    """Typed access to one Component's metadata, for the stores and the offload targets.

    Keys match in any case. A bad value raises `StoreUnusable`, which names the key and never
    repeats the value, because it may be a secret.
    """

    def __init__(self, kind: str, values: Mapping[str, str]) -> None:
        self.kind = kind
        self._values = values

    def refusal(self, problem: str) -> StoreUnusable:
        return StoreUnusable(f"The {self.kind} Component cannot be used: {problem}")

    def secret(self, name: str) -> str:
        """Exactly as given: spaces may be part of a password."""
        return self._values.get(name.lower(), "")

    def text(self, *names: str) -> str:
        """The first of these aliases that has a value."""
        return next(filter(None, (self.secret(name).strip() for name in names)), "")

    def flag(self, name: str) -> bool:
        try:
            return parse_bool(self.text(name) or "false")
        except ValueError:
            raise self.refusal(
                f"{name} is neither true nor false. Set it to one of them."
            ) from None

    def whole_number(self, name: str, default: int) -> int:
        value = self.text(name)
        if value and not re.fullmatch("[0-9]{1,9}", value):
            raise self.refusal(f"{name} is not a whole number. Correct it or leave it out.")
        return int(value) if value else default

    def seconds(self, *names: str, default: float, bare_unit: str = "s") -> float:
        """A Go duration or a bare number. Every wait is bounded, so zero and -1 mean `default`."""
        value = self.text(*names)
        if value in ("", "-1"):
            return default
        if value[-1].isdigit():
            value += bare_unit
        try:
            total = parse_duration(value)
        except ValueError:
            total = -1
        if total < 0:
            raise self.refusal(f"{names[0]} is not a duration. Write it like 20s or 1m30s.")
        return total or default

    def refuse_flags(self, *names: str, remedy: str) -> None:
        for name in names:
            if self.flag(name):
                raise self.refusal(f"{name} is not supported. {remedy}")
