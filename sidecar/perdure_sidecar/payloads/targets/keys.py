"""What every target accepts as a key, so that none of them reads one as a way out of its root."""

import re

from perdure_sidecar.payloads.protocol import BlobMissing, BlobUnavailable

MAX_KEY_BYTES = 900

_SEGMENT = re.compile(r"[A-Za-z0-9._-]{1,250}")


def is_key(text: str) -> bool:
    return len(text) <= MAX_KEY_BYTES and all(
        _SEGMENT.fullmatch(segment) and segment not in (".", "..") for segment in text.split("/")
    )


def check_key(key: str) -> None:
    if not is_key(key):
        raise BlobUnavailable(
            f"{key[:100]!r} is not a valid blob key. A key has at most {MAX_KEY_BYTES} letters, "
            "digits, '-', '_', '.' and '/', and no part of it is empty, '.' or '..'. "
            "Check payloadOffload.keyPrefix."
        )


def check_prefix(prefix: str) -> None:
    if not prefix.endswith("/"):
        raise ValueError("A prefix ends in '/'.")
    check_key(prefix[:-1])


def missing(key: str, where: str) -> BlobMissing:
    return BlobMissing(
        f"NoSuchKey: {where} has nothing under {key}. Restore it, and check that nothing else "
        "deletes or expires what is stored there."
    )
