"""`perdure operator`."""

import os
import socket
from datetime import timedelta
from pathlib import Path
from typing import Annotated

import typer

from perdure_cli.server_flags import checked, port_option

_PULL_POLICIES = ("Always", "IfNotPresent", "Never")
_SHORTEST_LIFETIME, _LONGEST_LIFETIME = 2, 365 * 86400


def operator(
    sidecar_image: Annotated[str, typer.Option(help="The image of injected sidecars.")],
    scheduler_host_address: Annotated[
        str, typer.Option(metavar="HOST:PORT,...", help="The schedulers that sidecars use.")
    ],
    sidecar_image_pull_policy: Annotated[
        str, typer.Option(help="Always, IfNotPresent or Never.")
    ] = "IfNotPresent",
    sidecar_cpu_request: Annotated[
        str, typer.Option(metavar="CPU", help="For sidecars whose pods request none, like 100m.")
    ] = "",
    sidecar_memory_request: Annotated[
        str, typer.Option(metavar="SIZE", help="For sidecars whose pods request none, like 128Mi.")
    ] = "",
    scheduler_replica_count: Annotated[
        int, typer.Option(min=1, help="How many schedulers share each global limit.")
    ] = 1,
    namespace_selector: Annotated[
        str, typer.Option(metavar="LABELS", help="Serve only namespaces with these labels.")
    ] = "",
    native_sidecar: Annotated[
        bool, typer.Option(help="Inject a sidecar that starts before its app and outlives it.")
    ] = True,
    beside_dapr: Annotated[
        bool,
        typer.Option(
            "--beside-dapr",
            help="Dapr serves the same namespaces. Report only on the Configurations that "
            "Perdure's pods use, or that have its annotation.",
        ),
    ] = False,
    webhook_port: Annotated[
        int, port_option("Serves the admission webhooks, at /mutate and /validate.", minimum=1)
    ] = 9443,
    delivery_port: Annotated[
        int, port_option("Where sidecars get certificates and manifests.", minimum=1)
    ] = 6500,
    healthz_port: Annotated[int, port_option("Serves /healthz.", minimum=1)] = 8080,
    metrics_port: Annotated[int, port_option("Serves Prometheus metrics.", minimum=1)] = 9090,
    listen_address: Annotated[
        str,
        typer.Option(
            help="The address of all four ports.",
            show_default="every interface; loopback with --kubeconfig",
        ),
    ] = "",
    kubeconfig: Annotated[
        Path | None,
        typer.Option(exists=True, dir_okay=False, help="In place of the pod's service account."),
    ] = None,
    certificate_lifetime: Annotated[
        str, typer.Option(metavar="DURATION", help="Certificates are renewed at half of it.")
    ] = "24h",
    cluster_domain: Annotated[str, typer.Option(help="The DNS suffix.")] = "cluster.local",
    work_dir: Annotated[Path, typer.Option(help="For its own certificate.")] = Path("/tmp/perdure"),
    log_level: Annotated[str, typer.Option(help="debug, info, warn, error or fatal.")] = "info",
    log_as_json: Annotated[bool, typer.Option("--log-as-json", help="Log in JSON.")] = False,
) -> None:
    """Run one replica of the Kubernetes operator, in the namespace that NAMESPACE names."""
    import uvloop

    from perdure import logs
    from perdure_operator.inject import values
    from perdure_operator.settings import OperatorSettings

    if not (namespace := os.environ.get("NAMESPACE", "").strip()):
        raise typer.BadParameter("NAMESPACE is not set. Set it to the operator's own namespace.")
    if sidecar_image_pull_policy not in _PULL_POLICIES:
        raise typer.BadParameter(
            f"Write one of {', '.join(_PULL_POLICIES)}.", param_hint="--sidecar-image-pull-policy"
        )
    requests = {}
    if cpu := sidecar_cpu_request.strip():
        checked("--sidecar-cpu-request", values.cores, cpu)
        requests["cpu"] = cpu
    if memory := sidecar_memory_request.strip():
        checked("--sidecar-memory-request", values.memory, memory)
        requests["memory"] = memory
    settings = OperatorSettings(
        namespace=namespace,
        pod_name=os.environ.get("POD_NAME") or socket.gethostname(),
        sidecar_image=sidecar_image,
        sidecar_image_pull_policy=sidecar_image_pull_policy,
        sidecar_requests=requests,
        scheduler_host_address=scheduler_host_address,
        scheduler_replica_count=scheduler_replica_count,
        namespace_selector=namespace_selector.strip(),
        native_sidecar=native_sidecar,
        beside_dapr=beside_dapr,
        webhook_port=webhook_port,
        delivery_port=delivery_port,
        healthz_port=healthz_port,
        metrics_port=metrics_port,
        listen_address=listen_address or ("127.0.0.1" if kubeconfig else "0.0.0.0"),
        kubeconfig=kubeconfig,
        certificate_lifetime=checked("--certificate-lifetime", _lifetime, certificate_lifetime),
        cluster_domain=cluster_domain,
        work_dir=work_dir,
    )
    checked("--log-level", logs.configure, log_level, log_as_json, instance=settings.pod_name)

    from perdure.tasks import CriticalTaskFailed
    from perdure_operator.process import CannotRun, serve

    try:
        uvloop.run(serve(settings))
    except (CannotRun, CriticalTaskFailed) as error:
        typer.echo(logs.printable(str(error)), err=True)
        raise typer.Exit(1) from None


def _lifetime(text: str) -> timedelta:
    from perdure.units import parse_duration

    seconds = parse_duration(text)
    if not _SHORTEST_LIFETIME <= seconds <= _LONGEST_LIFETIME:
        raise ValueError("It is out of range. Write 2s to 8760h, such as 24h.")
    return timedelta(seconds=seconds)
