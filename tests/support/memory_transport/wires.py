"""Connections between named hosts, which behave as TCP with keep-alives does."""

import asyncio
import contextvars
from collections import deque
from collections.abc import Callable
from enum import Enum, auto
from random import Random

from perdure.transport.protocol import TransportError, Unreachable


class Fate(Enum):
    """What becomes of one unary call."""

    NORMAL = auto()
    LOST_REQUEST = auto()
    LOST_REPLY = auto()
    LATE = auto()
    """It reaches its handler only after the caller's deadline."""
    DOUBLED = auto()
    """It is answered, and a copy reaches the handler too."""


class Wires:
    """Directions are `(from, to)` pairs of host names."""

    def __init__(self, rng: Random, latency: tuple[float, float], silence_limit: float) -> None:
        self.rng = rng
        self.latency = latency
        self.silence_limit = silence_limit
        """Seconds until both ends give up on a connection that passes nothing."""
        self.refused: set[tuple[str, str]] = set()
        self.dropped: set[tuple[str, str]] = set()
        self.isolated: set[str] = set()
        self.vanished: set[str] = set()
        self.connections: dict[Connection, None] = {}
        self._context = contextvars.copy_context()

    def delay(self) -> float:
        return self.rng.uniform(*self.latency)

    def later(self, delay: float, callback: Callable[[], object]) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(delay, callback, context=self._context)

    def drops(self, source: str, target: str) -> bool:
        return (
            (source, target) in self.dropped
            or target in self.vanished
            or (source != target and (source in self.isolated or target in self.isolated))
        )

    def changed(self) -> None:
        for connection in list(self.connections):
            connection.review()


class End:
    """What one side of a connection has been sent, and whether more can come."""

    def __init__(self, host: str) -> None:
        self.host = host
        self.error: TransportError | None = None
        self.task: asyncio.Task[None] | None = None
        """The handler, which is cancelled when this end fails."""
        self._unread: deque[bytes] = deque()
        self._woken = asyncio.Event()

    def deliver(self, message: bytes) -> None:
        if self.error is None:
            self._unread.append(message)
            self._woken.set()

    def fail(self, error: TransportError) -> None:
        if self.error is None:
            self.error = error
            self._woken.set()
            if self.task:
                self.task.cancel()

    async def receive(self) -> bytes:
        while not self._unread:
            if self.error:
                raise self.error
            self._woken.clear()
            await self._woken.wait()
        return self._unread.popleft()


class Pipe:
    """One direction of a connection. It holds on to what cannot pass, and keeps the order."""

    def __init__(self, wires: Wires, source: str, target: str) -> None:
        self._wires = wires
        self.direction = (source, target)
        self.severed = False
        self.stalled_until = 0.0
        self._arrivals: deque[tuple[float, Callable[[], object]]] = deque()
        self._timer: asyncio.TimerHandle | None = None

    @property
    def blocked(self) -> bool:
        return self.severed or self._wires.drops(*self.direction)

    def put(self, arrive: Callable[[], object]) -> None:
        self._arrivals.append((_now() + self._wires.delay(), arrive))
        self.flow()

    def flow(self) -> None:
        if self._arrivals and self._timer is None and not self.blocked:
            due = max(self._arrivals[0][0], self.stalled_until)
            self._timer = self._wires.later(due - _now(), lambda: self._arrive(due))

    def _arrive(self, due: float) -> None:
        if not self.blocked and self.stalled_until <= due:
            self._arrivals.popleft()[1]()
        self._timer = None
        self.flow()


class Connection:
    """Carries one stream, or one unary call."""

    def __init__(self, wires: Wires, caller: str, server: str) -> None:
        self._wires = wires
        self.caller, self.server = End(caller), End(server)
        self.up, self.down = Pipe(wires, caller, server), Pipe(wires, server, caller)
        self._silence: asyncio.TimerHandle | None = None
        wires.connections[self] = None
        self.review()

    def close(self, end: End, error: TransportError) -> None:
        """Ends one side now, and the other once it has been sent everything before."""
        if end.error is None:
            end.fail(Unreachable(str(error)))
            pipe, other = (self.up, self.server) if end is self.caller else (self.down, self.caller)
            pipe.put(lambda: self._closed(other, error))

    def reset(self, reason: str) -> None:
        """Ends both sides now, and loses what is on its way."""
        self.up.severed = self.down.severed = True
        self.caller.fail(Unreachable(reason))
        self._closed(self.server, Unreachable(reason))

    def review(self) -> None:
        if self.up.blocked or self.down.blocked:
            self._silence = self._silence or self._wires.later(
                self._wires.silence_limit, lambda: self.reset("The peer went silent.")
            )
        elif self._silence:
            self._silence.cancel()
            self._silence = None
        self.up.flow()
        self.down.flow()

    def _closed(self, end: End, error: TransportError) -> None:
        end.fail(error)
        self._wires.connections.pop(self, None)
        if self._silence:
            self._silence.cancel()


def _now() -> float:
    return asyncio.get_running_loop().time()
