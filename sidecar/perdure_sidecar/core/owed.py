"""The work that a stored state owes: a turn, activities, messages and an alarm.

The runtime starts nothing that does not follow from this, so it recovers from a crash by calling
`owed` on what is stored.
"""

from collections.abc import Mapping
from typing import NamedTuple

from perdure.instants import Instant
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core.instance import OVER, Instance, Message
from perdure_sidecar.core.ledger import Task, TaskKey
from perdure_sidecar.core.records import Status

START = "start"
TIMER = "timer"
RETENTION = "retention"


class Alarm(NamedTuple):
    """The next time at which an instance has something due, and the name of the reminder for it.

    An instance has at most one: the earliest of its scheduled start, its timers and its expiry. The
    reconciler keeps a reminder set for it.
    """

    name: str
    at: Instant


class Owed(NamedTuple):
    """All the work that is outstanding for one committed state of an instance.

    It depends only on what is stored, and each item is safe to start again. The runtime starts what
    is newly owed after each commit, and the reconciler starts all of it after a failure.
    """

    turn: bool
    activities: dict[TaskKey, Task]
    messages: Mapping[int, Message]
    alarm: Alarm | None

    @property
    def needs_worker(self) -> bool:
        return self.turn or bool(self.activities)

    def activities_since(self, before: "Owed") -> list[TaskKey]:
        """The activities that were not owed before. They come last, so the rest are not scanned."""
        added = []
        for key in reversed(self.activities):
            if key in before.activities:
                break
            added.append(key)
        return added[::-1]


NOTHING = Owed(False, {}, {}, None)


def owed(instance: Instance | None) -> Owed:
    if instance is None:
        return NOTHING
    header = instance.header
    has_news = bool(instance.inbox) or not header.begun or instance.damage is not None
    has_news = has_news or header.stall.reason == pb.STATE_UNREADABLE  # A turn ends that stall.
    turn = has_news and takes_turns(instance)
    return Owed(turn, instance.ledger.activities, instance.outbox, _alarm(instance))


def takes_turns(instance: Instance) -> bool:
    """Whether the instance may run a turn: it is not finished, suspended or scheduled for later.

    A suspended instance's events wait in its inbox, because SDKs buffer them incorrectly.
    """
    header = instance.header
    return header.phase not in OVER and not header.suspended and not header.HasField("start_at")


def alarm_name(status: Status) -> str:
    if status in OVER:
        return RETENTION
    return START if status == Status.PENDING else TIMER


def _alarm(instance: Instance) -> Alarm | None:
    header = instance.header
    at: Instant | None = None
    if header.phase == Status.PURGED:
        expiries = (receipt.keep_until for receipt in instance.receipts.values())
        at = max((expiry for expiry in expiries if expiry is not None), default=None)
    elif header.HasField("start_at"):
        at = header.start_at
    elif instance.ledger.timers:
        at = min(instance.ledger.timers.values()).fire_at
    if header.HasField("expires_at"):  # A stalled instance can have timers and an expiry.
        at = header.expires_at if at is None else min(at, header.expires_at)
    return None if at is None else Alarm(alarm_name(instance.summary.status), at)
