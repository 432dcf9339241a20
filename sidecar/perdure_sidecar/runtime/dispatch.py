"""Gives waiting work to workers that have room, and matches their answers to it."""

import asyncio
import logging
from collections import OrderedDict
from collections.abc import Callable
from itertools import count
from typing import NamedTuple

from perdure_sidecar.runtime.context import Context
from perdure_sidecar.runtime.lanes import Lane
from perdure_sidecar.runtime.workers import Work, Worker, WorkerProfile

log = logging.getLogger(__name__)

COMFORTABLE_LOAD = 8
"""Activities a worker. Beyond it, another replica is asked first."""
MAX_REMEMBERED_PEERS = 1024


class Token(NamedTuple):
    """A completion token. It says enough to place an answer that outlives its sidecar."""

    member_id: str
    serial: str
    execution_id: str

    @classmethod
    def parse(cls, token: str) -> "Token | None":
        parts = token.split(".", 2)
        return cls(*parts) if len(parts) == len(cls._fields) else None


class Dispatcher:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.turns = Lane()
        self.activities = Lane()
        self.workers: list[Worker] = []
        self.workers_changed: Callable[[bool], None] = lambda joined: None
        self.load_changed: Callable[[], None] = lambda: None
        self.demand_changed: Callable[[], None] = lambda: None
        self.before_assigning: Callable[[], None] = lambda: None
        self.offload: Callable[[Work, float], bool] = lambda work, load: False
        """Offers an activity to the replicas whose load is below the one given."""
        self._out: dict[str, Work] = {}
        self._serials = count(1)
        self._js_peers: OrderedDict[str, None] = OrderedDict()
        self._paused = False
        self._holding_activities = False
        self._drained = asyncio.Event()

    @property
    def has_worker(self) -> bool:
        return bool(self.workers) and not self._paused

    @property
    def unanswered(self) -> int:
        return len(self._out)

    @property
    def activity_room(self) -> int:
        if not self.has_worker or self._holding_activities:
            return 0
        room = min(self.activities.room(), sum(w.room_for_activities() for w in self.workers))
        return max(0, int(room))

    def capacity(self, lane: Lane) -> int:
        """What the workers could hold, limits aside."""
        most = (w.most_turns if lane is self.turns else w.most_activities for w in self.workers)
        return sum(most) if self.has_worker else 0

    def out(self) -> list[Work]:
        return list(self._out.values())

    def connect(self, profile: WorkerProfile) -> Worker:
        worker = Worker(
            profile, context=self._context, release=self.release, closed=self._disconnect
        )
        if self._is_first_js_stream(profile):
            worker.end()
            return worker
        self.workers.append(worker)
        self._context.breakages.connected(profile.user_agent)
        log.info("a worker connected", extra={"peer": profile.peer, "sdk": profile.user_agent})
        self.pump()
        self.workers_changed(True)
        return worker

    def submit(self, work: Work) -> None:
        if not work.order:
            work.order, work.queued_at = next(self._serials), self._context.clock.monotonic()
        lane = self._lane(work)
        lane.add(work)
        self._pump(lane)

    def place_now(self, work: Work) -> bool:
        """Gives it to a worker here without queueing, if one has room."""
        self.before_assigning()
        worker = self._choose(work) if self._lane(work).has_room(work.name) else None
        if worker:
            self.demand_changed()
            self._assign(work, worker)
        return worker is not None

    def withdraw(self, work: Work) -> None:
        """Takes it out of its queue. Once it has a worker, it keeps its slot until answered."""
        if work.worker is None and not work.withdrawn:
            self._lane(work).remove(work)
            self.demand_changed()

    def answered(self, token: str, peer: str, key: tuple[str, int | None]) -> Work | None:
        """The work that an answer is for, with its slot freed. None if it is not out."""
        work: Work | None
        if token:
            work = self._out.get(token)
            if work is None or work.key != key or work.worker is None:
                return None
            work.worker.echoes_tokens = True
        else:
            sent = (w.sent_under(key) for w in self.workers if w.profile.peer == peer)
            work = next(filter(None, sent), None)
        if work and work.worker:
            work.worker.largest_answered = max(work.worker.largest_answered, work.sent)
            self._context.breakages.answered(work.worker.profile.user_agent, work.sent)
            self.release(work)
        return work

    def release(self, work: Work) -> None:
        if self._free(work):
            self.pump()

    def pump(self) -> None:
        self._pump(self.turns, self.activities)

    def pause(self) -> None:
        self._paused = True
        self.load_changed()

    def hold_activities(self, hold: bool) -> None:
        if hold != self._holding_activities:
            self._holding_activities = hold
            if hold:
                log.warning(
                    "no activity is started while so many results wait to be stored: check the "
                    "state store and the offload target"
                )
            self.load_changed()
            self.pump()

    async def drained(self) -> None:
        while self._out:
            self._drained.clear()
            await self._drained.wait()

    def _lane(self, work: Work) -> Lane:
        return self.turns if work.task_id is None else self.activities

    def _pump(self, *lanes: Lane) -> None:
        for lane in lanes:
            if lane.waiting:
                self.before_assigning()
            while lane.waiting and any(self._place(lane, work) for work in lane.heads()):
                pass
        self.demand_changed()

    def _place(self, lane: Lane, work: Work) -> bool:
        worker = self._choose(work) if lane.has_room(work.name) else None
        load = worker.activities if worker else float("inf")
        if lane is self.activities and load >= COMFORTABLE_LOAD and self.offload(work, load):
            lane.remove(work)
        elif worker:
            lane.remove(work)
            self._assign(work, worker)
        return work.withdrawn

    def _choose(self, work: Work) -> Worker | None:
        if self._paused or (self._holding_activities and work.task_id is not None):
            return None
        able = [worker for worker in self.workers if worker.has_room(work)]
        if len(able) <= 1:
            return able[0] if able else None
        if work.task_id is not None:
            return min(able, key=lambda w: (w.would_confuse(work), w.activities))
        # The worker that has most of its history needs the smallest delta.
        return min(
            able,
            key=lambda w: (
                w in work.avoided or w.would_confuse(work),
                -w.knows(work.instance_id),
                w.turns,
            ),
        )

    def _assign(self, work: Work, worker: Worker) -> None:
        work.token = f"{self._context.member_id}.{next(self._serials)}.{work.token_suffix}"
        work.worker = worker
        self._out[work.token] = work
        self._lane(work).occupy(work.name)
        worker.assign(work)
        if work.task_id is not None:
            self.load_changed()

    def _free(self, work: Work) -> bool:
        if self._out.pop(work.token, None) is None or work.worker is None:
            return False
        work.worker.unassign(work)
        self._lane(work).vacate(work.name)
        if work.task_id is not None:
            self.load_changed()
        if not self._out:
            self._drained.set()
        return True

    def _disconnect(self, worker: Worker) -> None:
        if worker not in self.workers:
            return
        self.workers.remove(worker)
        orphans = list(worker.assigned.values())
        log.info(
            "a worker disconnected", extra={"peer": worker.profile.peer, "unanswered": len(orphans)}
        )
        if largest := max(orphans, key=lambda work: work.sent, default=None):
            held_for = self._context.clock.monotonic() - largest.written_at
            if largest.sent > worker.largest_answered:
                self._context.breakages.broke(worker.profile.user_agent, largest.sent, held_for)
        for work in orphans:
            self._free(work)
        self.workers_changed(False)
        for work in orphans:
            work.lost()
        self.pump()

    def _is_first_js_stream(self, profile: WorkerProfile) -> bool:
        """The JS worker gives up for good if its first stream fails, as a crash here would make
        it. Once one stream has ended cleanly, it reconnects after anything."""
        if "grpc-node-js" not in profile.user_agent:
            return False
        first = profile.peer not in self._js_peers
        self._js_peers[profile.peer] = None
        if len(self._js_peers) > MAX_REMEMBERED_PEERS:
            self._js_peers.popitem(last=False)
        return first
