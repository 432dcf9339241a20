"""How gRPC writes messages, metadata, deadlines and statuses in HTTP/2."""

import binascii
import zlib
from base64 import b64decode, b64encode
from collections.abc import Iterable
from struct import Struct
from typing import TypeAlias
from urllib.parse import quote

from perdure_sidecar.api.grpc.calls import CallFailed, Metadata
from perdure_sidecar.api.grpc_codes import Code

Headers: TypeAlias = tuple[tuple[bytes, bytes], ...]

PREFIX = Struct(">BI")
"""Before each message: whether it is compressed, and its size."""
RESPONSE: Headers = ((b":status", b"200"), (b"content-type", b"application/grpc"))
OK: Headers = ((b"grpc-status", b"0"),)

_NOT_METADATA = frozenset(
    b"te content-type content-length grpc-timeout grpc-encoding grpc-accept-encoding".split()
)
_UNESCAPED = bytes(range(0x20, 0x7F)).replace(b"%", b"")
_SECONDS = {b"H": 3600.0, b"M": 60.0, b"S": 1.0, b"m": 1e-3, b"u": 1e-6, b"n": 1e-9}
_MAX_TIMEOUT_DIGITS = 18
_WINDOW_BITS = {b"gzip": 16 + zlib.MAX_WBITS, b"deflate": zlib.MAX_WBITS}


def status(code: Code, details: str) -> Headers:
    message = quote(details, safe=_UNESCAPED, errors="replace").encode()
    if message != message.strip():  # HTTP/2 forbids a space at either end of a value.
        message = message.replace(b" ", b"%20")
    return (b"grpc-status", b"%d" % code), (b"grpc-message", message)


def headers_of(metadata: Metadata) -> Headers:
    return tuple(
        (key.encode(), value.encode() if isinstance(value, str) else b64encode(value).rstrip(b"="))
        for key, value in metadata
    )


def metadata_of(headers: Iterable[tuple[bytes, bytes]]) -> Metadata:
    metadata: list[tuple[str, str | bytes]] = []
    for name, value in headers:
        if name.startswith(b":") or name in _NOT_METADATA:
            continue
        key = name.decode()
        if not key.endswith("-bin"):
            metadata.append((key, value.decode(errors="replace")))
            continue
        try:  # Padding is optional, and a proxy may have joined several values.
            metadata += [(key, b64decode(part + b"==")) for part in value.split(b",")]
        except binascii.Error:
            details = f"The value of {key[:200]} is not base64. Encode it."
            raise CallFailed(Code.INVALID_ARGUMENT, details) from None
    return tuple(metadata)


def seconds_of(timeout: bytes) -> float | None:
    """None for a value that is not a timeout."""
    digits, unit = timeout[:-1], _SECONDS.get(timeout[-1:])
    if unit is None or not digits.isdigit() or len(digits) > _MAX_TIMEOUT_DIGITS:
        return None
    return int(digits) * unit


def decompress(message: bytes, encoding: bytes, most: int) -> bytes:
    """Stops after `most` bytes, however many the message would give."""
    if encoding not in _WINDOW_BITS:
        details = "The request's compression is not supported. Use gzip, deflate or none."
        raise CallFailed(Code.UNIMPLEMENTED, details)
    stream = zlib.decompressobj(_WINDOW_BITS[encoding])
    try:
        plain = stream.decompress(message, most)
    except zlib.error:
        plain = b""
    if not stream.eof and len(plain) < most:
        details = f"The request is not valid {encoding.decode()}. Check the client's compression."
        raise CallFailed(Code.INVALID_ARGUMENT, details)
    return plain
