"""SDKs never say that a timeout is no longer needed, so the core infers it, and must not err."""

from datetime import timedelta

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as some

from perdure.instants import after
from perdure_sidecar.core.owed import owed
from perdure_sidecar.core.records import Status
from tests.core import driver as do

# The last two are one name to Python, and two to JavaScript.
names = some.sampled_from(["a", "a", "A", "b", "ss", "ß"])
waits = some.tuples(names, some.sampled_from([None, 0, 1, 5, 20]), some.booleans())
programs = some.lists(waits | some.just("activity"), min_size=1, max_size=8)
happenings = some.lists(names | some.sampled_from(["turn", "turn", "result", 1, 6]), max_size=20)


def waiter(ctx, program):
    """Ends only when each wait that has a timeout has had its event or has timed out."""

    def settled(wait):
        try:
            yield wait
        except TimeoutError:
            return

    later = []
    for step in program:
        if step == "activity":
            yield ctx.call_activity("work")
            continue
        name, seconds, at_once = step
        if seconds is None:
            ctx.wait_for_external_event(name)
            continue
        wait = ctx.wait_for_external_event(name, timeout=timedelta(seconds=seconds))
        if at_once:
            yield from settled(wait)
        else:
            later.append(wait)
    for wait in later:
        yield from settled(wait)


def happen(core, what):
    if what == "turn":
        if owed(core["w"]).turn:
            core.replay([waiter])
    elif what == "result":
        for key in list(core["w"].ledger.activities):
            core.apply(do.result(key))
    elif isinstance(what, int):
        core.wait(what)
    else:
        core.apply(do.event(what))


@settings(derandomize=True, deadline=None, max_examples=300)
@given(programs, happenings)
@example([("ss", 5, False), ("ß", 5, False)], ["turn", "ß"])
@example([("a", None, False), ("a", 5, False)], ["turn", "a"])
@example([("a", 20, False), ("a", 1, False), ("a", 20, False)], ["turn", 1, "a"])
@example(["activity", ("a", 5, True), ("a", 5, True)], ["turn", "result", "a"])
def test_no_timeout_is_cancelled_that_the_sdk_still_needs(program, story):
    core = do.Core()
    core.apply(do.start("waiter", program))
    for what in [*story, *["turn", "result", 30] * (len(program) + 2)]:
        happen(core, what)
    assert core.status() == Status.COMPLETED


def with_timeouts(*event_names):
    core = do.Core()
    core.apply(do.start())
    core.answer(*(do.timer(i, after(core.now, 60), name) for i, name in enumerate(event_names)))
    return core


@pytest.mark.parametrize(
    ("event_names", "raised", "left"),
    [
        (["a", "a"], "a", [1]),
        (["b", "A", "a"], "a", [0, 2]),
        (["a"], "b", [0]),
        ([None, "a"], "a", [0]),
        (["ß"], "ß", []),
    ],
)
def test_an_event_cancels_the_oldest_timeout_of_its_name(event_names, raised, left):
    core = with_timeouts(*event_names)
    core.apply(do.event(raised))
    assert len(core["w"].ledger.timers) == len(event_names)  # The workflow has yet to see it.
    core.answer()
    assert list(core["w"].ledger.timers) == left


@pytest.mark.parametrize("raised", [["ss"], ["ß"], ["ß", "ß"], ["ß", "ss"]])
def test_no_timeout_is_cancelled_where_sdks_disagree_on_whose_event_it_is(raised):
    core = with_timeouts("ss", "ß", "ss", "ß")
    for name in raised:
        core.apply(do.event(name))
    core.answer()
    by_casefold = set(range(len(raised), 4))
    by_lower = {*[0, 2][raised.count("ss") :], *[1, 3][raised.count("ß") :]}
    assert set(core["w"].ledger.timers) >= by_casefold | by_lower
