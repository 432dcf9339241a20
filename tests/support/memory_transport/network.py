"""The hosts, and the faults between them."""

import asyncio
from collections.abc import Callable, Mapping
from random import Random

from perdure.transport.identity import Identity
from perdure.transport.protocol import MAX_MESSAGE_BYTES
from tests.support.memory_transport.host import Host
from tests.support.memory_transport.wires import Connection, Fate, Wires


class Network:
    def __init__(
        self,
        rng: Random,
        *,
        latency: tuple[float, float] = (0.0002, 0.002),
        silence_limit: float = 7.0,
        max_message_bytes: int = MAX_MESSAGE_BYTES,
    ) -> None:
        self._wires = Wires(rng, latency, silence_limit)
        self._max_message_bytes = max_message_bytes
        self._hosts: dict[str, Host] = {}
        self.odds: Mapping[Fate, float] = {}
        """The chance of each fault, for every unary call."""
        self.fate: Callable[[str, str, str], Fate] = self._by_odds
        """Replace it to choose a unary call's fate from its two hosts' names and its method."""

    def host(self, name: str, identity: Identity | None = None) -> Host:
        """The transport of a new process. Without an identity, it is one without TLS."""
        if name in self._hosts and self._hosts[name].up:
            raise ValueError(f"The host {name!r} is running. Crash or close it first.")
        self._wires.vanished.discard(name)
        self._wires.changed()
        host = self._hosts[name] = Host(
            name,
            identity,
            self._wires,
            self._hosts,
            lambda target, method: self.fate(name, target, method),
            self._max_message_bytes,
        )
        return host

    def refuse(self, source: str, target: str, *, both_ways: bool = True) -> None:
        """Until `heal`, what `source` opens to `target` fails at once. So does what is open."""
        directions = _directions(source, target, both_ways)
        self._wires.refused.update(directions)
        for connection in list(self._wires.connections):
            if connection.up.direction in directions:
                connection.reset("The connection was reset.")

    def drop(self, source: str, target: str, *, both_ways: bool = True) -> None:
        """Until `heal`, nothing passes from `source` to `target`, and nobody is told."""
        self._wires.dropped.update(_directions(source, target, both_ways))
        self._wires.changed()

    def isolate(self, name: str) -> None:
        """Like `drop`, between this host and every other."""
        self._wires.isolated.add(name)
        self._wires.changed()

    def heal(self, name: str | None = None, other: str | None = None) -> None:
        """Ends `refuse`, `drop` and `isolate`: everywhere, for one host, or between two."""
        named = {host for host in (name, other) if host is not None}
        wires = self._wires
        wires.refused = {pair for pair in wires.refused if not named <= set(pair)}
        wires.dropped = {pair for pair in wires.dropped if not named <= set(pair)}
        wires.isolated = {host for host in wires.isolated if not named <= {host}}
        wires.changed()

    def stall(self, one: str, other: str, seconds: float) -> None:
        """The streams and calls now open between two hosts deliver nothing for a while."""
        until = asyncio.get_running_loop().time() + seconds
        for connection in self._between(one, other):
            for pipe in (connection.up, connection.down):
                pipe.stalled_until = max(pipe.stalled_until, until)

    def reset(self, one: str, other: str) -> None:
        """Breaks the streams and calls now open between two hosts."""
        for connection in self._between(one, other):
            connection.reset("The connection was reset.")

    def _between(self, one: str, other: str) -> list[Connection]:
        directions = _directions(one, other, both_ways=True)
        return [each for each in self._wires.connections if each.up.direction in directions]

    def _by_odds(self, _source: str, _target: str, _method: str) -> Fate:
        for fate, chance in self.odds.items():
            if self._wires.rng.random() < chance:
                return fate
        return Fate.NORMAL


def _directions(source: str, target: str, both_ways: bool) -> list[tuple[str, str]]:
    return [(source, target), (target, source)] if both_ways else [(source, target)]
