"""Cursors: where a page ended, in a form that clients only hand back."""

import base64

from perdure.instants import Instant
from perdure.jobs import JobKey
from perdure_sidecar.api.errors import ApiError
from perdure_sidecar.api.management.requests import malformed
from perdure_sidecar.core.records import MAX_NAME_BYTES


def after_instance(at: Instant, instance_id: str, *, by_end: bool = False) -> str:
    return _encode("ended" if by_end else "instances", str(at), instance_id)


def instance_before(cursor: str, *, by_end: bool = False) -> tuple[Instant, str]:
    digits, instance_id = _decode("ended" if by_end else "instances", cursor)
    if not (digits.isdecimal() and len(digits) <= 18):
        raise _foreign()
    return int(digits), instance_id


def after_reminder(key: JobKey) -> str:
    return _encode("reminders", key.name, key.instance_id)


def reminder_before(cursor: str) -> JobKey:
    name, instance_id = _decode("reminders", cursor)
    return JobKey(instance_id, name)


def after_scan(position: str) -> str:
    return _encode("rows", "", position)


def scan_before(cursor: str) -> str:
    return _decode("rows", cursor, longest=MAX_NAME_BYTES + 1)[1]  # As long as a hidden row's id.


def _encode(listing: str, detail: str, instance_id: str) -> str:
    # The id goes last, as it alone may hold the separator. Unescaped, it keeps the URL short.
    text = "\n".join((listing, detail, instance_id))
    return base64.urlsafe_b64encode(text.encode()).decode().rstrip("=")


def _decode(listing: str, cursor: str, longest: int = MAX_NAME_BYTES) -> tuple[str, str]:
    try:
        raw = base64.b64decode(cursor + "=" * (-len(cursor) % 4), altchars=b"-_", validate=True)
        kind, detail, instance_id = raw.decode().split("\n", 2)
    except ValueError:
        raise _foreign() from None
    if kind != listing or not 0 < len(instance_id.encode()) <= longest:
        raise _foreign()
    return detail, instance_id


def _foreign() -> ApiError:
    return malformed("The cursor is not one that this route gave. List again without it.")
