"""Groups of subcommands that read their arguments as `dapr`'s do."""

from typing import Any

import typer
from typer.core import TyperGroup

_TAKE_A_VALUE = ("--address", "--namespace", "-n", "--app-id", "-a")


class _Group(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """The flags that choose a sidecar may also come before the subcommand."""
        at = 0
        while at < len(args) and args[at].startswith("-"):
            at += 2 if args[at] in _TAKE_A_VALUE else 1
        return super().parse_args(ctx, [*args[at : at + 1], *args[:at], *args[at + 1 :]])

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        return super().get_command(ctx, "list" if cmd_name == "ls" else cmd_name)


def group(name: str, purpose: str) -> typer.Typer:
    commands = typer.Typer(
        name=name, cls=_Group, add_completion=False, no_args_is_help=True, rich_markup_mode=None
    )
    commands.callback(help=purpose)(lambda: None)
    return commands
