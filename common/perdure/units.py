"""Durations, sizes and truth values as Dapr's manifests and flags spell them."""

import math
import re
from fractions import Fraction

_LONGEST = 64
_NUMBER = r"(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)"

# The micro sign and the Greek letter look alike, and Go takes both.
_NANOSECONDS = {"ns": 1, "us": 10**3, "\u00b5s": 10**3, "\u03bcs": 10**3, "ms": 10**6}
_NANOSECONDS |= {"s": 10**9, "m": 60 * 10**9, "h": 3600 * 10**9}
_TERM = rf"({_NUMBER})({'|'.join(_NANOSECONDS)})"

_BYTES = {"": 1, "k": 10**3}
_BYTES |= {unit: 1000**power for power, unit in enumerate("MGTPE", start=2)}
_BYTES |= {f"{unit}i": 1024**power for power, unit in enumerate("KMGTPE", start=1)}

TRUE = ("true", "t", "yes", "y", "on", "1")
"""What Dapr reads as true, in any case. The webhook's match condition covers all of them."""
_FALSE = ("false", "f", "no", "n", "off", "0")


def parse_duration(text: str) -> float:
    """Seconds in a Go duration such as `90s`, `1.5h` or `-2h45m`."""
    written = _trimmed(text, "duration", "90s")
    unsigned = written[1:] if written.startswith(("+", "-")) else written
    if unsigned == "0":
        return 0.0
    if not re.fullmatch(f"(?:{_TERM})+", unsigned):
        raise ValueError(f"{written!r} is not a duration{_duration_advice(unsigned)}")
    total = sum(Fraction(count) * _NANOSECONDS[unit] for count, unit in re.findall(_TERM, unsigned))
    if total >= 2**63:
        raise ValueError(f"{written!r} is too long a duration. Keep it under 2562047h.")
    return float((-total if written.startswith("-") else total) / 10**9)


def format_duration(seconds: float) -> str:
    """As a manifest would write it, in the largest unit that divides it."""
    for unit, length in (("h", 3600), ("m", 60)):
        if seconds and seconds % length == 0:
            return f"{seconds / length:.0f}{unit}"
    return f"{seconds:.12g}s"


def _duration_advice(text: str) -> str:
    if days := re.fullmatch(rf"({_NUMBER}) ?(d|days?|w|weeks?)", text.lower()):
        hours = float(days[1]) * (24 if days[2].startswith("d") else 168)
        return f": there is no unit for days or weeks. Write it in hours: {hours:.12g}h."
    if re.match(r"P[0-9T]", text.upper()):
        return ": ISO 8601 is not read here. Write it like 90s, 30m or 168h."
    if re.fullmatch(_NUMBER, text):
        return f": it has no unit. Add one, as in {text}s, {text}m or {text}h."
    return ". Write it like 90s, 1.5h or 2h45m, with the units ns, us, ms, s, m and h (a day: 24h)."


def parse_quantity(text: str) -> int:
    """Bytes in a Kubernetes quantity such as `4Mi`, `500k` or `1e6`, rounded up."""
    written = _trimmed(text, "size", "4Mi")
    match = re.fullmatch(rf"([+-]?{_NUMBER})(?:[eE]([+-]?[0-9]{{1,2}})|([A-Za-z]*))", written)
    if match and match[3] == "m":
        raise ValueError(f"{written!r} means thousandths of a byte. Write {match[1]}Mi.")
    if not match or (match[3] or "") not in _BYTES:
        raise ValueError(
            f"{written!r} is not a size. Write bytes, or a number followed by Ki, Mi, Gi, k, M "
            "or G, as in 4Mi."
        )
    scale = Fraction(10) ** int(match[2]) if match[2] else _BYTES[match[3]]
    size = math.ceil(Fraction(match[1]) * scale)
    if abs(size) >= 2**63:
        raise ValueError(f"{written!r} is too large a size. Keep it under 8Ei.")
    return size


def parse_bool(text: str) -> bool:
    written = _trimmed(text, "truth value", "true or false")
    if written.lower() not in TRUE + _FALSE:
        raise ValueError(f"{written!r} is neither true nor false. Write true or false.")
    return written.lower() in TRUE


def _trimmed(text: str, what: str, example: str) -> str:
    if len(text := text.strip()) > _LONGEST:
        raise ValueError(f"{len(text)} characters are too many for a {what}. Write {example}.")
    return text
