"""One SDK worker's stream: what it has been given, and what it can safely be given."""

import asyncio
import zlib
from abc import ABC, abstractmethod
from collections import OrderedDict, deque
from collections.abc import Awaitable, Callable, Collection
from math import inf
from typing import NamedTuple, TypeVar

from perdure.together import raise_if_cancelled
from perdure.wire import taskhub_pb2 as pb
from perdure.wire.peers_pb2 import WorkerReport
from perdure_sidecar.core.policy import DEFAULT_PRIORITY, Policy, Rate
from perdure_sidecar.core.sdks import traits_of
from perdure_sidecar.runtime.context import Context
from perdure_sidecar.runtime.dispatch.missing_names import MissingNames
from perdure_sidecar.runtime.dispatch.rates import TokenBucket
from perdure_sidecar.runtime.dispatch.size_breaker import SizeBreaker

T = TypeVar("T")

MAX_CURSORS = 50_000
TURN_WINDOW = 16
"""The turns that a worker has at once while workflows have priorities."""
MAX_DEFERRED_BYTES = 32 << 20
"""Being built or waiting for the stream. A larger item goes alone."""

HEALTH_PING = pb.WorkItem(healthPing=pb.HealthPing()).SerializeToString()


class WorkerProfile(NamedTuple):
    """What a worker says about itself when it connects. The task hub API passes it to `Engine`.

    It does not change for the life of the stream.
    """

    peer: str
    user_agent: str
    capabilities: frozenset[int]


class Deferred(NamedTuple):
    """A work item that has to fetch offloaded payloads first. `Work.render` returns it.

    `Worker` builds it in a separate task, so that a slow blob target holds up no other item.
    """

    size: int
    build: Callable[[], Awaitable[bytes | None]]


class Work(ABC):
    """One attempt to have a worker take a turn or run an activity, as `Dispatcher` queues it.

    It holds no payload while it waits, so a long queue costs little memory. `Worker` calls `render`
    when the stream is ready for it.
    """

    __slots__ = (
        *("alone", "assigned_at", "backoff", "counted", "given_up", "instance_id", "name"),
        *("order", "patience", "preferred", "queued_at", "sent", "task_id", "timers", "token"),
        *("withdrawn", "worker", "worker_lost", "written_at"),
        *("priority", "rate", "reserved"),
    )

    def __init__(self, name: str, instance_id: str, task_id: int | None) -> None:
        self.name = name
        self.instance_id = instance_id
        self.task_id = task_id
        self.order = 0
        self.queued_at = self.assigned_at = self.written_at = 0.0
        self.token = ""
        self.worker: Worker | None = None
        self.sent = 0
        """The bytes of its item, once the stream has that."""
        self.withdrawn = False
        """It has left its queue."""
        self.preferred: Worker | None = None
        """It waits for this worker, for as long as that is connected."""
        self.counted = True
        """It takes a slot under this sidecar's limits while a worker has it."""
        self.given_up = False
        """Its answer is no longer awaited."""
        self.patience = 1
        """How many times the usual silence its worker is allowed."""
        self.timers: tuple[asyncio.TimerHandle, ...] = ()
        """They are cancelled when it loses its slot."""
        self.backoff: int | None = None
        """For a suspect, how many periods it waits before `Isolation` runs it."""
        self.alone = False
        """It is a suspect, and its worker has had no other work since it was assigned."""
        self.worker_lost = False
        """Its worker's stream closed after it was sent, and not because this sidecar stops."""
        self.priority = DEFAULT_PRIORITY
        self.rate: TokenBucket | None = None
        """It needs a token from this to leave its queue."""
        self.reserved: TokenBucket | None = None
        """It has a token from this, which is spent when it is sent."""

    @property
    def key(self) -> tuple[str, int | None]:
        """All that an answer without a token says about what it answers."""
        return self.instance_id, self.task_id

    @property
    def token_suffix(self) -> str:
        return ""

    @property
    def avoided(self) -> Collection[str]:
        """The ids of workers that have been found to have the wrong code for it."""
        return ()

    @property
    def is_newest_suspect(self) -> bool:
        """Whether it is a suspect that had to share its worker, and was the last one there."""
        return self.worker is not None and self.worker.newest_suspect is self and not self.alone

    def terms(self, policy: Policy) -> tuple[int, Rate | None]:
        """The priority that the policies give it, or zero, and the rate that it counts towards."""
        return 0, None

    def delegate(self, load: float) -> bool:
        """Offers it to the replicas whose load is below this one. Returns whether one took it."""
        return False

    @abstractmethod
    async def render(self, worker: "Worker") -> bytes | Deferred | None:
        """The serialized work item, or None if it is no longer needed."""

    @abstractmethod
    def lost(self) -> None:
        """It will not be answered: it could not be built, or its stream closed."""

    def taken_back(self) -> None:
        """Its worker has gone deaf."""
        self.lost()

    def reconfigured(self) -> None:  # noqa: B027
        """The settings have been edited while a worker has it."""

    def joined(self) -> None:
        """It ran alone, and its worker is now given other work too."""
        self.alone = False


class Worker:
    """One connected SDK worker. `Dispatcher` assigns it work, and the API reads `next_item`.

    Turns are sent before activities. It is never sent two items whose answers could be confused,
    and an item that cannot be built does not close the stream. A remote worker stands for one of
    another replica, and is given only turns that no worker here can take.
    """

    def __init__(
        self,
        profile: WorkerProfile,
        *,
        worker_id: str,
        is_remote: bool,
        context: Context,
        size_breaker: SizeBreaker,
        release: Callable[[Work], None],
        closed: Callable[["Worker"], None],
    ) -> None:
        self.profile = profile
        self.id = worker_id
        self.is_remote = is_remote
        self.traits = traits_of(profile.user_agent)
        self.receive_limit = self.traits.receive_limit
        self._context = context
        self._size_breaker = size_breaker
        self.assigned: dict[str, Work] = {}
        self.largest_answered = 0
        self.turns = 0
        self.activities = 0
        self.echoes_tokens = is_remote or bool(profile.capabilities)
        self.missing_workflows, self.missing_activities = MissingNames(), MissingNames()
        self.newest_suspect: Work | None = None
        self.reserved_for: Work | None = None
        self.answered_at = -inf
        self.deaf_since: float | None = None
        self.on_trial = False
        """It is deaf, and may have one turn."""
        self._release = release
        self._closed = closed
        self._takes_deltas = pb.WORKER_CAPABILITY_STATEFUL_HISTORY in profile.capabilities
        self._unsent_turns: deque[Work] = deque()
        self._unsent_activities: deque[Work] = deque()
        self._sent: dict[tuple[str, int | None], Work] = {}
        self._blocked: list[Work] = []
        self._deferred: deque[tuple[Work, Deferred]] = deque()
        self._built: deque[tuple[Work, int, bytes | None]] = deque()
        self._deferred_bytes = 0
        self._cursors: OrderedDict[str, tuple[str, int]] = OrderedDict()
        self._matched: OrderedDict[str, None] = OrderedDict()
        self._ping_due = False
        self._ended = False
        self._woken = asyncio.Event()

    async def next_item(self) -> bytes | None:
        """None means that the stream should end."""
        while not self._ended:
            if self._deferred:
                self._build_deferred()
            if self._built:
                if item := self._take_built():
                    return item
            elif unsent := self._unsent_turns or self._unsent_activities:
                if item := await self._render(unsent.popleft()):
                    return item
            elif self._ping_due:
                self._ping_due = False
                return HEALTH_PING
            else:
                self._woken.clear()
                await self._woken.wait()
        return None

    def close(self) -> None:
        self.end()
        self._closed(self)

    def end(self) -> None:
        self._ended = True
        self._woken.set()

    def report(self) -> WorkerReport:
        return WorkerReport(
            id=self.id,
            user_agent=self.profile.user_agent,
            deaf=self.is_deaf,
            lacks_workflows=self.missing_workflows.names,
            lacks_activities=self.missing_activities.names,
        )

    def ping(self) -> None:
        if pb.WORKER_CAPABILITY_HEALTH_PING in self.profile.capabilities:
            self._ping_due = True
            self._woken.set()

    @property
    def is_deaf(self) -> bool:
        return self.deaf_since is not None

    @property
    def has_answered(self) -> bool:
        return self.answered_at > -inf

    def heard(self) -> None:
        self.answered_at, self.deaf_since = self._context.clock.monotonic(), None

    def missing_for(self, work: Work) -> MissingNames:
        return self.missing_workflows if work.task_id is None else self.missing_activities

    @property
    def most_activities(self) -> int:
        """An SDK queues what it cannot run at once, where it has no priority and may time out."""
        policy, traits = self._context.settings.policy, self.traits
        if not policy.has_window:
            return traits.most_activities
        return min(traits.most_activities, policy.activities_per_worker or traits.runs_at_once)

    def room_for_activities(self) -> int:
        items = self.traits.most_items - len(self.assigned)
        return max(0, min(self.most_activities - self.activities, items))

    def has_room(self, work: Work) -> bool:
        if self.reserved_for not in (None, work):
            return False
        if work.task_id is not None:
            return self.room_for_activities() > 0
        most = TURN_WINDOW if self._context.settings.policy.orders_turns else self.traits.most_turns
        return self.turns < most and len(self.assigned) < self.traits.most_items

    def would_break(self, size: int) -> bool:
        """Whether items of this size have lately made such workers drop their streams."""
        return self._size_breaker.would_break(self.profile.user_agent, size)

    def would_confuse(self, work: Work) -> bool:
        """Without tokens, two items under one key could take each other's answers."""
        return not self.echoes_tokens and self._sent.get(work.key, work) is not work

    def task_id_for(self, execution_id: str, task_id: int) -> int:
        """The JS worker answers with a task id and no token, also for a stream that it has lost.
        Mixing the execution in keeps an old outcome from a new task, and is the same on a retry."""
        if not self.traits.answers_by_task_id:
            return task_id
        return (zlib.crc32(execution_id.encode()) ^ task_id) & 0x7FFFFFFF

    def sent_under(self, key: tuple[str, int | None]) -> Work | None:
        return self._sent.get(key)

    def assign(self, work: Work) -> None:
        if (suspect := self.newest_suspect) and suspect.alone and suspect.token in self.assigned:
            suspect.joined()
        if work.backoff is not None:
            self.newest_suspect = work
        work.alone = self.reserved_for is work and not self.assigned
        self.assigned[work.token] = work
        self.on_trial = False
        self._count(work, 1)
        self.send(work)

    def send(self, work: Work) -> None:
        (self._unsent_turns if work.task_id is None else self._unsent_activities).append(work)
        self._woken.set()

    def unassign(self, work: Work) -> None:
        del self.assigned[work.token]
        self._count(work, -1)
        if self._sent.get(work.key) is work:
            del self._sent[work.key]
        if self._blocked:
            blocked, self._blocked = self._blocked, []
            for waiting in blocked:
                self.send(waiting)

    def drop(self, work: Work) -> None:
        """Gives back work that did not reach the worker."""
        if work.token in self.assigned:
            self._release(work)
            work.lost()

    def knows(self, instance_id: str) -> int:
        """How many events of some execution of this instance it has been sent."""
        return self._cursors.get(instance_id, ("", -1))[1]

    def take_cursor(self, instance_id: str, execution_id: str, length: int) -> int:
        """How many of these events it has. That is unknown from here until `advance`.

        The worker checks only the count, so a count from another execution must never be used.
        """
        known_execution, known = self._cursors.pop(instance_id, ("", 0))
        return known if known_execution == execution_id and known <= length else 0

    def advance(self, instance_id: str, execution_id: str, length: int) -> None:
        """Notes that it is being brought up to `length` events."""
        if self._takes_deltas:
            self._cursors[instance_id] = execution_id, length
            if len(self._cursors) > MAX_CURSORS:
                self._cursors.popitem(last=False)

    def forget(self, instance_id: str) -> None:
        self._cursors.pop(instance_id, None)

    def may_overlook(self, execution_id: str) -> bool:
        """Whether its code could differ from this execution's history without its SDK saying so."""
        return self.traits.overlooks_added_steps and execution_id not in self._matched

    def note_match(self, execution_id: str) -> None:
        """Notes that a turn which it answered has been committed."""
        if self.may_overlook(execution_id):
            self._matched[execution_id] = None
            if len(self._matched) > MAX_CURSORS:
                self._matched.popitem(last=False)

    def _count(self, work: Work, change: int) -> None:
        if work.task_id is None:
            self.turns += change
        else:
            self.activities += change

    async def _render(self, work: Work) -> bytes | None:
        if not self._may_send(work):
            return None
        item = await self._guarded(work, work.render(self))
        if isinstance(item, Deferred):
            self._deferred.append((work, item))
            return None
        return self._sending(work, item)

    def _build_deferred(self) -> None:
        async def build(work: Work, item: Deferred) -> None:
            built = await self._guarded(work, item.build()) if work.token in self.assigned else None
            self._built.append((work, item.size, built))
            self._woken.set()

        while self._deferred:
            size = self._deferred[0][1].size
            most = MAX_DEFERRED_BYTES * self._context.settings.memory_share
            if self._deferred_bytes and self._deferred_bytes + size > most:
                return
            self._deferred_bytes += size
            self._context.tasks.spawn(build(*self._deferred.popleft()), "work item")

    def _take_built(self) -> bytes | None:
        work, size, item = self._built.popleft()
        self._deferred_bytes -= size
        if item is None or self._may_send(work):
            return self._sending(work, item)
        if work.task_id is None:
            self.forget(work.instance_id)  # It was counted as sent.
        return None

    def _may_send(self, work: Work) -> bool:
        if work.token not in self.assigned:
            return False
        if confusing := self.would_confuse(work):
            self._blocked.append(work)
        return not confusing

    async def _guarded(self, work: Work, building: Awaitable[T]) -> T | None:
        try:
            return await building
        except (Exception, asyncio.CancelledError) as error:
            raise_if_cancelled()
            # One instance's trouble must not close the stream on all the others.
            self._context.log.report("cannot build a work item", error, work.instance_id)
            self.drop(work)
            return None

    def _sending(self, work: Work, item: bytes | None) -> bytes | None:
        if work.token not in self.assigned:
            return None
        if item is not None:
            self._sent[work.key], work.sent = work, len(item)
            work.written_at = self._context.clock.monotonic()
            if work.reserved:
                work.reserved.spend()
                work.reserved = None
        elif self._sent.get(work.key) is not work:  # Or an earlier sending is still to be answered.
            self._release(work)
        return item
