"""`perdure clock`."""

from typing import Annotated

import typer

from perdure_cli import terminal
from perdure_cli.client import Json, Target
from perdure_cli.groups import group

clock = group("clock", "Control the clock of a sidecar that has --skip-time.")


@clock.command()
def show(*, target: Target) -> None:
    """Show the sidecar's time."""
    _print(target.run(lambda client: client.get("clock")))


@clock.command()
def advance(
    *,
    duration: Annotated[str, typer.Argument(metavar="DURATION", help="Such as 90m or 720h.")],
    target: Target,
) -> None:
    """Move the clock forward, and wait for the work that comes due."""
    _print(target.run(lambda client: client.post("advance-clock", by=duration)))


@clock.command()
def pause(*, target: Target) -> None:
    """Stop skipping to the timers of workflows that clients wait for."""
    _print(target.run(lambda client: client.post("pause-skipping")))


@clock.command()
def resume(*, target: Target) -> None:
    """Skip to them again."""
    _print(target.run(lambda client: client.post("resume-skipping")))


def _print(state: Json) -> None:
    ahead = terminal.duration(state["skippedSeconds"])
    paused = " Skipping is paused." if state["paused"] else ""
    typer.echo(f"It is {terminal.to_the_second(state['now'])}, {ahead} ahead of real time.{paused}")
