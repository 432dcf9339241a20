"""How an explanation reads."""

import re
from datetime import UTC, datetime

import pytest

from perdure_cli.client import Target
from perdure_cli.terminal import duration, size
from perdure_cli.workflow.explanation import rendered

NOW = datetime(2030, 1, 31, 12, tzinfo=UTC)
IN_A_POD = Target(None, True, "shop", "orders")
INSTANCE = {
    "id": "order-7",
    "name": "order",
    "status": "RUNNING",
    "createdAt": "2030-01-31T09:55:00.000000Z",
    "updatedAt": "2030-01-31T11:57:00.000000Z",
    "completedAt": None,
    "parentId": None,
    "customStatus": None,
}
HISTORY = {
    "events": 1200,
    "storedBytes": 3 << 20,
    "restoredBytes": 3 << 20,
    "limitBytes": 4 << 20,
    "ratio": 0.75,
    "remedy": "",
    "contributors": [{"label": "results of fetch", "bytes": 2 << 20, "share": 0.67, "count": 40}],
}


def wait(kind, name, **fields):
    blank = dict.fromkeys(("until", "instanceId", "appId")) | {"detail": "", "remedy": ""}
    return {"kind": kind, "name": name, "since": "2030-01-31T11:57:00.000000Z"} | blank | fields


def text(waits, *, in_full=False, **fields):
    explained = {"headline": "It waits.", "waits": waits, "moreWaits": 0, "lastError": None}
    page = rendered(INSTANCE, explained | {"history": HISTORY} | fields, IN_A_POD, NOW, 60, in_full)
    return re.sub(r"\x1b\[\d+m", "", page)


def test_the_verdict_comes_first_and_the_remedy_last():
    charge = wait("activity", "charge", detail="No worker has it.", remedy="Start a worker.")
    raising = "Raise the event when the buyer agrees, as `shop approve --all --now` does."
    approval = wait("event", "approved", until="2030-02-01T15:00:00.000000Z", remedy=raising)
    error = {
        "source": "charge",
        "type": "Timeout",
        "message": "a\nb\nc\nd\ne",
        "at": charge["since"],
    }
    history = HISTORY | {"remedy": "Continue as new."}

    assert text([charge] * 99 + [approval], moreWaits=400, lastError=error, history=history) == (
        """\
order-7 (order)  RUNNING
Created 2h5m ago, last changed 3m ago

It waits.

Waiting for:
  activity charge (99 of them), for 3m
    No worker has it.
  event approved, for 3m, until 2030-02-01T15:00:00Z (in
    1d3h)
  and 400 more

Last error: charge, 3m ago
  Timeout: a
  b
  c
  d
  (1 more line with -o wide)

History: 1,200 events, 3 MiB, 75% of the limit
   67%  results of fetch: 2 MiB in 40 events

What to do:
  - Start a worker.
  - Raise the event when the buyer agrees, as
    `shop approve --all --now` does.
      perdure workflow raise-event order-7 approved -k -n shop -a orders
  - Continue as new."""
    )


def test_what_is_not_there_takes_no_room():
    assert text([]).endswith("It waits.\n\nHistory: 1,200 events, 3 MiB, 75% of the limit")


def test_advice_that_a_stall_already_gives_is_not_repeated():
    stall = wait("stall", "PAYLOAD_SIZE_EXCEEDED", remedy="Pass a reference. Raise the limit.")
    page = text([stall], history=HISTORY | {"remedy": "Pass a reference."})

    assert page.endswith("What to do:\n  Pass a reference. Raise the limit.")


def test_many_waits_stay_short_unless_all_are_asked_for():
    waits = [wait("child", f"ship-{n}", instanceId=f"c{n}", remedy=f"See {n}.") for n in range(50)]

    assert "  child ship-4 (c4), for 3m\n  and 45 more\n" in text(waits)
    assert text(waits).endswith("See 2.\n      perdure workflow explain c2 -k -n shop -a orders")
    assert "ship-49 (c49)" in text(waits, in_full=True)


def test_a_suggested_command_is_safe_to_paste():
    def last_line(instance_id, **fields):
        child = wait("child", "ship", instanceId=instance_id, remedy="Ask it.", **fields)
        return text([child]).splitlines()[-1].strip()

    assert last_line("a; b", appId="post") == "perdure workflow explain 'a; b' -k -n shop -a post"
    assert last_line("--all").endswith("-a orders -- --all")
    assert last_line("a\nb") == "Ask it."


@pytest.mark.parametrize(
    ("seconds", "written"),
    [(-2, "0ms"), (0.25, "250ms"), (59.9, "59s"), (3605, "1h"), (3660, "1h1m"), (9e6, "104d4h")],
)
def test_durations(seconds, written):
    assert duration(seconds) == written


def test_sizes():
    assert [size(n) for n in (0, 1023, 1536, 5 << 30)] == ["0 B", "1023 B", "1.5 KiB", "5 GiB"]
