"""The command and its flags."""

import asyncio
import sys
from contextlib import ExitStack
from typing import Annotated

import typer

from perdure.units import parse_duration
from perdure_cli.terminal import Format, Output, note

commands = typer.Typer(add_completion=False, rich_markup_mode=None)


def _seconds(text: str) -> float:
    try:
        if (seconds := parse_duration(text)) > 0:
            return seconds
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None
    raise typer.BadParameter("it must be more than zero. Write it like 30s.")


@commands.command()
def replay(
    *,
    file: Annotated[
        str, typer.Argument(metavar="FILE", help="From `perdure workflow export`. - is stdin.")
    ],
    command: Annotated[
        list[str], typer.Argument(metavar="-- COMMAND...", help="Starts the app's worker.")
    ],
    timeout: Annotated[
        float, typer.Option(metavar="TIME", parser=_seconds, help="For the answer to one turn.")
    ] = "30s",  # type: ignore[assignment]
    start_timeout: Annotated[
        float, typer.Option(metavar="TIME", parser=_seconds, help="For the worker to connect.")
    ] = "2m",  # type: ignore[assignment]
    output: Output = Format.SHORT,
) -> None:
    """Check that an app's code still fits exported histories.

    No activity runs, and nothing is started or stored. The exit status is 0 if all fit, 1 if one
    diverges or its workflow is missing, 2 if the file cannot be used, and 3 if some could not be
    checked.
    """
    from perdure_cli.replay import checking, lines, report
    from perdure_cli.replay.build import Build

    try:
        with ExitStack() as stack:
            source = sys.stdin.buffer if file == "-" else stack.enter_context(open(file, "rb"))
            build = Build(command, timeout, start_timeout)
            results = asyncio.run(checking.check_all(lines.histories(source), build))
    except OSError as error:
        note(f"Error: cannot read {file!r}: {error.strerror}. Give the file before the --.")
        raise typer.Exit(2) from None
    except lines.Unusable as error:
        note(f"Error: {error}")
        raise typer.Exit(2) from None
    report.show(results, output)
    raise typer.Exit(results.exit_status)
