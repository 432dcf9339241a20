"""`perdure workflow explain`: the verdict first, the evidence next, and the remedy last."""

import re
import shlex
import shutil
import textwrap
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

import typer

from perdure.logs import printable
from perdure_cli import terminal
from perdure_cli.client import Client, Json, Target
from perdure_cli.terminal import Format, counted, duration, relative, seconds_since

_WIDEST = 100
_SHOWN_WAITS, _SHOWN_REMEDIES, _SHOWN_CONTRIBUTORS, _SHOWN_ERROR_LINES = 5, 3, 3, 4
_LONGEST_ERROR_LINE = 300
_KINDS = {"absent_app": "app", "blob": "payload", "suspended": "resume", "max_running": "slot"}
_KINDS["earlier_event"] = "perhaps event"


async def show(client: Client, target: Target, instance_id: str, form: Format) -> None:
    instance = await client.get("instance", id=instance_id)
    explained = await client.get("explain", id=instance_id)
    if form in (Format.JSON, Format.YAML):
        terminal.print_document({"instance": instance, **explained}, form)
        return
    width = min(max(shutil.get_terminal_size((_WIDEST, 0)).columns, 40), _WIDEST)
    now, in_full = datetime.now(UTC), form == Format.WIDE
    typer.echo(rendered(instance, explained, target, now, width, in_full))


def rendered(
    instance: Json, explained: Json, target: Target, now: datetime, width: int, in_full: bool
) -> str:
    page = _Page(now, width, in_full)
    sections = (
        page.title(instance),
        (typer.style(line, bold=True) for line in page.wrapped(explained["headline"])),
        page.waits(explained["waits"], explained["moreWaits"]),
        page.error(explained["lastError"]),
        page.history(explained["history"]),
        page.remedies(explained, instance["id"], target),
    )
    return "\n\n".join(filter(None, map("\n".join, sections)))


class _Page:
    def __init__(self, now: datetime, width: int, in_full: bool) -> None:
        self._now = now
        self._width = width
        self._in_full = in_full

    def title(self, instance: Json) -> Iterator[str]:
        name = printable(f"{instance['id']} ({instance['name']})")
        yield f"{name}  {terminal.coloured(printable(instance['status']))}"
        created_at = instance.get("firstCreatedAt") or instance["createdAt"]
        facts = [f"Created {relative(created_at, self._now)}"]
        last = "ended" if instance["completedAt"] else "last changed"
        facts.append(
            f"{last} {relative(instance['completedAt'] or instance['updatedAt'], self._now)}"
        )
        if instance["parentId"]:
            facts.append(f"child of {instance['parentId']}")
        yield printable(", ".join(facts))
        # A sidecar of an earlier release sends none of these.
        if continued_at := instance.get("continuedAt"):
            yield (
                f"Generation {instance['generation']:,}: the one before it continued as new "
                f"{relative(continued_at, self._now)}"
            )
        if source := instance.get("rerunOf"):
            yield printable(f"Rerun of {source['id']}, from its event {source['eventId']}")
        for rerun in instance.get("reruns", ()):
            yield printable(f"Rerun as {rerun['id']}, {relative(rerun['at'], self._now)}")
        if custom := instance["customStatus"]:
            yield terminal.clipped(printable(f"Custom status: {custom['text']}"), self._width)

    def waits(self, waits: Sequence[Json], unlisted: int) -> Iterator[str]:
        """Lists what the workflow waits for. Similar waits, as in a fan-out, share one line."""
        alike: dict[object, list[Json]] = {}
        for number, wait in enumerate(waits):
            key = number if self._in_full else (wait["kind"], wait["name"], wait["appId"])
            alike.setdefault(key, []).append(wait)
        groups = list(alike.values())[: self._most(_SHOWN_WAITS)]
        if groups:
            yield _heading("Waiting for")
        for group in groups:
            yield from self.wrapped(self._wait(group), "  ", "    ")
            yield from self.wrapped(group[0]["detail"], "    ")
        if hidden := unlisted + len(waits) - sum(map(len, groups)):
            yield f"  and {hidden:,} more"

    def _wait(self, group: Sequence[Json]) -> str:
        first = group[0]
        words = [_KINDS.get(first["kind"], first["kind"]), first["name"]]
        if first["appId"] not in (None, "", first["name"]):
            words.append(f"in {first['appId']}")
        if len(group) > 1:
            words.append(f"({len(group)} of them)")
        elif first["instanceId"]:
            words.append(f"({first['instanceId']})")
        facts = [" ".join(filter(None, words))]
        if since := min((wait["since"] for wait in group if wait["since"]), default=None):
            facts.append(f"for {duration(seconds_since(since, self._now))}")
        if until := min((wait["until"] for wait in group if wait["until"]), default=None):
            verb = "until" if seconds_since(until, self._now) < 0 else "was due"
            facts.append(f"{verb} {terminal.to_the_second(until)} ({relative(until, self._now)})")
        return ", ".join(facts)

    def error(self, error: Json | None) -> Iterator[str]:
        if error is None:
            return
        when = error["at"] and relative(error["at"], self._now)
        yield _heading("Last error", ", ".join(filter(None, (error["source"], when))))
        lines = ": ".join(filter(None, (error["type"], error["message"]))).split("\n")
        shown = lines[: self._most(_SHOWN_ERROR_LINES)]
        for line in shown:
            longest = self._most(_LONGEST_ERROR_LINE) or len(line)
            yield from self.wrapped(terminal.clipped(line, longest), "  ")
        if hidden := len(lines) - len(shown):
            yield f"  ({counted(hidden, 'more line')} with -o wide)"

    def history(self, history: Json) -> Iterator[str]:
        facts = [counted(history["events"], "event"), terminal.size(history["storedBytes"])]
        if history["restoredBytes"] > history["storedBytes"]:
            facts[-1] += f" ({terminal.size(history['restoredBytes'])} with offloaded payloads)"
        if history["limitBytes"]:
            facts.append(f"{history['ratio']:.0%} of the limit")
        yield _heading("History", ", ".join(facts))
        if self._in_full or history["remedy"]:
            for each in history["contributors"][: self._most(_SHOWN_CONTRIBUTORS)]:
                amount = f"{terminal.size(each['bytes'])} in {counted(each['count'], 'event')}"
                yield printable(f"  {each['share']:4.0%}  {each['label']}: {amount}")

    def remedies(self, explained: Json, instance_id: str, target: Target) -> Iterator[str]:
        commands: dict[str, str | None] = {}
        for wait in explained["waits"]:
            if wait["remedy"] and wait["remedy"] not in commands:
                commands[wait["remedy"]] = _command(wait, instance_id, target)
        remedies = dict(list(commands.items())[: self._most(_SHOWN_REMEDIES)])
        of_history = explained["history"]["remedy"]
        if of_history and not any(of_history in remedy for remedy in remedies):
            remedies[of_history] = None
        if remedies:
            yield _heading("What to do")
        for remedy, command in remedies.items():
            first, rest = ("  - ", "    ") if len(remedies) > 1 else ("  ", "  ")
            yield from self.wrapped(remedy, first, rest)
            if command:
                yield f"{rest}  {command}"

    def wrapped(self, text: str, first: str = "", rest: str | None = None) -> Iterator[str]:
        """A command in backquotes stays on one line, to be copied."""
        # Escaping has left no NUL in the text, so one can stand for a space that is not to break.
        joined = re.sub("`[^`]*`", lambda found: found[0].replace(" ", "\0"), printable(text))
        for line in textwrap.wrap(
            joined,
            self._width,
            initial_indent=first,
            subsequent_indent=first if rest is None else rest,
            break_long_words=False,
            break_on_hyphens=False,
        ):
            yield line.replace("\0", " ")

    def _most(self, count: int) -> int | None:
        return None if self._in_full else count


def _command(wait: Json, instance_id: str, target: Target) -> str | None:
    """Returns the shell command that carries out the wait's remedy, if there is one."""
    match wait["kind"]:
        case "event":
            verb, names = "raise-event", [instance_id, wait["name"]]
        case "suspended":
            verb, names = "resume", [instance_id]
        case "child" if wait["instanceId"]:
            verb, names = "explain", [wait["instanceId"]]
            if wait["appId"]:
                target = target._replace(address=None, app_id=wait["appId"])
        case _:
            return None
    like_flags = any(name.startswith("-") for name in names)
    words = [*target.flags(), "--", *names] if like_flags else [*names, *target.flags()]
    command = shlex.join(["perdure", "workflow", verb, *words])
    return command if command.isprintable() else None  # Escaped, it would name something else.


def _heading(title: str, facts: str = "") -> str:
    return typer.style(f"{title}:", bold=True) + (f" {printable(facts)}" if facts else "")
