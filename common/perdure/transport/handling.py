"""How every transport reports what went wrong in a handler, so that they cannot differ."""

import logging

from perdure.transport.protocol import Refused, TransportError, UnknownMethod, Unreachable

log = logging.getLogger(__name__)

_MAX_REASON_BYTES = 2000
STREAM_ENDED = "The stream has ended."


def check_size(message: bytes, limit: int) -> bytes:
    if len(message) > limit:
        raise Refused(
            f"A message of {len(message):,} bytes is over the internal link's limit of {limit:,}."
        )
    return message


def no_such_method(method: str) -> Refused:
    return UnknownMethod(
        f"The peer does not serve {method!r}. Check its address, and that it runs this version."
    )


def for_caller(method: str, error: Exception) -> TransportError:
    """What the caller of a handler that raised `error` is told."""
    if not isinstance(error, TransportError):
        # Its text stays here: it could quote a payload.
        log.error("a handler failed", extra={"method": method}, exc_info=error)
        return Unreachable(f"The handler of {method!r} failed. See the peer's log.")
    reason = str(error).encode(errors="replace")[:_MAX_REASON_BYTES].decode(errors="ignore")
    return Refused(reason) if isinstance(error, Refused) else Unreachable(reason)
