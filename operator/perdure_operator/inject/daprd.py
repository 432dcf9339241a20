"""Reads and changes the container that Dapr's injector adds to a pod."""

from collections.abc import Mapping, Sequence
from typing import Any

Object = dict[str, Any]

HOST = "127.0.0.1"
HTTP_PORT = 3500
PUBLIC_PORT = 3501
"""Dapr has no annotation for either, and does not declare the second."""

_API_PORTS = {
    **dict.fromkeys(("dapr-http", "daprd-http"), "daprd-http"),
    **dict.fromkeys(("dapr-grpc", "daprd-grpc"), "daprd-grpc"),
}
"""The usual names go to Perdure with the usual numbers, so a Service that uses one follows."""


def kept_ports(daprd: Object) -> list[int]:
    """The ports that stay where Dapr's injector put them."""
    declared = daprd.get("ports") or ()
    kept = [port.get("containerPort") for port in declared if port.get("name") not in _API_PORTS]
    return [PUBLIC_PORT, *kept]


def hidden(daprd: Object, ports: Mapping[str, int], block_seconds: float | None) -> Object:
    """The container with its API on the given loopback ports. Applying it twice changes nothing.

    With `block_seconds`, daprd goes on serving for that long after the signal to stop.
    """
    flags = {
        "--dapr-http-port": str(ports["daprd-http-port"]),
        "--dapr-grpc-port": str(ports["daprd-grpc-port"]),
        "--dapr-listen-addresses": HOST,
    }
    if block_seconds is not None:
        flags["--dapr-block-shutdown-duration"] = f"{block_seconds:g}s"
    arguments = list(daprd.get("args") or ())
    for flag, value in flags.items():
        start, end = _span(arguments, flag)
        arguments[start:end] = flag, value
    declared = [
        port | {"name": name, "containerPort": ports[f"{name}-port"]}
        if (name := _API_PORTS.get(port.get("name")))
        else port
        for port in daprd.get("ports") or ()
    ]
    return daprd | {"args": arguments, "ports": declared}


def app_id(daprd: Object) -> str:
    arguments = [*(daprd.get("command") or ()), *(daprd.get("args") or ())]
    start, end = _span(arguments, "--app-id")
    return str(arguments[end - 1]).rpartition("=")[2] if start < end else ""


def _span(arguments: Sequence[str], flag: str) -> tuple[int, int]:
    """Where the last use of the flag is, with its value. If there is none, it is the end."""
    for index, argument in reversed(list(enumerate(arguments))):
        name, equals, _ = argument.partition("=")
        if name in (flag, flag[1:]):
            return index, min(index + (1 if equals else 2), len(arguments))
    return len(arguments), len(arguments)
