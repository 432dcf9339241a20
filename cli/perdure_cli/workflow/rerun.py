"""`perdure workflow rerun`: where each rerun begins, and what it runs again."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from perdure_cli.client import Client, Json, Refused
from perdure_cli.terminal import counted, note, say
from perdure_cli.workflow.bulk import ALREADY_RERUN, Chosen, read_each

_SHOWN_STARTS = 10
_UNPLANNED = {
    "ERR_INSTANCE_ID_NOT_FOUND": "already gone",
    "ERR_MALFORMED_REQUEST": "started again since the listing",
    **dict.fromkeys(("ERR_WORKFLOW", "ERR_UNSUPPORTED"), "its history cannot be read"),
}
_UNDONE = "If one of those undid an earlier step, as a refund undoes a charge, it stays undone."
_AFRESH = "A child workflow starts from its beginning, so it repeats the steps that it completed."
_LISTS = {
    "kept": "It keeps the outcomes of",
    "alongside": "It also runs again",
    "later": "If the code reaches them, it runs again",
}


class One(NamedTuple):
    """The rerun of one workflow. With no `event_id`, it begins at the step that failed."""

    instance_id: str
    event_id: int | None
    new_id: str | None
    payload: str | None
    dry_run: bool

    async def run(self, client: Client) -> None:
        try:
            await self._rerun(client)
        except Refused as refusal:
            if refusal.code != "ERR_EVENT_NOT_FOUND" or self.event_id is None:
                raise
            message = f"{str(refusal).rstrip('.')}. To have a step proposed, give --from-failure."
            raise Refused(refusal.code, message) from None

    async def _rerun(self, client: Client) -> None:
        event_id = self.event_id
        if event_id is None or self.dry_run:
            event_id = await self._announce(client)
        else:
            # An earlier release has no plans, and the rerun itself explains any other refusal.
            with suppress(Refused):
                await self._announce(client)
        if self.dry_run:
            return
        fields = {"eventId": event_id, "newId": self.new_id, "input": self.payload}
        say((await client.post("rerun", id=self.instance_id, **fields))["id"])

    async def _announce(self, client: Client) -> int:
        plan = await client.get("rerun-plan", id=self.instance_id, eventId=self.event_id)
        start = plan["from"]
        if start is None:
            message = (
                f"No step of {self.instance_id!r} failed. Choose an event from `perdure workflow "
                "history`, and give it with --event-id."
            )
            raise Refused("ERR_EVENT_NOT_FOUND", message)
        done = ", which had completed" if start["outcome"] == "completed" else ""
        note(f"The rerun begins at {_step(start)}{done}.")
        if (failed := plan["failed"]) and failed["name"] != start["name"]:
            note(f"The step that failed is {_step(failed)}.")
        for name, words in _LISTS.items():
            if plan[name]["steps"]:
                note(f"{words}: {_listed(plan[name])}.")
        for warning in _warnings(plan):
            note(warning)
        if plan["doubtful"]:
            note(
                "The workflow's error does not quote that of any step, so its code may be at fault."
            )
        if plan["reruns"]:
            note(f"It has been rerun before, most recently as {plan['reruns'][-1]['id']}.")
        return int(start["eventId"])


class Many(NamedTuple):
    """Which failed workflows a rerun by filter takes. `plan` is its `bulk.Action.prepare`."""

    include_risky: bool
    include_reruns: bool

    async def plan(self, client: Client, chosen: list[Chosen]) -> list[Chosen]:
        roots = [each for each in chosen if each.parent_id is None]
        planned = [e._replace(skip="a child; rerun its root") for e in chosen if e.parent_id]
        starts, repeated, warnings = Counter[str](), Counter[str](), set[str]()
        for each, plan in zip(roots, await read_each(client, "rerun-plan", roots), strict=True):
            if isinstance(plan, Refused):
                if plan.code not in _UNPLANNED:
                    raise Refused(plan.code, f"Nothing was rerun. For {each.id}: {plan}")
                planned.append(each._replace(skip=_UNPLANNED[plan.code]))
            elif reason := self._reason_to_skip(plan):
                planned.append(each._replace(skip=reason))
            else:
                planned.append(each._replace(fields={"eventId": plan["from"]["eventId"]}))
                starts[_name(plan["from"])] += 1
                repeated.update(set(map(_name, plan["repeats"]["steps"])))
                warnings.update(_warnings(plan))
        if starts:
            note(f"This starts {counted(starts.total(), 'new workflow')}, from: {_tally(starts)}.")
        if repeated:
            note(f"These steps may be done twice: {_tally(repeated)}.")
        for warning in sorted(warnings, reverse=True):
            note(warning)
        return planned

    def _reason_to_skip(self, plan: Json) -> str | None:
        if plan["reruns"]:
            return ALREADY_RERUN
        if plan["from"] is None:
            return "no step failed; rerun by ID"
        if plan["rerunOf"] and not self.include_reruns:
            return "itself a rerun; --include-reruns"
        if plan["repeats"]["steps"] and not self.include_risky:
            return "may do a step twice; see --include-risky --dry-run"
        return None


def _warnings(plan: Json) -> Iterator[str]:
    if any(step["outcome"] == "completed" for step in plan["later"]["steps"]):
        yield _UNDONE
    if any(step["kind"] == "child" for step in plan["repeats"]["steps"]):
        yield _AFRESH


def _name(step: Json) -> str:
    return f"{step['kind']} {step['name']}".rstrip()


def _step(step: Json) -> str:
    return f"{_name(step)} (event {step['eventId']})"


def _listed(steps: Json) -> str:
    def one(step: Json) -> str:
        times = f" {step['count']:,} times" if step["count"] > 1 else ""
        return f"{_name(step)} ({step['outcome']}{times})"

    more = [f"and {steps['more']:,} more"] if steps["more"] else []
    return ", ".join([*map(one, steps["steps"]), *more])


def _tally(counts: Counter[str]) -> str:
    shown = ", ".join(f"{name} ({count:,})" for name, count in counts.most_common(_SHOWN_STARTS))
    return shown + (", and others" if len(counts) > _SHOWN_STARTS else "")
