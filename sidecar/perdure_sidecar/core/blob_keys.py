"""Where a blob is kept: `PREFIX/STORE/NAMESPACE/APP/INSTANCE/EXECUTION/SEQUENCE-FRESH`.

Each segment is escaped down to what every target takes literally, file systems that ignore case
included.
"""

import hashlib
import re

from perdure_sidecar.core.policy import Policy

LONGEST_SEGMENT = 200
_UNSAFE = re.compile(rb"[^a-z0-9-]")
_ESCAPED = re.compile(rb"_([0-9a-f]{2})")


def root(policy: Policy, prefix: str) -> str:
    """Nothing but this app, on this state store, writes below it."""
    return "/".join((prefix, *map(_escape, (policy.store_id, policy.namespace, policy.app_id)), ""))


def key(root: str, instance_id: str, execution_id: str, sequence: int, fresh_id: str) -> str:
    return f"{root}{_escape(instance_id)}/{_escape(execution_id)}/{sequence:08d}-{fresh_id}"


def instance_of(root: str, key: str) -> str | None:
    """None if the key is not one of ours, or the id was too long to be spelled out in it."""
    segments = key.removeprefix(root).split("/")
    if not key.startswith(root) or len(segments) != 3:
        return None
    spelled = _ESCAPED.sub(lambda match: bytes([int(match[1], 16)]), segments[0].encode())
    instance_id = spelled.decode(errors="replace")
    return instance_id if _escape(instance_id) == segments[0] else None


def _escape(text: str) -> str:
    escaped = _UNSAFE.sub(lambda match: b"_%02x" % match[0][0], text.encode()).decode() or "_"
    if len(escaped) <= LONGEST_SEGMENT:
        return escaped
    digest = hashlib.sha256(text.encode()).hexdigest()
    return f"{escaped[: LONGEST_SEGMENT - len(digest) - 1]}.{digest}"
