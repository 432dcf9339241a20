"""Chooses the sidecar that a command talks to. Slow imports wait until `connect` is called."""

import os
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Annotated
from urllib.parse import urlsplit

import typer

from perdure_cli.connect.base import CannotConnect, Connection

_DEFAULT_NAMESPACE = "default"
_DEFAULT_ADDRESS = "127.0.0.1:3500"

Address = Annotated[
    str | None,
    typer.Option(
        "--address",
        metavar="HOST:PORT",
        help="A sidecar's HTTP port.  [default: DAPR_HTTP_PORT, or the one local sidecar, or 3500]",
    ),
]
Kubernetes = Annotated[
    bool, typer.Option("--kubernetes", "-k", help="Reach a pod of the app through kubectl.")
]
Namespace = Annotated[
    str | None,
    typer.Option(
        "--namespace", "-n", metavar="NAME", help="The app's namespace.  [default with -k: default]"
    ),
]
AppId = Annotated[
    str | None,
    typer.Option("--app-id", "-a", metavar="ID", help="The app, where several are running."),
]


def check_flags(
    address: str | None, kubernetes: bool, namespace: str | None, app_id: str | None
) -> None:
    if kubernetes and address is not None:
        raise CannotConnect("--address and -k each choose a sidecar. Give only one of them.")
    if "" in (namespace, app_id):  # As from a shell variable that is unset.
        raise CannotConnect("-a or -n is empty. Give a value, or leave it out.")


def namespace_in_cluster(namespace: str | None) -> str:
    return namespace or _DEFAULT_NAMESPACE


@asynccontextmanager
async def connect(
    address: str | None, kubernetes: bool, namespace: str | None, app_id: str | None
) -> AsyncIterator[Connection]:
    """Yields a connection once the sidecar has answered and proved to be the requested app's."""
    import asyncio

    from perdure_cli.connect.kubectl import forwarded
    from perdure_cli.connect.probe import probe

    token = os.environ.get("DAPR_API_TOKEN", "")
    pod, lost = "", asyncio.Future[None]()  # Only a port forward ever completes it.
    check_flags(address, kubernetes, namespace, app_id)
    async with AsyncExitStack() as stack:
        if kubernetes:
            forward = forwarded(namespace_in_cluster(namespace), app_id)
            address, pod, pods_token, lost = await stack.enter_async_context(forward)
            token = pods_token or token
        elif address is None:
            address = _local_address(namespace, app_id)
        if not (token.isascii() and token.isprintable()):
            raise CannotConnect(
                "DAPR_API_TOKEN holds a character that a header cannot carry. Use printable ASCII."
            )
        connection = Connection(
            _base_url(address), {"dapr-api-token": token} if token else {}, lost, pod
        )
        found = await probe(connection)
        # Without this, a forgotten -k would run the command against any sidecar on this machine.
        asked = app_id or found[0], namespace or found[1]
        if found != asked:
            raise CannotConnect(
                f"The sidecar at {address} serves {found[0]!r} in namespace {found[1]!r}, not "
                f"{asked[0]!r} in {asked[1]!r}. Give another --address, or -k for Kubernetes."
            )
        yield connection


@asynccontextmanager
async def connect_to_apps(
    addresses: Sequence[str], namespace: str | None, app_id: str | None
) -> AsyncIterator[dict[str, Connection]]:
    """Yields a connection by app ID. If nothing chooses a sidecar, every local one is taken."""
    from perdure_cli.connect.discovery import running
    from perdure_cli.connect.probe import probe

    if not (addresses or app_id is not None or _inherited_address()):
        addresses = [each.address for each in running() if namespace in (None, each.namespace)]
    connections: dict[str, Connection] = {}
    async with AsyncExitStack() as stack:
        for address in dict.fromkeys(addresses) or [None]:
            connection = await stack.enter_async_context(connect(address, False, namespace, app_id))
            name, _ = await probe(connection)
            if (other := connections.setdefault(name, connection)) is not connection:
                raise CannotConnect(
                    f"Several sidecars of {name!r} are running, at {address} and "
                    f"{urlsplit(other.base_url).netloc}. Give one --address for each app."
                )
        yield connections


def _inherited_address() -> str | None:
    port = os.environ.get("DAPR_HTTP_PORT")
    return os.environ.get("DAPR_HTTP_ENDPOINT") or (port and f"127.0.0.1:{port}")


def _local_address(namespace: str | None, app_id: str | None) -> str:
    from perdure_cli.connect.discovery import running

    inherited, everyone = _inherited_address(), running()
    matching = [each for each in everyone if app_id in (None, each.app_id)]
    if app_id:
        preferred = namespace or _DEFAULT_NAMESPACE
        matching = [each for each in matching if each.namespace == preferred] or matching
    if inherited and not (app_id and len(matching) == 1):
        return inherited
    if len(matching) == 1:
        return matching[0].address
    if not everyone:
        return _DEFAULT_ADDRESS
    listed = ", ".join(f"{each.app_id} at {each.address}" for each in matching or everyone)
    if not matching:
        raise CannotConnect(
            f"No sidecar of {app_id!r} runs on this machine, only: {listed}. Check -a, give "
            "--address, or add -k for Kubernetes."
        )
    raise CannotConnect(f"Several sidecars are running: {listed}. Choose with -a or --address.")


def _base_url(address: str) -> str:
    try:
        url = urlsplit(address if "://" in address else f"http://{address}")
        extras = url.path.strip("/") or url.query or url.fragment or "@" in url.netloc
        has_port = url.port or "://" in address
        if url.scheme in ("http", "https") and url.hostname and has_port and not extras:
            return f"{url.scheme}://{url.netloc}"
    except ValueError:
        pass
    raise CannotConnect(f"{address!r} is not HOST:PORT. Write it like {_DEFAULT_ADDRESS}.")
