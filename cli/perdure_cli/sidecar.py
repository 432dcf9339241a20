"""`perdure sidecar`."""

import json
import logging
import os
import re
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from perdure import logs, memory, pre_stop
from perdure.units import parse_duration, parse_quantity
from perdure_cli.daprd_flags import UNUSED
from perdure_cli.server_flags import checked, file_option, port_option, tls_files

if TYPE_CHECKING:
    from perdure_sidecar.options import Options
    from perdure_sidecar.stopping import Stop

log = logging.getLogger(__name__)


_DATA_DIR = ".perdure"
_DEFAULT_BODY_MIB = 4
_DEFAULT_GRACE = 5
_LONGEST_GRACE = 24 * 3600
_MAX_NAME_BYTES = 253
_TOKEN_FILE = Path("/var/run/secrets/perdure.io/identity/token")
_CERTIFICATE_DIR = Path("/var/run/perdure")
_MAX_TERMINATION_BYTES = 4096
"""The kubelet keeps only the end of a longer message."""


def _addresses(purpose: str) -> Any:
    return typer.Option(metavar="IP,...", help=f"{purpose}  [default: loopback]")


def sidecar(
    ctx: typer.Context,
    app_id: Annotated[str, typer.Option(metavar="ID", help="The app whose workflows these are.")],
    dapr_grpc_port: Annotated[int, port_option("Where workflow SDKs connect.")] = 50001,
    dapr_http_port: Annotated[int, port_option("The HTTP API.")] = 3500,
    dapr_listen_addresses: Annotated[str, _addresses("For the gRPC and HTTP ports.")] = "",
    grpc_server: Annotated[
        str,
        typer.Option(
            metavar="NAME",
            envvar="PERDURE_GRPC_SERVER",
            help="What serves the gRPC port: native or grpcio.  [default: native, if installed]",
        ),
    ] = "",
    dapr_public_port: Annotated[
        int | None, port_option("A port for health and metadata alone.")
    ] = None,
    dapr_public_listen_address: Annotated[str, _addresses("For the public port.")] = "",
    enable_metrics: Annotated[bool, typer.Option(help="Serve Prometheus metrics.")] = True,
    metrics_port: Annotated[int, port_option("Where metrics are served.")] = 9090,
    metrics_listen_address: Annotated[str, _addresses("For the metrics port.")] = "",
    config: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE",
            readable=False,
            help="A Configuration. Repeat to overlay. In Kubernetes mode, its name.",
        ),
    ] = None,
    resources_path: Annotated[
        list[Path] | None,
        typer.Option(
            *("--resources-path", "--components-path"),
            metavar="DIR",
            readable=False,
            help="A directory of Components. May be repeated.",
        ),
    ] = None,
    data_dir: Annotated[
        str, typer.Option(metavar="DIR", help="Where state goes if no Component takes it.")
    ] = _DATA_DIR,
    max_body_size: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="The largest message. 0 is no limit.  [default: 4Mi]"),
    ] = None,
    dapr_http_max_request_size: Annotated[
        int, typer.Option(metavar="MIB", help="The older form of --max-body-size, which wins.")
    ] = _DEFAULT_BODY_MIB,
    instance_cache_size: Annotated[
        str,
        typer.Option(
            metavar="SIZE",
            envvar="PERDURE_INSTANCE_CACHE_SIZE",
            help="The memory for workflows that are kept loaded.  [default: 64Mi, or less under a "
            "memory limit]",
        ),
    ] = "",
    memory_limit: Annotated[
        str,
        typer.Option(
            metavar="SIZE",
            envvar="PERDURE_MEMORY_LIMIT",
            help="Size caches and budgets to fit this. 0 is no limit.  [default: the container's]",
        ),
    ] = "",
    dapr_graceful_shutdown_seconds: Annotated[
        int, typer.Option(metavar="SECONDS", help="The deadline of a stop. 0 allows a day.")
    ] = _DEFAULT_GRACE,
    dapr_block_shutdown_duration: Annotated[
        str, typer.Option(metavar="DURATION", help="How long to keep serving before a stop begins.")
    ] = "0s",
    daprd_grpc_address: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="A daprd, for every call but workflows.")
    ] = "",
    daprd_http_address: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="The same daprd's HTTP port.")
    ] = "",
    scheduler_host_address: Annotated[
        str, typer.Option(metavar="HOST:PORT,...", help="The schedulers of a cluster.")
    ] = "",
    dapr_internal_grpc_port: Annotated[int, port_option("For calls between sidecars.")] = 0,
    dapr_internal_grpc_listen_address: Annotated[
        str,
        typer.Option(
            metavar="IP",
            help="For that port.  [default: loopback; with TLS or --insecure, DAPR_HOST_IP or the "
            "address that reaches the schedulers]",
        ),
    ] = "",
    tls_cert: Annotated[Path | None, file_option("This app's certificate, for mutual TLS.")] = None,
    tls_key: Annotated[Path | None, file_option("Its private key.")] = None,
    tls_ca: Annotated[Path | None, file_option("The CA of the cluster's certificates.")] = None,
    retired_ca: Annotated[
        Path | None, file_option("Earlier CAs, which only verify signed history.")
    ] = None,
    insecure: Annotated[
        bool, typer.Option("--insecure", help="Let sidecars call beyond loopback without TLS.")
    ] = False,
    mode: Annotated[
        str, typer.Option("--mode", metavar="MODE", help="standalone, or kubernetes in a pod.")
    ] = "standalone",
    control_plane_address: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="The operator, in Kubernetes mode.")
    ] = "",
    import_from_dapr: Annotated[
        bool,
        typer.Option("--import-from-dapr", help="In Kubernetes mode, import daprd's workflows."),
    ] = False,
    skip_time: Annotated[
        bool,
        typer.Option("--skip-time", help="For tests: jump to the timers of awaited workflows."),
    ] = False,
    log_level: Annotated[
        str, typer.Option(metavar="LEVEL", help="debug, info, warn, error or fatal.")
    ] = "info",
    log_as_json: Annotated[bool, typer.Option(help="Log JSON, one object a line.")] = False,
    ready_fd: Annotated[int | None, typer.Option(hidden=True)] = None,
    with_stdin: Annotated[bool, typer.Option("--stop-with-stdin", hidden=True)] = False,
    identity_token_file: Annotated[Path, typer.Option(hidden=True)] = _TOKEN_FILE,
    certificate_dir: Annotated[Path, typer.Option(hidden=True)] = _CERTIFICATE_DIR,
    drain_seconds: Annotated[
        int, typer.Option(hidden=True, min=0, envvar=pre_stop.SECONDS_VARIABLE)
    ] = 0,
    termination_log: Annotated[str, typer.Option(hidden=True)] = "/dev/termination-log",
) -> None:
    """Run the sidecar that Dapr Workflow SDKs connect to.

    It takes daprd's flags. NAMESPACE sets the namespace, and DAPR_API_TOKEN a token that callers
    have to present.
    """
    from perdure_sidecar.stopping import stop_with_stdin, watch_for_stop

    checked("--app-id", check_app_id, app_id)
    namespace = read_namespace()
    checked(
        "--log-level", logs.configure, log_level, log_as_json, app_id=app_id, namespace=namespace
    )
    if max_body_size is None:
        mebibytes = dapr_http_max_request_size
        body_size = (_DEFAULT_BODY_MIB if mebibytes < 0 else mebibytes) << 20
    else:
        body_size = checked("--max-body-size", parse_quantity, max_body_size)
    block = checked("--dapr-block-shutdown-duration", parse_duration, dapr_block_shutdown_duration)
    block = min(max(block, 0), _LONGEST_GRACE)
    grace = _DEFAULT_GRACE if dapr_graceful_shutdown_seconds < 0 else dapr_graceful_shutdown_seconds
    grace = min(grace or _LONGEST_GRACE, _LONGEST_GRACE)
    schedulers = checked("--scheduler-host-address", _schedulers, scheduler_host_address)
    if relays := bool(daprd_grpc_address or daprd_http_address):
        checked("--daprd-grpc-address", _daprd, daprd_grpc_address, dapr_grpc_port)
        checked("--daprd-http-address", _daprd, daprd_http_address, dapr_http_port)
    checked("--data-dir", check_data_dir, data_dir)
    if in_pod := checked("--mode", _is_kubernetes, mode):
        checked("--control-plane-address", _operator, control_plane_address)
        from_operator = {"--resources-path": resources_path, "--tls-cert": tls_cert}
        from_operator["--retired-ca"] = retired_ca
        for flag in (flag for flag, given in from_operator.items() if given):
            message = "in Kubernetes mode the operator provides this. Leave it out."
            raise typer.BadParameter(message, param_hint=flag)
        if len(config or ()) > 1:
            raise typer.BadParameter("a pod has one Configuration.", param_hint="--config")
    elif import_from_dapr:
        message = "it is for Kubernetes mode. Elsewhere, run `perdure import dapr` first."
        raise typer.BadParameter(message, param_hint="--import-from-dapr")
    elif control_plane_address:
        ctx.meta[UNUSED].append("--control-plane-address")
    if skip_time:
        if schedulers or in_pod:
            message = (
                "it is for tests on a sidecar that runs on its own. Leave it out in a cluster."
            )
            raise typer.BadParameter(message, param_hint="--skip-time")
        if data_dir == _DATA_DIR:  # The app's runs in real time keep their own state there.
            data_dir = os.path.join(_DATA_DIR, "skip-time")
    if unused := ctx.meta[UNUSED]:
        log.info("Ignored daprd flags that Perdure does not use: %s", ", ".join(unused))

    # Ahead of the slow imports, so that an early signal ends the process as cleanly as a late one.
    stop = watch_for_stop(block + grace)
    if with_stdin:
        stop_with_stdin(stop)

    from perdure.transport.addresses import in_both_families
    from perdure_sidecar.api.grpc.servers import choose_server
    from perdure_sidecar.api.listeners import Endpoint
    from perdure_sidecar.api.relay.daprd import DaprdAddresses
    from perdure_sidecar.options import ClusterOptions, Options, PodOptions

    tls, pod = tls_files(tls_cert, tls_key, tls_ca), None
    if in_pod:
        from perdure.transport.tls import TlsFiles
        from perdure_sidecar.pod.credentials import retired_roots_file

        tls = TlsFiles(*(certificate_dir / name for name in ("tls.crt", "tls.key", "ca.crt")))
        retired_ca = retired_roots_file(tls)
        pod = PodOptions(
            operator=control_plane_address.strip(),
            configuration=str(config[0]) if config else "",
            token_file=identity_token_file,
            tls=tls,
            import_from_dapr=import_from_dapr,
            drain_seconds=drain_seconds,
        )

    def endpoint(port: int, port_flag: str, hosts: str, hosts_flag: str) -> Endpoint:
        addresses = tuple(host.strip("[]") for host in _listed(hosts))
        if hosts_flag != "--dapr-listen-addresses":  # The app's ports open only as they are told.
            addresses = tuple(map(in_both_families, addresses))
        return Endpoint(port, addresses, port_flag, hosts_flag)

    api_hosts = dapr_listen_addresses, "--dapr-listen-addresses"
    public_hosts = dapr_public_listen_address, "--dapr-public-listen-address"
    metrics_hosts = metrics_listen_address, "--metrics-listen-address"
    cluster = ClusterOptions(
        schedulers=schedulers,
        port=dapr_internal_grpc_port,
        listen_host=dapr_internal_grpc_listen_address.strip(),
        host_ip=os.environ.get("DAPR_HOST_IP", "").strip(),
        tls=tls,
        insecure=insecure,
    )
    options = Options(
        app_id=app_id,
        namespace=namespace,
        grpc=endpoint(dapr_grpc_port, "--dapr-grpc-port", *api_hosts),
        http=endpoint(dapr_http_port, "--dapr-http-port", *api_hosts),
        public=(
            None
            if dapr_public_port is None
            else endpoint(dapr_public_port, "--dapr-public-port", *public_hosts)
        ),
        metrics=(
            endpoint(metrics_port, "--metrics-port", *metrics_hosts) if enable_metrics else None
        ),
        config_files=() if pod else tuple(config or ()),
        resource_paths=tuple(resources_path or ()),
        data_dir=Path(data_dir),
        max_body_size=body_size,
        memory_limit=checked("--memory-limit", _memory_limit, memory_limit),
        cache_size=checked("--instance-cache-size", _cache_size, instance_cache_size),
        shutdown_block=block,
        shutdown_grace=grace,
        cluster=cluster if schedulers else None,
        pod=pod,
        daprd=DaprdAddresses(daprd_grpc_address, daprd_http_address) if relays else None,
        grpc_server=checked("--grpc-server", choose_server, grpc_server),
        skip_time=skip_time,
        tls=tls,
        retired_ca=retired_ca,
    )
    _serve(options, stop, ready_fd, log_as_json, termination_log)


def _serve(
    options: "Options",
    stop: "Stop",
    ready_fd: int | None,
    as_json: bool,
    termination_log: str,
) -> None:
    import uvloop

    from perdure.tasks import CriticalTaskFailed, supervise
    from perdure_cli.connect import discovery
    from perdure_scheduler.embedded import EmbeddedJobs
    from perdure_sidecar.process import START_UP_FAILURES, serve

    while_serving = ExitStack()

    def announce(ports: Mapping[str, int]) -> None:
        """Tells `perdure run`, and this user's other commands, where the sidecar listens."""
        address = discovery.address_of(options.http.hosts, ports["http_port"])
        me = discovery.LocalSidecar(options.app_id, options.namespace, address)
        try:
            while_serving.enter_context(discovery.announced(me))
        except OSError as error:
            log.info("`perdure workflow` will need --address to find this sidecar: %s", error)
        tell_supervisor({"app_id": options.app_id, "hosts": options.grpc.hosts, **ports})
        stop.api_called.add_done_callback(lambda _: tell_supervisor("shutting down"))

    def tell_supervisor(message: object) -> None:
        if ready_fd is not None:
            with suppress(BrokenPipeError):
                os.write(ready_fd, f"{json.dumps(message)}\n".encode())

    async def main() -> None:
        await serve(options, os.environ, EmbeddedJobs, stop, announce)

    try:
        with while_serving:
            uvloop.run(supervise(main()))
    except (*START_UP_FAILURES, CriticalTaskFailed) as error:
        if options.pod:
            _leave_reason(termination_log, str(error))
        for line in str(error).split("\n"):
            if as_json:
                log.critical("%s", line)
            else:
                typer.echo(f"Error: {logs.printable(line)}", err=True)
        raise typer.Exit(1) from None


def _leave_reason(termination_log: str, reason: str) -> None:
    """For `kubectl describe pod`. The kubelet makes the file, so it is never created here."""
    text = "\n".join(map(logs.printable, reason.split("\n")))
    with suppress(OSError), open(termination_log, "r+b") as file:
        file.write(text.encode()[:_MAX_TERMINATION_BYTES])
        file.truncate()


def _name(text: str) -> str:
    if not text.isprintable() or not 0 < len(text.encode()) <= _MAX_NAME_BYTES:
        raise ValueError(f"give 1 to {_MAX_NAME_BYTES} bytes of printable text, such as orders.")
    return text


def read_namespace() -> str:
    return checked("NAMESPACE", _name, os.environ.get("NAMESPACE") or "default")


def check_data_dir(text: str) -> None:
    if not text:
        raise ValueError("it is empty. Name a directory.")


def check_app_id(text: str) -> str:
    if "." in _name(text):
        raise ValueError(f"{text!r} has a dot, which Dapr forbids in an app ID. Use '-' or '_'.")
    return text


def _memory_limit(text: str) -> int:
    if not text:
        return memory.container_limit()
    return _size(text) if parse_quantity(text) else 0


def _cache_size(text: str) -> int | None:
    return _size(text) if text else None


def _size(text: str) -> int:
    if (size := parse_quantity(text)) < 1 << 20:
        raise ValueError(f"{text!r} is less than 1Mi. Give a size with its unit, such as 256Mi.")
    return size


def _schedulers(text: str) -> tuple[str, ...]:
    for address in _listed(text):
        if not _is_address(address):
            raise ValueError(f"{address!r} is not HOST:PORT. Write it like 127.0.0.1:50006.")
    return _listed(text)


def _daprd(text: str, own_port: int) -> None:
    if not _is_address(text) or not re.fullmatch(r"([\w.-]+|\[[\w:.]+\]):\d+", text, re.ASCII):
        raise ValueError(
            "give daprd's HOST:PORT, such as 127.0.0.1:3510. Relaying needs both "
            "--daprd-grpc-address and --daprd-http-address."
        )
    if text in (f"{host}:{own_port}" for host in ("localhost", "127.0.0.1", "[::1]", "0.0.0.0")):
        raise ValueError("that is this sidecar's own port. Move daprd to another, and name that.")


def _is_kubernetes(mode: str) -> bool:
    if mode not in ("standalone", "kubernetes"):
        raise ValueError(f"{mode!r} is not a mode. Use standalone or kubernetes.")
    return mode == "kubernetes"


def _operator(text: str) -> None:
    if "," in text or not _is_address(text.strip()):
        raise ValueError(
            "give the operator's HOST:PORT, such as perdure-operator.perdure-system.svc:6500."
        )


def _is_address(text: str) -> bool:
    host, _, port = text.rpartition(":")
    return bool(host) and "/" not in host and port.isdecimal() and 0 < int(port) < 65536


def _listed(text: str) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, text.split(","))))
