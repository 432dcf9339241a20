"""Ids and jitter, drawn from an injected generator so that a seed replays them."""

import uuid
from random import Random


def new_id(rng: Random) -> str:
    return str(uuid.UUID(int=rng.getrandbits(128), version=4))


class Backoff:
    """The delays of one retry loop, with jitter, drawn from the caller's generator.

    Each lies between `shortest` and three times the previous delay, and never exceeds `longest`.
    """

    def __init__(self, rng: Random, shortest: float = 0.05, longest: float = 2.0) -> None:
        self._rng = rng
        self._shortest = shortest
        self._longest = longest
        self._last = shortest

    def next(self) -> float:
        self._last = min(self._longest, self._rng.uniform(self._shortest, self._last * 3))
        return self._last

    def reset(self) -> None:
        self._last = self._shortest
