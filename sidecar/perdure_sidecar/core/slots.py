"""The slots of one `maxRunning`: who holds them, how that is stored, and who is next.

The holders are the receipts of a row that clients cannot see. Its fence is what keeps two sidecars
from giving out the same slot.
"""

from bisect import bisect_left
from collections.abc import Iterable
from hashlib import sha256

from perdure.wire import state_pb2 as st
from perdure_sidecar.core.draft import Draft
from perdure_sidecar.core.instance import Instance
from perdure_sidecar.core.records import SLOTS_ID_PREFIX
from perdure_sidecar.core.starts import Ticket

WINDOW = 10_000
"""How many waiting workflows are kept in memory. The rest are read when these have started."""

_PREFIX = "slot/"


def row_id(glob: str) -> str:
    return SLOTS_ID_PREFIX + sha256(glob.encode()).hexdigest()[:32]


def holders_of(row: Instance | None) -> list[Ticket]:
    keys = (key.split("/", 2) for key in (row.receipts if row else ()) if key.startswith(_PREFIX))
    return [Ticket(int(created_at), instance_id) for _, created_at, instance_id in keys]


def record(draft: Draft, taken: Iterable[Ticket], freed: Iterable[Ticket]) -> None:
    if draft.damage:  # Its holders were lost, and have been found again among the instances.
        draft.wipe()
    for ticket in freed:
        draft.keep_receipt(_key(ticket), st.Reply(), draft.now)  # So `seal` removes it.
    for ticket in taken:
        draft.keep_receipt(_key(ticket), st.Reply(), None)


def _key(ticket: Ticket) -> str:
    return f"{_PREFIX}{ticket.created_at}/{ticket.instance_id}"


class Queue:
    """The oldest workflows that wait for a slot, in order, and about how many are behind them.

    `SlotAllocator` fills it from the store, and keeps it up to date from reports.
    """

    def __init__(self, oldest: Iterable[Ticket] = (), total: int = 0) -> None:
        self.oldest = sorted(oldest)
        self.behind = total - len(self.oldest)

    def __len__(self) -> int:
        return len(self.oldest) + self.behind

    def ahead_of(self, ticket: Ticket) -> int:
        """Only a lower bound, for one that is not among the oldest."""
        return bisect_left(self.oldest, ticket)

    def add(self, ticket: Ticket) -> None:
        at = self.ahead_of(ticket)
        if self.behind and at == len(self.oldest):
            self.behind += 1
        elif self.oldest[at : at + 1] != [ticket]:
            self.oldest.insert(at, ticket)
            if len(self.oldest) > WINDOW:
                self.oldest.pop()
                self.behind += 1

    def discard(self, ticket: Ticket) -> None:
        at = self.ahead_of(ticket)
        if self.oldest[at : at + 1] == [ticket]:
            del self.oldest[at]

    def take(self, count: int) -> list[Ticket]:
        taken = self.oldest[: max(0, count)]
        del self.oldest[: len(taken)]
        return taken
