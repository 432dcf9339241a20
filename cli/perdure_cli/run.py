"""`perdure run`."""

from typing import Any

import typer
from typer.core import TyperCommand

_DEFAULT_FLAGS = ("--app-id=app", "--dapr-grpc-port=0", "--dapr-http-port=0", "--metrics-port=0")
"""They go first, because the last of a repeated flag wins."""


class RunCommand(TyperCommand):
    """Leaves the flags to the sidecar, and the command to the app."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        cut = args.index("--") if "--" in args else len(args)
        flags, command = args[:cut], args[cut + 1 :]
        super().parse_args(ctx, [flag for flag in flags if flag in ctx.help_option_names])
        if not command:
            ctx.fail("Give the app's command after --, as in: perdure run -- python app.py")
        ctx.obj = flags, command
        return []


def run(ctx: typer.Context) -> None:
    """Run an app with a sidecar of its own, and exit with the app's status.

    It takes every flag of `perdure sidecar`. Unless they are given, ports are free ones and the
    app ID is `app`. The app finds them in DAPR_GRPC_PORT, DAPR_HTTP_PORT and APP_ID.
    """
    from perdure_cli.supervisor import supervise

    flags, command = ctx.obj
    raise typer.Exit(supervise([*_DEFAULT_FLAGS, *flags], command))
