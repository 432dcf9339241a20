"""The `perdure` command. Each subcommand imports what it needs only when it runs."""

import io
import sys
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from perdure_cli.daprd_flags import DaprdCommand
from perdure_cli.dashboard.command import dashboard
from perdure_cli.operator import operator
from perdure_cli.run import RunCommand, run
from perdure_cli.scheduler import scheduler
from perdure_cli.sidecar import sidecar
from perdure_cli.terminal import note
from perdure_cli.validate import validate

_LOADED_ON_USE = {
    "workflow": "perdure_cli.workflow.commands",
    "schedule": "perdure_cli.schedule",
    "reminders": "perdure_cli.reminders",
    "limits": "perdure_cli.limits",
    "clock": "perdure_cli.clock",
    "replay": "perdure_cli.replay.command:commands",
    "import": "perdure_cli.importing:commands",
}
_WORK_ON_WINDOWS = ("validate", "workflow", "wf", "schedule", "reminders", "limits", "clock")
"""The others need uvloop, file locks or signals that Windows lacks."""


class _Commands(TyperGroup):
    """Loads the groups of subcommands only on use, which keeps a sidecar's start fast."""

    def list_commands(self, ctx: Any) -> list[str]:
        return [*super().list_commands(ctx), *_LOADED_ON_USE]

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        name = "workflow" if cmd_name == "wf" else cmd_name
        if name in _LOADED_ON_USE:
            module, _, group = _LOADED_ON_USE[name].partition(":")
            return typer.main.get_command(getattr(import_module(module), group or name))
        return super().get_command(ctx, name)


app = typer.Typer(
    cls=_Commands,
    add_completion=False,
    no_args_is_help=True,
    # A decorated traceback could show local variables, and they hold secrets.
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["--help", "-h"], "max_content_width": 100},
)
app.command(cls=RunCommand, options_metavar="[SIDECAR FLAGS] -- COMMAND...")(run)
app.command(cls=DaprdCommand)(sidecar)
app.command()(scheduler)
app.command()(operator)
app.command()(validate)
app.command()(dashboard)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        typer.echo(f"perdure {version('perdure')}")
        raise typer.Exit


@app.callback()
def _perdure(
    context: typer.Context,
    _version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """A durable workflow runtime for unmodified Dapr Workflow SDKs."""
    # Names and payloads may hold characters that the terminal's encoding does not have.
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    if sys.platform == "win32" and (command := context.invoked_subcommand) not in _WORK_ON_WINDOWS:
        note(f"perdure {command} needs Linux or macOS. On Windows, run it in WSL or a container.")
        raise typer.Exit(1)


def main() -> None:
    app(prog_name="perdure")
