"""Which address a server may listen on."""

import socket
from ipaddress import IPv4Address, IPv6Address, ip_address

from perdure.transport.protocol import CannotListen

_LOOPBACK = "127.0.0.1"


def ip_of(host: str) -> IPv4Address | IPv6Address | None:
    try:
        return ip_address(host.strip("[]"))
    except ValueError:
        return None


def in_both_families(host: str) -> str:
    """`0.0.0.0` covers IPv6 too where the machine has it, as it does for gRPC, etcd and daprd."""
    return "::" if host == "0.0.0.0" and socket.has_dualstack_ipv6() else host


def where_to_listen(address: str, *, may_expose: bool) -> tuple[str, int]:
    """An empty host means every interface, or loopback for a link that may not be exposed."""
    host, colon, port = address.rpartition(":")
    if not (colon and port.isdecimal() and int(port) < 65536):
        raise CannotListen(f"Cannot listen on {address!r}. Write the address as host:port.")
    if host == "localhost":
        # gRPC would settle for the IPv6 port while another process held the IPv4 one.
        host = _LOOPBACK
    ip = ip_of(host)
    if isinstance(ip, IPv6Address):
        host = f"[{ip}]"
    if may_expose or (ip and ip.is_loopback):
        return host or "0.0.0.0", int(port)
    if not host or (ip and ip.is_unspecified):
        return _LOOPBACK, int(port)
    raise CannotListen(
        f"Refusing to listen on {address} without TLS: anyone who can reach it could act as any "
        "app. Give certificate files, or pass --insecure on a network that you trust."
    )
