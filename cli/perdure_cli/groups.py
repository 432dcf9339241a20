"""Groups of subcommands that read their arguments as `dapr`'s do."""

from collections.abc import Callable
from functools import wraps
from inspect import Parameter, Signature, signature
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


class _Commands(typer.Typer):
    def command(self, *arguments: Any, **options: Any) -> Callable[[Any], Any]:
        register = super().command(*arguments, **options)
        return lambda function: register(_with_shared_flags(function))


def _with_shared_flags(function: Callable[..., None]) -> Callable[..., None]:
    """Lets a command take a `NamedTuple` of flags, such as `Target`, as one parameter.

    Typer is shown the tuple's fields in that parameter's place, and the command gets the tuple.
    """
    tuples, shown = {}, list[Parameter]()
    for name, parameter in signature(function).parameters.items():
        if hasattr(parameter.annotation, "_fields"):
            tuples[name] = parameter.annotation
            shown += signature(parameter.annotation).parameters.values()
        else:
            shown.append(parameter)

    @wraps(function)
    def command(**given: object) -> None:
        for name, flags in tuples.items():
            given[name] = flags(*map(given.pop, flags._fields))
        function(**given)

    keywords = [parameter.replace(kind=Parameter.KEYWORD_ONLY) for parameter in shown]
    command.__signature__ = Signature(keywords)  # type: ignore[attr-defined]
    return command


def group(name: str, purpose: str) -> typer.Typer:
    commands = _Commands(
        name=name, cls=_Group, add_completion=False, no_args_is_help=True, rich_markup_mode=None
    )
    commands.callback(help=purpose)(lambda: None)
    return commands
