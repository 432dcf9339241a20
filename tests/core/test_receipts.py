"""A command that carries a receipt acts once, however late or often it is repeated."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as some

from perdure_sidecar.core import receipts
from perdure_sidecar.core.errors import Unavailable
from perdure_sidecar.core.owed import owed
from perdure_sidecar.core.records import Status
from tests.core import driver as do

COMMANDS = {
    "start": do.start,
    "event": do.event,
    "suspend": do.suspend,
    "resume": do.resume,
    "terminate": do.terminate,
    "purge": do.purge,
    "forced purge": lambda: do.purge(force=True),
}
steps = some.sampled_from([*COMMANDS, "start", "turn", "continue", "finish", 1, 100, 301])


@settings(derandomize=True, deadline=None, max_examples=150)
@given(some.lists(steps, min_size=5, max_size=25), some.sampled_from([{}, {Status.COMPLETED: 0}]))
def test_a_repeat_changes_nothing_and_gets_the_first_reply_or_is_too_late(story, retention):
    core, sent = do.Core(retention=retention), []
    for step in story:
        if step in COMMANDS:
            command = core.with_receipt(COMMANDS[step](), f"receipt {len(sent)}")
            sent.append((command, core.apply(command)))
        elif isinstance(step, int):
            core.wait(step)
        elif core.status() in (Status.PENDING, Status.RUNNING):
            endings = {"continue": [do.finish("CONTINUED_AS_NEW")], "finish": [do.finish()]}
            core.answer(*endings.get(step, []))

        core.instances["w"] = core.restored("w")
        writes = len(core.writes)
        for command, first_reply in sent:
            try:
                assert core.apply(command) == first_reply
            except Unavailable:
                assert command.expires_at < core.now
        assert len(core.writes) == writes


def test_a_repeated_terminate_or_purge_spares_the_next_run_under_the_id():
    core = do.Core()
    core.apply(do.start())
    repeats = [core.with_receipt(do.terminate(), "t"), core.with_receipt(do.purge(True), "p")]
    assert [core.apply(command).purged for command in repeats] == [0, 1]
    core.apply(do.start())
    assert [core.apply(command).purged for command in repeats] == [0, 1]
    assert core.status() == Status.PENDING


def test_a_refusal_is_repeated_even_when_the_command_could_now_succeed():
    core = do.Core()
    early = core.with_receipt(do.event(), "e")
    assert core.apply(early).error == "NoSuchInstance"
    core.apply(do.start())
    assert core.apply(early).error == "NoSuchInstance"
    assert len(core["w"].inbox) == 1


def test_a_row_that_holds_only_receipts_is_deleted_when_they_expire():
    core = do.Core()
    core.apply(core.with_receipt(do.start(), "s"))
    core.apply(do.purge(force=True))
    assert core["w"].summary.due_at == owed(core["w"]).alarm.at > core.now
    core.wait(receipts.RECEIPT_LIFETIME)
    assert core.snapshot("w") is None


@pytest.mark.parametrize("detached", [False, True], ids=["child", "detached"])
@pytest.mark.parametrize("reused", [False, True], ids=["purged", "id reused"])
def test_a_start_whose_reply_was_lost_never_runs_its_target_again(detached, reused):
    core = do.Core()
    core.apply(do.start())
    core.answer(do.child(1, "c", detached))
    core.deliver("w", hear_back=False)
    core.answer(do.finish(), instance_id="c")
    core.apply(do.purge(), "c")
    if reused:
        core.apply(do.start(), "c")
    core.wait(1000 * receipts.RECEIPT_LIFETIME, "c")

    target = core["c"].summary
    assert not core.deliver("w", hear_back=False).error
    assert core["c"].summary == target

    core.deliver("c")  # The notice of its end takes the start out of the sender's outbox.
    assert (core["w"].outbox, len(core["w"].inbox)) == ({}, 0 if detached else 1)
    core.apply(do.purge(force=True), "c")
    core.wait(receipts.RECEIPT_LIFETIME, "c")
    assert core.snapshot("c") is None
