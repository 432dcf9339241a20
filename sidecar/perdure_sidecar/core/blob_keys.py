"""The key of a blob: `PREFIX/STORE/NAMESPACE/APP/INSTANCE/EXECUTION/SEQUENCE-FRESH`.

Each segment is escaped to characters that mean nothing special to any blob store, and that stay
distinct on a file system that ignores case.
"""

import hashlib
import re

from perdure_sidecar.core.policy import Policy

LONGEST_SEGMENT = 200
_UNSAFE = re.compile(rb"[^a-z0-9-]")
_ESCAPED = re.compile(rb"_([0-9a-f]{2})")


def root(policy: Policy, prefix: str) -> str:
    """The key prefix under which only this app, on this state store, writes."""
    return "/".join((prefix, *map(_escape, (policy.store_id, policy.namespace, policy.app_id)), ""))


def key(root: str, instance_id: str, execution_id: str, sequence: int, fresh_id: str) -> str:
    return f"{root}{_escape(instance_id)}/{_escape(execution_id)}/{sequence:08d}-{fresh_id}"


def instance_of(root: str, key: str) -> str | None:
    """The instance that a key belongs to.

    Returns None if the key is not under `root`, or if the id was too long and was hashed.
    """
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
