"""The flags that several commands share, and how their values are read."""

import json
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any, NamedTuple

import typer
from typer.core import TyperCommand

from perdure.units import parse_duration

UNFINISHED = ("PENDING", "RUNNING", "SUSPENDED", "STALLED")
FINISHED = ("COMPLETED", "FAILED", "TERMINATED", "CANCELED")


class Filtered(TyperCommand):
    """The base for the commands that take filters. It refuses a filter that is given twice.

    Otherwise the last value would win, and select other workflows than the user meant.
    """

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for flag in given:
            if flag.opts[0].startswith("--filter-") and given.count(flag) > 1:
                message = "it is given twice. Give it once; only statuses make a list, with commas."
                raise typer.BadParameter(message, ctx, param_hint=" or ".join(flag.opts))
        return super().parse_args(ctx, args)


def not_empty(text: str) -> str:
    """A shell variable that is unset must not turn a filter into no filter."""
    if not text:
        raise typer.BadParameter("it is empty. Give a value, or leave it out.")
    return text


def json_text(text: str) -> str:
    def refuse(constant: str) -> None:
        raise ValueError(constant)

    try:
        json.loads(text, parse_constant=refuse, parse_int=str)
    except (ValueError, RecursionError):
        raise typer.BadParameter(
            """it is not JSON, and SDKs read nothing else. Write it like '{"sku": 7}', or """
            """'"text"' for a string."""
        ) from None
    return text


def past(text: str) -> str:
    return _time(text, -1)


def future(text: str) -> str:
    return _time(text, 1)


def _time(text: str, direction: int) -> str:
    try:
        if text[4:5] == "-":
            moment = datetime.fromisoformat(text)
            return _written(moment.replace(tzinfo=moment.tzinfo or UTC))
        if (seconds := parse_duration(text)) < 0:
            raise ValueError("a duration here has no sign. Write it like 30m.")
    except (ValueError, OverflowError) as error:
        advice = f"{str(error).rstrip('.')}. A time is written as 2030-01-31T09:00:00Z."
        raise typer.BadParameter(advice) from None
    return _written(datetime.now(UTC) + timedelta(seconds=direction * seconds))


def _written(moment: datetime) -> str:
    return moment.astimezone(UTC).isoformat().replace("+00:00", "Z")


def _statuses(text: str) -> str:
    names = [name.strip().upper() for name in text.split(",")]
    for name in names:
        if name not in UNFINISHED + FINISHED:
            known = ", ".join(UNFINISHED + FINISHED)
            raise typer.BadParameter(f"{name!r} is not a status that a workflow has. Use {known}.")
    return ",".join(names)


def _no_database(_: str) -> str:
    raise typer.BadParameter("Perdure asks the sidecar, never the database. Leave this flag out.")


def _reject(text: str) -> str:
    if text != "reject":
        raise typer.BadParameter("write reject, or leave it out to follow the workflow's policy.")
    return text


def option(names: str, metavar: str, purpose: str, parser: Any = not_empty) -> Any:
    return typer.Option(*names.split(), metavar=metavar, parser=parser, help=purpose)


Id = Annotated[str, typer.Argument(metavar="ID", help="The instance ID.")]
Ids = Annotated[list[str] | None, typer.Argument(metavar="ID", help="In place of filters.")]
Input = Annotated[str | None, option("--input -x", "JSON", "The payload.", json_text)]
StartInput = Annotated[
    str | None, option("--start-input", "JSON", "The workflow's input, if it starts.", json_text)
]
IdReuse = Annotated[
    str | None, option("--id-reuse", "reject", "Refuse the ID of a finished workflow too.", _reject)
]
Reason = Annotated[str | None, option("--reason -r", "TEXT", "Why, for the history.", str)]
All = Annotated[bool, typer.Option("--all", help="Every workflow that this can apply to.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="List the workflows, and change nothing.")]
Recursive = Annotated[bool, typer.Option(help="Include child workflows.")]
Database = Annotated[
    str | None,
    typer.Option(
        "--connection-string", "-c", "--table-name", "-t", parser=_no_database, hidden=True
    ),
]


class Filters(NamedTuple):
    """The `--filter-*` flags of one command, already validated.

    `parameters` returns those that were given, which `listing` and `bulk` send to the management
    API.
    """

    name: Annotated[str | None, option("--filter-name -w", "NAME", "Only this workflow.")] = None
    status: Annotated[
        str | None,
        option("--filter-status --all-filter-status -s", "STATUS,...", "Only these.", _statuses),
    ] = None
    created_after: Annotated[
        str | None,
        option("--filter-max-age -m", "AGE|TIME", "Only those created since, as in 2h.", past),
    ] = None
    created_before: Annotated[
        str | None,
        option("--filter-min-age --all-older-than", "AGE|TIME", "Only those created before.", past),
    ] = None
    id_prefix: Annotated[
        str | None, option("--filter-id-prefix", "TEXT", "Only IDs that begin so.")
    ] = None
    parent: Annotated[str | None, option("--filter-parent", "ID", "Only this one's children.")] = (
        None
    )
    stall_reason: Annotated[
        str | None, option("--filter-stall-reason", "REASON", "Only those stalled for this reason.")
    ] = None
    ended_after: Annotated[
        str | None,
        option("--filter-ended-after", "AGE|TIME", "Only those that ended since, as in 1h.", past),
    ] = None
    ended_before: Annotated[
        str | None,
        option("--filter-ended-before", "AGE|TIME", "Only those that ended before.", past),
    ] = None
    cause: Annotated[
        str | None, option("--filter-cause", "KEY", "Only failures of a cause in the overview.")
    ] = None

    def parameters(self) -> dict[str, str]:
        named = {
            "name": self.name,
            "status": self.status,
            "createdAfter": self.created_after,
            "createdBefore": self.created_before,
            "idPrefix": self.id_prefix,
            "parent": self.parent,
            "stallReason": self.stall_reason,
            "endedAfter": self.ended_after,
            "endedBefore": self.ended_before,
            "cause": self.cause,
        }
        return {name: value for name, value in named.items() if value is not None}

    def only_stalled(self) -> bool:
        return self.status == "STALLED" or self.stall_reason is not None
