"""`perdure scheduler`."""

import re
import socket
from pathlib import Path
from typing import Annotated

import typer

from perdure_cli.server_flags import all_or_none, checked, file_option, port_option, tls_files

_DEFAULT_ETCD = "127.0.0.1:2379"
_ENDPOINT = re.compile(r"(?:(https?)://)?([\w.-]+|\[[\da-fA-F:.]+\]):(\d{1,5})/?", re.ASCII)


def scheduler(
    replica_id: Annotated[
        str, typer.Option("--id", help="This replica's name.", show_default="host name and port")
    ] = "",
    port: Annotated[int, port_option("Where sidecars connect.")] = 50006,
    listen_address: Annotated[
        str,
        typer.Option(
            help="The address of all three ports.",
            show_default="loopback; every interface with TLS or --insecure",
        ),
    ] = "",
    etcd_endpoints: Annotated[
        str, typer.Option(metavar="HOST:PORT,...", help="The members of the etcd cluster.")
    ] = _DEFAULT_ETCD,
    in_memory: Annotated[
        bool, typer.Option("--in-memory", help="Use no etcd. There can be only one such scheduler.")
    ] = False,
    first_start: Annotated[bool, typer.Option("--first-start", hidden=True)] = False,
    replica_count: Annotated[int, typer.Option(min=1, help="How many schedulers you run.")] = 1,
    healthz_port: Annotated[int, port_option("Serves /healthz.")] = 8080,
    metrics_port: Annotated[int, port_option("Serves Prometheus metrics.")] = 9090,
    log_level: Annotated[str, typer.Option(help="debug, info, warn, error or fatal.")] = "info",
    log_as_json: Annotated[bool, typer.Option("--log-as-json", help="Log in JSON.")] = False,
    tls_cert: Annotated[
        Path | None, file_option("The scheduler's certificate, for mutual TLS.")
    ] = None,
    tls_key: Annotated[Path | None, file_option("Its private key.")] = None,
    tls_ca: Annotated[Path | None, file_option("The CA that signs sidecars' certificates.")] = None,
    etcd_cert: Annotated[Path | None, file_option("A client certificate for etcd.")] = None,
    etcd_key: Annotated[Path | None, file_option("Its private key.")] = None,
    etcd_ca: Annotated[Path | None, file_option("The CA that signs etcd's certificates.")] = None,
    etcd_client_username: Annotated[
        str, typer.Option(metavar="NAME", help="The user, for an etcd that asks for a password.")
    ] = "",
    etcd_client_password: Annotated[
        str,
        typer.Option(
            envvar="PERDURE_ETCD_PASSWORD",
            help="Its password. Prefer the variable: other users can read a command line.",
        ),
    ] = "",
    insecure: Annotated[
        bool, typer.Option("--insecure", help="Listen beyond loopback without TLS.")
    ] = False,
) -> None:
    """Run one replica of the scheduler, which keeps reminders and placement in etcd."""
    import uvloop

    from perdure import logs
    from perdure.tasks import CriticalTaskFailed, supervise
    from perdure.transport import CannotListen
    from perdure.transport.tls import BadCertificate
    from perdure_scheduler.kv.etcd import EtcdUser
    from perdure_scheduler.kv.etcd_tls import EtcdTlsFiles
    from perdure_scheduler.process import Options, serve

    replica_id = replica_id or f"{socket.gethostname()}:{port}"
    all_or_none({"--etcd-cert": etcd_cert, "--etcd-key": etcd_key})
    endpoints, wants_tls = _parse_endpoints(etcd_endpoints, bool(etcd_ca or etcd_cert))
    # A Secret that was made from a file ends in that file's line break.
    user = EtcdUser(etcd_client_username.rstrip("\r\n"), etcd_client_password.rstrip("\r\n"))
    if not in_memory and bool(user.name) != bool(user.password):
        message = "it goes with a password, in PERDURE_ETCD_PASSWORD. Give both, or neither."
        raise typer.BadParameter(message, param_hint="--etcd-client-username")
    uses_etcd = wants_tls or user.name or etcd_endpoints != _DEFAULT_ETCD
    if in_memory and (replica_count > 1 or uses_etcd):
        message = "it runs one replica, without etcd. Leave out --replica-count and --etcd-..."
        raise typer.BadParameter(message, param_hint="--in-memory")
    bare_host = listen_address.strip("[]")
    options = Options(
        replica_id=replica_id,
        replica_count=replica_count,
        etcd_endpoints=[] if in_memory else endpoints,
        etcd_tls=checked(None, EtcdTlsFiles, etcd_ca, etcd_cert, etcd_key) if wants_tls else None,
        etcd_user=user if user.name else None,
        host=f"[{bare_host}]" if ":" in bare_host else bare_host,
        port=port,
        healthz_port=healthz_port,
        metrics_port=metrics_port,
        tls=tls_files(tls_cert, tls_key, tls_ca),
        insecure=insecure,
        first_start=first_start,
    )
    checked("--log-level", logs.configure, log_level, log_as_json, instance=replica_id)
    try:
        uvloop.run(supervise(serve(options)))
    except (CannotListen, BadCertificate, CriticalTaskFailed) as error:
        typer.echo(logs.printable(str(error)), err=True)
        raise typer.Exit(1) from None


def _parse_endpoints(text: str, has_certificates: bool) -> tuple[list[str], bool]:
    """Returns each as `host:port`, and whether to use TLS."""
    endpoints, schemes = [], {"https"} if has_certificates else set()
    for item in text.strip(", ").split(","):
        match = _ENDPOINT.fullmatch(item.strip())
        if not match or not 0 < int(match[3]) < 65536:
            raise typer.BadParameter(
                "Write each endpoint as HOST:PORT, such as 127.0.0.1:2379, with commas between.",
                param_hint="--etcd-endpoints",
            )
        endpoints.append(f"{match[2]}:{match[3]}")
        schemes.add(match[1])
    if {"http", "https"} <= schemes:
        raise typer.BadParameter(
            "An http:// endpoint cannot be used with https:// ones or with etcd certificates.",
            param_hint="--etcd-endpoints",
        )
    return endpoints, "https" in schemes
