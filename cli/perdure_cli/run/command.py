"""`perdure run`."""

import os
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from perdure_cli.daprd_flags import flags_of, read_flags
from perdure_cli.run.plan import AppPlan, Flags, as_arguments, tidied
from perdure_cli.terminal import note

_SHORT = {
    "a": "app-id",
    "p": "app-port",
    "P": "app-protocol",
    "c": "config",
    "d": "components-path",
    "H": "dapr-http-port",
    "G": "dapr-grpc-port",
    "I": "dapr-internal-grpc-port",
    "M": "metrics-port",
    "u": "unix-domain-socket",
    "f": "run-file",
    "k": "kubernetes",
}
"""The short flags of `dapr run`."""
_NEEDS_COMMAND = "Give the app's command after --, as in: perdure run -- python app.py"


class RunCommand(TyperCommand):
    """The `perdure run` command, which takes the flags of `dapr run` and of `perdure sidecar`.

    Typer parses only the command's own flags. The others, and the app's command, are left in
    `ctx.obj` for `run`.
    """

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        cut = args.index("--") if "--" in args else len(args)
        sidecar = ctx.parent.command.get_command(ctx, "sidecar")
        (own_values, own_switches), (values, switches) = flags_of(self), flags_of(sidecar)
        turned_off = {off: name for name, offs in switches.items() for off in offs}
        own: list[str] = []
        words: list[str] = []
        flags: dict[str, list[str]] = {}
        names = [*own_values, *values], [*own_switches, *switches, "kubernetes"]
        for name, value in read_flags(args[:cut], *names, _SHORT):
            if not name and value in turned_off:
                name, value = turned_off[value], "false"
            if name == "kubernetes":
                ctx.fail("-k is not supported. To run on Kubernetes, install Perdure's Helm chart.")
            elif name in own_switches:
                own += [f"--{name}"] if value == "true" else []
            elif name in own_values:
                own.append(f"--{name}={value}")
            elif name in ("resources-path", "components-path"):
                listed = [value] if os.path.exists(value) else value.split(",")
                flags.setdefault("resources-path", []).extend(listed)
            elif name:
                flags.setdefault(name, []).append(tidied(name, value))
            else:
                (own if value in ctx.help_option_names else words).append(value)
        super().parse_args(ctx, own)

        # Without `--`, a flag after the command's first word could be the app's or ours.
        is_command = cut == len(args) and words == args[cut - len(words) :]
        if words and not words[0].startswith("-"):
            if not is_command or any(word.startswith("-") for word in words):
                ctx.fail(_NEEDS_COMMAND)
            command, words = words, []
        else:
            command = args[cut + 1 :]
        # A mistake that the sidecar's parser finds is reported before anything starts.
        sidecar.make_context("run", ["--app-id=app", *as_arguments(flags), *words], ctx.parent)
        schedulers = flags.get("scheduler-host-address", [""])[-1]
        if schedulers.replace(",", "").strip() and ":" not in schedulers:  # As `dapr run` allows.
            ctx.fail(
                "--scheduler-host-address names Perdure's schedulers, each as HOST:PORT. Give "
                "Dapr's scheduler as --daprd-scheduler-host-address."
            )
        if ctx.params["run_file"] is None:
            if not command and (cut < len(args) or not flags):
                ctx.fail(_NEEDS_COMMAND)
        elif command:
            ctx.fail("The run file gives each app's command. Leave out either -f or the command.")
        ctx.obj = flags, command
        return []


def run(
    ctx: typer.Context,
    run_file: Annotated[
        str | None,
        typer.Option(
            *("--run-file", "-f"),
            metavar="FILE",
            help="Run the apps of a dapr.yaml, or of the one in this directory.",
        ),
    ] = None,
    daprd: Annotated[
        str | None,
        typer.Option(
            metavar="PATH",
            help="Start this daprd too, for everything but workflows.  [default: the one that "
            "`dapr init` installed, if the app has Components or Subscriptions]",
        ),
    ] = None,
    no_daprd: Annotated[bool, typer.Option("--no-daprd", help="Start no daprd.")] = False,
    runtime_path: Annotated[
        str | None,
        typer.Option(
            metavar="DIR",
            help="The directory that holds Dapr's .dapr.  [default: DAPR_RUNTIME_PATH, or home]",
        ),
    ] = None,
    daprd_scheduler_host_address: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT",
            help="Dapr's scheduler, for daprd. Empty means none.  [default: localhost:50006]",
        ),
    ] = None,
    dashboard: Annotated[
        bool, typer.Option("--dashboard", help="Serve the dashboard too, on a free loopback port.")
    ] = False,
    dashboard_port: Annotated[
        int | None, typer.Option(min=0, max=65535, metavar="PORT", help="The same, on this port.")
    ] = None,
) -> None:
    """Run an app with a sidecar of its own, and exit with the app's status.

    It takes the flags of `dapr run` and of `perdure sidecar`. Unless they are given, ports are
    free ones and the app ID is `app`. The app finds them in DAPR_GRPC_PORT, DAPR_HTTP_PORT and
    APP_ID.
    """
    from perdure_cli.run.daprd import installed, is_needed
    from perdure_cli.run.supervisor import run_apps

    flags, command = ctx.obj
    has_own_daprd = run_file is None and "daprd-grpc-address" in flags
    if daprd is not None and (no_daprd or has_own_daprd):
        ctx.fail("--daprd starts a daprd. Leave out --no-daprd and the addresses of another one.")
    program = None if daprd is None else _executable(daprd)
    if runtime_path is not None:
        flags["runtime-path"] = [runtime_path and os.path.abspath(runtime_path)]
    if daprd_scheduler_host_address is not None:
        flags["daprd-scheduler-host-address"] = [daprd_scheduler_host_address]
    elif flags.get("scheduler-host-address") == [""]:  # This is how `dapr run` is told of none.
        flags["daprd-scheduler-host-address"] = [""]

    if run_file is None:
        plans = [AppPlan(flags={"app-id": ["app"], **flags}, command=command)]
    else:
        plans = _read_run_file(run_file, flags)
        if len(plans) > 1 and plans[0].flag("skip-time") == "true":
            ctx.fail("--skip-time is for one app. The apps of a run file form a cluster.")
    has_own_certificate = plans[0].flag("tls-cert") or plans[0].flag("scheduler-host-address")
    if len(plans) == 1 and not has_own_certificate and plans[0].signs_history():
        plans = [_with_certificate(plans[0])]
    if program:
        plans = [replace(plan, daprd=program) for plan in plans]
    elif not (no_daprd or has_own_daprd) and any(map(installed, plans)):
        # The apps of a run file invoke each other through daprd, so either all have one or none.
        invoked = run_file is not None and any(plan.flag("app-port") for plan in plans)
        if invoked or any(map(is_needed, plans)):
            optional = run_file is None
            plans = [replace(p, daprd=installed(p), daprd_is_optional=optional) for p in plans]
    if dashboard and dashboard_port is None:
        dashboard_port = 0
    raise typer.Exit(run_apps(plans, dashboard_port, from_file=run_file is not None))


def _with_certificate(plan: AppPlan) -> AppPlan:
    from perdure_cli.run.certificates import with_signing_certificate

    try:
        return with_signing_certificate(plan)
    except OSError as error:
        message = f"no certificate for signing can be written there: {error.strerror}."
        raise typer.BadParameter(message, param_hint="--data-dir") from None


def _executable(path: str) -> str:
    if found := shutil.which(path):
        return os.path.abspath(found)
    raise typer.BadParameter(
        f"{path!r} is not a program. Give the path of daprd, such as ~/.dapr/bin/daprd.",
        param_hint="--daprd",
    )


def _read_run_file(path: str, flags: Flags) -> list[AppPlan]:
    from perdure.manifests import ManifestError
    from perdure_cli.run import run_file

    try:
        plans, warnings = run_file.read(Path(path), flags)
    except ManifestError as error:
        typer.echo(str(error), err=True)
        raise typer.Exit(1) from None
    for warning in warnings:
        note(f"Warning: {warning}")
    return plans
