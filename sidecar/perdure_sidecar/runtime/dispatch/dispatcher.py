"""Gives waiting work to workers that have room, and matches their answers to it."""

import asyncio
import logging
from collections import OrderedDict
from itertools import count
from math import inf
from typing import NamedTuple, Protocol

from perdure.wire import limits_pb2 as wire
from perdure.wire.peers_pb2 import HostReport, RemoteTurn
from perdure_sidecar.runtime.context import Context
from perdure_sidecar.runtime.dispatch.hosted import HostedTurn
from perdure_sidecar.runtime.dispatch.isolation import Isolation
from perdure_sidecar.runtime.dispatch.large_answers import LargeAnswers
from perdure_sidecar.runtime.dispatch.permits import Permits
from perdure_sidecar.runtime.dispatch.pool import WorkerPool
from perdure_sidecar.runtime.dispatch.queue import WorkQueue
from perdure_sidecar.runtime.dispatch.size_breaker import SizeBreaker
from perdure_sidecar.runtime.dispatch.workers import Work, Worker, WorkerProfile
from perdure_sidecar.runtime.peers import Peers

log = logging.getLogger(__name__)

COMFORTABLE_LOAD = 8
"""Activities a worker. Beyond it, another replica is asked first."""
MAX_REMEMBERED_PEERS = 1024
SHORTEST_TOKEN_WAIT = 0.001
"""Seconds. The event loop's timers are no finer."""


class Token(NamedTuple):
    """A completion token, which goes out with each work item and comes back with its answer.

    It names the sidecar and the execution, so `Completions` can use an answer that reaches another
    sidecar, or outlives the one that asked.
    """

    member_id: str
    serial: str
    execution_id: str

    @classmethod
    def parse(cls, token: str) -> "Token | None":
        parts = token.split(".", 2)
        return cls(*parts) if len(parts) == len(cls._fields) else None


class WorkerListener(Protocol):
    """Hears from `Dispatcher` when a worker connects or leaves. `Engine` implements it.

    A worker that leaves is reported after its slots are freed, and before its work is retried.
    """

    def workers_changed(self, joined: bool) -> None: ...


class Dispatcher:
    """Gives queued work to workers that have room, in order, and matches answers to that work.

    It never exceeds a limit, and work keeps its slot until it is answered or its stream closes.
    `TurnDriver` and `ActivityDriver` submit work, and `Completions` reports answers. In a cluster
    it is also the `PermitHolder`.
    """

    def __init__(
        self,
        context: Context,
        pool: WorkerPool,
        permits: Permits,
        peers: Peers,
        listener: WorkerListener,
    ) -> None:
        self._context = context
        self._pool = pool
        self._permits = permits
        self._peers = peers
        self._listener = listener
        self.turns, self.activities, self.workers = pool.turns, pool.activities, pool.workers
        self._size_breaker = SizeBreaker(context.clock)
        self._isolation = Isolation(context, pool, self._enqueue, self.pump)
        self.large_answers = LargeAnswers(context.clock, context.settings.memory_share)
        self._out: dict[str, Work] = {}
        self._serials = count(1)
        self._seen_peers: OrderedDict[str, None] = OrderedDict()
        self._holding_activities = False
        self._drained = asyncio.Event()
        self._token_timers: dict[WorkQueue, asyncio.TimerHandle] = {}
        self._follow_policies()

    @property
    def has_worker(self) -> bool:
        return self._pool.has_worker

    @property
    def unanswered(self) -> int:
        return len(self._out)

    def describe_load(self, report: HostReport) -> None:
        report.workers = len(self.workers) if self.has_worker else 0
        report.activities = self.activities.out
        report.room = self._activity_room()
        report.room_by_name.update(self.activities.rooms_by_name())
        if self.has_worker:
            report.worker_reports.extend(worker.report() for worker in self.workers)

    def out(self) -> list[Work]:
        """The work that workers have been given and have not answered."""
        return list(self._out.values())

    def connect(self, profile: WorkerProfile) -> Worker:
        worker_id = f"{self._context.member_id}.{next(self._serials)}"
        worker = self._new_worker(profile, worker_id, is_remote=False)
        if self._should_end_first_stream(worker):
            worker.end()
            return worker
        self.workers.append(worker)
        self._size_breaker.connected(profile.user_agent)
        log.info("a worker connected", extra={"peer": profile.peer, "sdk": profile.user_agent})
        self._isolation.changed()
        self.pump()
        self._listener.workers_changed(True)
        return worker

    def connect_remote(self, worker_id: str, user_agent: str) -> Worker:
        """Adds a worker of another replica. The caller sends it the items, and closes it."""
        profile = WorkerProfile(worker_id, user_agent, frozenset())
        worker = self._new_worker(profile, worker_id, is_remote=True)
        self._pool.remote_workers.append(worker)
        return worker

    def host_turn(self, request: RemoteTurn) -> HostedTurn:
        """Gives another replica's turn to the worker that it names, if that has room now."""
        work = HostedTurn(request)
        worker = next((w for w in self.workers if w.id == request.worker_id), None)
        if worker and worker.has_room(work) and not self._pool.paused:
            self._assign(work, worker)
        else:
            work.lost()
        return work

    def submit(self, work: Work) -> None:
        if not work.order:
            work.order, work.queued_at = next(self._serials), self._context.clock.monotonic()
        # A suspect gets its token first, or a worker would be kept idle while it waits for one.
        if work.backoff is None or work.terms(self._context.settings.policy)[1]:
            self._enqueue(work)
        else:
            self._isolation.add(work, work.backoff)

    def place_now(self, work: Work) -> bool:
        """Gives it to a worker here without queueing, if one has room."""
        self._permits.check_lease()
        worker = self._choose(work) if self._queue_for(work).has_room(work.name) else None
        if worker is None:
            return False
        if work.backoff is not None:
            self._isolation.adopt(work, worker)
        self._permits.demand_changed()
        self._assign(work, worker)
        return True

    def withdraw(self, work: Work) -> None:
        """Takes it out of its queue. Once it has a worker, it keeps its slot until answered."""
        if work in self._isolation:
            self._isolation.withdraw(work)
        elif work.worker is None and not work.withdrawn:
            self._queue_for(work).remove(work)
            self._permits.demand_changed()
        if work.reserved and work.worker is None:
            _refund(work)
            self.pump()
        self._isolation.changed()

    def answered(self, token: str, peer: str, key: tuple[str, int | None]) -> Work | None:
        """The work that an answer is for, with its slot freed. None if it is not out."""
        work: Work | None
        for worker in self.workers:
            if worker.is_deaf and worker.profile.peer == peer:  # Its work has been taken back.
                worker.heard()
                self._peers.load_changed()
        if token:
            work = self._out.get(token)
            if work is None or work.key != key or work.worker is None:
                return None
            work.worker.echoes_tokens = True
        else:
            sent = (w.sent_under(key) for w in self.workers if w.profile.peer == peer)
            work = next(filter(None, sent), None)
        if work and work.worker:
            work.worker.heard()
            work.worker.largest_answered = max(work.worker.largest_answered, work.sent)
            self._size_breaker.answered(work.worker.profile.user_agent, work.sent)
            self.release(work)
        return work

    def release(self, work: Work) -> None:
        if self._free(work):
            self.pump()

    def give_up(self, work: Work) -> None:
        """Frees the slot of work that a worker still has, and stops waiting for its answer."""
        work.given_up = True
        if work.worker and (work.worker.echoes_tokens or not work.sent):
            self.release(work)
        elif work.token in self._out:  # Its answer has no token, and must not pass for another's.
            self._vacate(work)
            self.pump()

    def take_back(self, work: Work) -> None:
        if work.worker:
            work.worker.forget(work.instance_id)
        self.give_up(work)
        work.taken_back()
        self._peers.load_changed()

    def pump(self) -> None:
        """Assigns as much of the queued work as workers and limits now allow."""
        self._pump(self.turns, self.activities)

    def usage(self) -> wire.Usage:
        return self._permits.usage()

    def allow(self, allowances: wire.Allowances, until: float) -> None:
        """Takes permits from the scheduler, which hold until that monotonic time."""
        if self._permits.allow(allowances, until):
            self._limits_changed()

    def reconfigure(self) -> None:
        self._permits.configure()
        self._follow_policies()
        for work in self.out():
            work.reconfigured()
        self._limits_changed()

    def pause(self) -> None:
        self._pool.paused = True
        self._peers.load_changed()

    def hold_activities(self, hold: bool) -> None:
        if hold != self._holding_activities:
            self._holding_activities = hold
            if hold:
                log.warning(
                    "no activity is started while so many results wait to be stored: check the "
                    "state store and the offload target"
                )
            self._peers.load_changed()
            self.pump()

    async def drained(self) -> None:
        while self._out:
            self._drained.clear()
            await self._drained.wait()

    def _activity_room(self) -> int:
        if not self.has_worker or self._holding_activities:
            return 0
        ready = (w for w in self.workers if not (w.is_deaf or w.reserved_for))
        room = min(self.activities.room(), sum(w.room_for_activities() for w in ready))
        return max(0, int(room))

    def _follow_policies(self) -> None:
        policy = self._context.settings.policy
        self.turns.set_policy(policy, has_priorities=policy.orders_turns)
        self.activities.set_policy(policy, has_priorities=policy.orders_activities)

    def _limits_changed(self) -> None:
        self.pump()
        self._peers.load_changed()
        self._peers.report_usage()

    def _new_worker(self, profile: WorkerProfile, worker_id: str, is_remote: bool) -> Worker:
        return Worker(
            profile,
            worker_id=worker_id,
            is_remote=is_remote,
            context=self._context,
            size_breaker=self._size_breaker,
            release=self.release,
            closed=self._disconnect,
        )

    def _enqueue(self, work: Work) -> None:
        queue = self._queue_for(work)
        if queue.waiting or queue.policy or not self._assign_at_once(queue, work):
            queue.add(work)
            self._pump(queue)

    def _assign_at_once(self, queue: WorkQueue, work: Work) -> bool:
        """Most work finds nothing ahead of it and a worker with room, and need not be queued."""
        self._permits.check_lease()
        worker = self._choose(work) if queue.has_room(work.name) else None
        if worker is None:
            return False
        work.withdrawn = True
        if not self._delegates(work, worker.activities):
            self._assign(work, worker)
        self._permits.demand_changed()
        return True

    def _delegates(self, work: Work, load: float) -> bool:
        is_busy = work.task_id is not None and load >= COMFORTABLE_LOAD
        return is_busy and work.preferred not in self.workers and work.delegate(load)

    def _queue_for(self, work: Work) -> WorkQueue:
        return self.turns if work.task_id is None else self.activities

    def _pump(self, *queues: WorkQueue) -> None:
        for queue in queues:
            if queue.waiting:
                self._permits.check_lease()
            elif not queue.buckets:
                continue
            if queue.buckets:
                for bucket in queue.buckets.values():
                    bucket.earn()
            while queue.waiting and any(self._place(queue, work) for work in queue.heads()):
                pass
            if queue.buckets:
                self._pump_at_next_token(queue)
        self._permits.demand_changed()

    def _pump_at_next_token(self, queue: WorkQueue) -> None:
        if timer := self._token_timers.pop(queue, None):
            timer.cancel()
        wait = min(bucket.next_token_in() for bucket in queue.buckets.values())
        if wait < inf and not self._pool.paused:
            self._token_timers[queue] = asyncio.get_running_loop().call_later(
                max(wait, SHORTEST_TOKEN_WAIT), self._pump, queue
            )

    def _place(self, queue: WorkQueue, work: Work) -> bool:
        """Returns whether the queue has another head now."""
        if work.rate and not work.rate.has_token:
            return False
        if work.rate and work.backoff is not None:
            queue.take(work, self._context.clock.monotonic())
            work.withdrawn = False
            self._isolation.add(work, work.backoff)
            return True
        worker = self._choose(work) if queue.has_room(work.name) else None
        is_delegated = self._delegates(work, worker.activities if worker else inf)
        if is_delegated or worker:
            if queue.policy:
                queue.take(work, self._context.clock.monotonic())
            else:
                queue.remove(work)
            if worker and not is_delegated:
                self._assign(work, worker)
        elif queue.has_room(work.name) and not self._is_held_back(work):
            passes_one_over = any(w.has_room(work) and not w.is_deaf for w in self.workers)
            return passes_one_over and queue.set_aside(work)
        return work.withdrawn

    def _is_held_back(self, work: Work) -> bool:
        return self._pool.paused or (self._holding_activities and work.task_id is not None)

    def _choose(self, work: Work) -> Worker | None:
        if self._is_held_back(work):
            return None
        able = self._pool.suited(work)
        if len(able) == 1 and not able[0].is_remote:
            return able[0] if able[0].has_room(work) else None
        able = [worker for worker in able if worker.has_room(work)]
        if able and able[0].is_remote and work.task_id is not None:
            return None  # An activity reaches another replica by being delegated.
        if len(able) <= 1:
            return able[0] if able else None
        if work.task_id is not None:
            return min(able, key=lambda w: (w.would_confuse(work), w.activities))
        # The worker that has most of its history needs the smallest delta.
        return min(able, key=lambda w: (w.would_confuse(work), -w.knows(work.instance_id), w.turns))

    def _assign(self, work: Work, worker: Worker) -> None:
        work.token = f"{self._context.member_id}.{next(self._serials)}.{work.token_suffix}"
        work.worker, work.assigned_at = worker, self._context.clock.monotonic()
        self._out[work.token] = work
        if work.counted:
            self._queue_for(work).occupy(work.name)
        worker.assign(work)
        if work.task_id is not None:
            self._peers.load_changed()

    def _free(self, work: Work) -> bool:
        if self._out.pop(work.token, None) is None or work.worker is None:
            return False
        work.worker.unassign(work)
        self._vacate(work)
        if not self._out:
            self._drained.set()
        return True

    def _vacate(self, work: Work) -> None:
        if work.counted:
            work.counted = False
            self._queue_for(work).vacate(work.name)
        if work.reserved:
            _refund(work)
        for timer in work.timers:
            timer.cancel()
        if work.task_id is not None:
            self._peers.load_changed()
        self._isolation.changed()

    def _disconnect(self, worker: Worker) -> None:
        among = self._pool.remote_workers if worker.is_remote else self.workers
        if worker not in among:
            return
        if self._pool.departed is not None and worker.activities:
            self._pool.departed.append(worker)
            return
        among.remove(worker)
        unanswered = list(worker.assigned.values())
        for work in unanswered:
            work.worker_lost = bool(work.sent) and not self._pool.paused
            self._free(work)
        if not worker.is_remote:
            self._note_departure(worker, unanswered)
        for work in unanswered:
            work.lost()
        self.pump()

    def _note_departure(self, worker: Worker, unanswered: list[Work]) -> None:
        log.info(
            "a worker disconnected",
            extra={"peer": worker.profile.peer, "unanswered": len(unanswered)},
        )
        if largest := max(unanswered, key=lambda work: work.sent, default=None):
            held_for = self._context.clock.monotonic() - largest.written_at
            if largest.sent > worker.largest_answered:
                self._size_breaker.broke(worker.profile.user_agent, largest.sent, held_for)
        self._isolation.changed()
        self._listener.workers_changed(False)

    def _should_end_first_stream(self, worker: Worker) -> bool:
        """A crash here would end such a worker for good, unless one stream has ended cleanly."""
        if not worker.traits.quits_if_first_stream_fails:
            return False
        profile = worker.profile
        first = profile.peer not in self._seen_peers
        self._seen_peers[profile.peer] = None
        if len(self._seen_peers) > MAX_REMEMBERED_PEERS:
            self._seen_peers.popitem(last=False)
        return first


def _refund(unsent: Work) -> None:
    if unsent.reserved:
        unsent.reserved.refund()
    unsent.reserved = None
