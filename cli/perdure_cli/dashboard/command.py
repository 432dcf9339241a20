"""`perdure dashboard`."""

import logging
from typing import Annotated

import typer

from perdure import logs
from perdure_cli.connect.base import CannotConnect
from perdure_cli.connect.target import AppId, Kubernetes, Namespace

log = logging.getLogger(__name__)

_EXPOSURE = (
    "The dashboard has no login and no TLS. Anyone who can reach it can read every payload, and "
    "start, terminate and purge workflows, without the API token."
)


def dashboard(
    addresses: Annotated[
        list[str] | None,
        typer.Option(
            "--address",
            metavar="HOST:PORT",
            help="A sidecar's HTTP port. Repeat it for several apps.  [default: DAPR_HTTP_PORT, or "
            "every local sidecar, or 3500]",
        ),
    ] = None,
    kubernetes: Kubernetes = False,
    namespace: Namespace = None,
    app_id: AppId = None,
    port: Annotated[
        int,
        typer.Option(
            *("--dashboard-port", "--port", "-p"),
            min=0,
            max=65535,
            metavar="PORT",
            help="Its port. 0 picks a free one.",
        ),
    ] = 8080,
    listen_address: Annotated[
        str, typer.Option(metavar="IP", help="Anything but loopback needs --expose.")
    ] = "127.0.0.1",
    expose: Annotated[
        bool, typer.Option("--expose", help=f"Allow an address beyond loopback. {_EXPOSURE}")
    ] = False,
    allow_host: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A host name that browsers may use. May be repeated."),
    ] = None,
    log_as_json: Annotated[
        bool, typer.Option("--log-as-json", help="Log JSON, one object a line.")
    ] = False,
) -> None:
    """See and operate the workflows of one or more apps in a browser.

    With -k and no -a, it covers every app of the namespace.

    It sends DAPR_API_TOKEN to the sidecar itself, so the token never reaches the browser.
    """
    import asyncio

    from perdure.transport.addresses import ip_of
    from perdure_cli.dashboard.apps import covered
    from perdure_cli.dashboard.guard import Guard, host_name
    from perdure_cli.dashboard.server import serve
    from perdure_sidecar.api.listeners import CannotListen, Endpoint

    ip = ip_of("127.0.0.1" if listen_address == "localhost" else listen_address)
    if ip is None:
        message = f"{listen_address!r} is not an IP address. Give one without a port."
        raise typer.BadParameter(message, param_hint="--listen-address")
    if not (ip.is_loopback or expose):
        message = f"{ip} is beyond loopback. {_EXPOSURE} Add --expose to accept that."
        raise typer.BadParameter(message, param_hint="--listen-address")
    for name in allow_host or ():
        if host_name(name) != name.lower():
            message = f"{name!r} is not a host name. Give one like ops.example.com, with no port."
            raise typer.BadParameter(message, param_hint="--allow-host")
    guard = Guard(frozenset(map(str.lower, allow_host or ())), any_ip=not ip.is_loopback)
    endpoint = Endpoint(port, (str(ip),), "--dashboard-port", "--listen-address")

    if log_as_json:
        logs.configure("info", as_json=True)

    def say(level: int, line: str) -> None:
        if log_as_json:
            log.log(level, "%s", line)
        else:
            typer.echo(logs.printable(line), err=level > logging.INFO)

    def announce(url: str) -> None:
        if not ip.is_loopback:
            say(logging.WARNING, f"Warning: listening on {ip}. {_EXPOSURE}")
        say(logging.INFO, f"The dashboard is at {url}")

    async def main() -> None:
        async with covered(addresses or (), kubernetes, namespace, app_id) as apps:
            await serve(apps, endpoint, guard, announce)

    try:
        asyncio.run(main())
    except (CannotConnect, CannotListen) as error:
        say(logging.ERROR, f"Error: {error}")
        raise typer.Exit(1) from None
