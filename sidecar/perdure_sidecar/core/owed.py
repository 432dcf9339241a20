"""What a stored state owes. Every effect follows from this, so recovery is asking again."""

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
    """The next moment at which time alone changes the instance, and the reminder for it."""

    name: str
    at: Instant


class Owed(NamedTuple):
    turn: bool
    activities: dict[TaskKey, Task]
    messages: Mapping[int, Message]
    alarm: Alarm | None

    @property
    def needs_worker(self) -> bool:
        return self.turn or bool(self.activities)

    def activities_since(self, before: "Owed") -> list[TaskKey]:
        """New ones are last, so this costs nothing for those that were already owed."""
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
    """While it is suspended its inbox is held here, because SDKs mishandle holding it."""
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
    if header.HasField("expires_at"):  # A stalled instance has both.
        at = header.expires_at if at is None else min(at, header.expires_at)
    return None if at is None else Alarm(alarm_name(instance.summary.status), at)
