"""Takes the histories through the build, and goes on past those that it cannot check."""

from collections import Counter
from collections.abc import Iterable
from functools import cache, partial

from perdure_cli.replay.build import Build, NoWorker, WorkerLost
from perdure_cli.replay.report import Finding, Outcome, Results
from perdure_sidecar.core import replay, requests
from perdure_sidecar.core.exports import Export, Unreadable

MOST_LOSSES = 3
"""After this many crashes or hangs in a row, a workflow's other histories are not tried."""


async def check_all(histories: Iterable[tuple[int, Export | Unreadable]], build: Build) -> Results:
    results, losses = Results(), Counter[str]()
    try:
        for line, export in histories:
            if isinstance(export, Unreadable):
                results.add(Finding(Outcome.UNCHECKED, line, reason=str(export)))
                continue
            finding = Finding(Outcome.UNCHECKED, line, export.instance_id, export.name)
            if results.error:
                results.counts[Outcome.UNCHECKED] += 1
            elif losses[export.name] >= MOST_LOSSES:
                reason = f"Not tried, since this workflow lost the worker {MOST_LOSSES} times."
                results.add(finding._replace(reason=reason))
            else:
                try:
                    results.add(await _check(export, build, finding))
                    del losses[export.name]
                except WorkerLost as loss:
                    losses[export.name] += 1
                    results.add(finding._replace(reason=str(loss)))
                except NoWorker as error:
                    results.error = str(error)
                    results.counts[Outcome.UNCHECKED] += 1
    finally:
        await build.stop()
    results.refused = build.refused
    return results


async def _check(export: Export, build: Build, about: Finding) -> Finding:
    checks = replay.checks_of(export)
    shown = cache(partial(requests.past_events, export.events))

    async def make(index: int) -> Finding | None:
        length = checks[index].length
        answer = await build.answer(
            export, lambda traits: requests.replay_parts(export, shown(traits), length)
        )
        if answer is None:
            return about._replace(outcome=Outcome.MISSING, reason="The app lacks this workflow.")
        divergence = replay.compare(export, checks[index], answer)
        return divergence and about._replace(
            outcome=Outcome.DIVERGED, position=length, divergence=divergence
        )

    good = -1
    for bad in replay.worth_making(checks):
        if (finding := await make(bad)) is None:
            good = bad
            continue
        while bad - good > 1:  # It may have begun in a turn that was left out.
            if earlier := await make(middle := (good + bad) // 2):
                bad, finding = middle, earlier
            else:
                good = middle
        return finding
    return about._replace(outcome=Outcome.PASSED if checks else Outcome.EMPTY)
