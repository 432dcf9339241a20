"""`perdure run`."""

from itertools import islice
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

_DEFAULT_FLAGS = ("--app-id=app", "--dapr-grpc-port=0", "--dapr-http-port=0", "--metrics-port=0")
"""They go first, because the last of a repeated flag wins."""
_OWN_FLAGS = ("--dashboard", "--dashboard-port")


class RunCommand(TyperCommand):
    """The `perdure run` command, which splits its arguments at `--`.

    It parses only its own flags. The other flags go to the sidecar unchanged, and everything after
    `--` is the app's command.
    """

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        cut = args.index("--") if "--" in args else len(args)
        given, command = iter(args[:cut]), args[cut + 1 :]
        own: list[str] = []
        flags: list[str] = []
        for flag in given:
            is_own = flag.partition("=")[0] in (*ctx.help_option_names, *_OWN_FLAGS)
            (own if is_own else flags).append(flag)
            if flag == "--dashboard-port":
                own.extend(islice(given, 1))
        super().parse_args(ctx, own)
        if not command:
            ctx.fail("Give the app's command after --, as in: perdure run -- python app.py")
        ctx.obj = flags, command
        return []


def run(
    ctx: typer.Context,
    dashboard: Annotated[
        bool, typer.Option("--dashboard", help="Serve the dashboard too, on a free loopback port.")
    ] = False,
    dashboard_port: Annotated[
        int | None, typer.Option(min=0, max=65535, metavar="PORT", help="The same, on this port.")
    ] = None,
) -> None:
    """Run an app with a sidecar of its own, and exit with the app's status.

    It takes every flag of `perdure sidecar`. Unless they are given, ports are free ones and the
    app ID is `app`. The app finds them in DAPR_GRPC_PORT, DAPR_HTTP_PORT and APP_ID.
    """
    from perdure_cli.supervisor import run_app

    flags, command = ctx.obj
    if dashboard and dashboard_port is None:
        dashboard_port = 0
    raise typer.Exit(run_app([*_DEFAULT_FLAGS, *flags], command, dashboard_port))
