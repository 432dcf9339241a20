"""`perdure workflow overview`: what has started and ended, and one line for each cause."""

from perdure_cli import terminal
from perdure_cli.client import Client, Json, Refused
from perdure_cli.terminal import Format, note, say

_SERIES = ("started", "completed", "failed", "terminated")
_STALLS = {"STALLED": "count", "NAME": "name", "REASON": "stallReason"}
_FAILURES = {
    "FAILED": "count",
    "NAME": "name",
    "ERROR": "errorType",
    "STEP": "step",
    "LATEST": "ago",
    "CAUSE": "cause",
}
_MESSAGE = {"MESSAGE": "message"}
_MESSAGE_CHARACTERS = 120


async def show(client: Client, period: str, name: str | None, form: str) -> None:
    try:
        stats = await client.get("stats", period=period, name=name)
    except Refused as refusal:
        if refusal.code == "ERR_NOT_FOUND":
            raise Refused("", "This sidecar's release has no overview. Upgrade it.") from None
        raise
    if form not in (Format.SHORT, Format.WIDE):
        terminal.print_document(stats, form)
        return
    since, more = terminal.to_the_second(stats["from"]), _MESSAGE if form == Format.WIDE else {}
    sums = (f"{sum(each[label] for each in stats['intervals']):,} {label}" for label in _SERIES)
    say(f"Since {since}: {', '.join(sums)}.")
    if stats["failures"]:
        say("")
        terminal.print_table(_FAILURES | more, list(map(_failure_cells, stats["failures"])))
        _note_the_rest(stats["moreFailureGroups"])
        note(
            "To list a line's workflows: perdure workflow list -w NAME --filter-cause CAUSE "
            f"--filter-ended-after {since}"
        )
    for unread in stats["unreadFailures"]:
        failures = terminal.counted(unread["count"], "earlier failure")
        note(f"{unread['name']} has {failures} not grouped. Run this again, or shorten --period.")
    if stats["stalls"]:
        say("")
        terminal.print_table(_STALLS | more, list(map(_cells, stats["stalls"])))
        _note_the_rest(stats["moreStallGroups"])
        note("To try a line's again: perdure workflow retry -w NAME --filter-stall-reason REASON")


def _cells(group: Json) -> Json:
    message = (group["latest"] or {}).get("failureMessage") or ""
    clipped = terminal.clipped(message, _MESSAGE_CHARACTERS)
    return group | {"count": f"{group['count']:,}", "message": clipped}


def _failure_cells(group: Json) -> Json:
    ago = terminal.relative(group["latest"]["endedAt"])
    return _cells(group) | {"ago": ago, "cause": group["filters"]["cause"]}


def _note_the_rest(groups: int) -> None:
    if groups:
        note(f"Not shown: {terminal.counted(groups, 'smaller group')}. Narrow it with -w.")
