"""The result and the error that every way of reaching a sidecar shares."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from asyncio import Future


class CannotConnect(Exception):
    """No sidecar could be chosen or reached. Commands print the message, which names the cause
    and the remedy, and exit with status 1."""


@dataclass(frozen=True, slots=True)
class Connection:
    """The address of a sidecar's HTTP API, and the headers that authenticate requests to it.

    `connect` gives it to commands and the dashboard. Its `repr` never shows the API token.
    """

    base_url: str
    """Such as http://127.0.0.1:3500, with no path."""
    headers: Mapping[str, str] = field(repr=False)
    lost: "Future[None]"
    """Completes if the address stops working for good, as when kubectl exits."""
    pod: str = ""
    """The pod that the address is forwarded to, if any."""
