"""Finds the earliest of an instance's timers without looking at them all."""

from typing import NamedTuple, TypeAlias

from perdure.instants import Instant


class Timer(NamedTuple):
    """A timer in the ledger that has not fired. The earliest one sets the instance's alarm.

    `seconds` and `nanos` are `fireAt` exactly as the SDK gave it, for the `timerFired` event.
    """

    fire_at: Instant
    seconds: int
    nanos: int


class _Node(NamedTuple):
    first: tuple[Timer, int]
    rank: int
    left: "TimerHeap"
    right: "TimerHeap"


TimerHeap: TypeAlias = _Node | None
"""A leftist heap of timers with their ids. It is immutable, so a copy of a ledger shares it."""


def push(heap: TimerHeap, timer: Timer, timer_id: int) -> TimerHeap:
    return _merge(heap, _Node((timer, timer_id), 1, None, None))


def pop(heap: _Node) -> TimerHeap:
    return _merge(heap.left, heap.right)


def _merge(one: TimerHeap, other: TimerHeap) -> TimerHeap:
    if one is None or other is None:
        return one or other
    if other.first < one.first:
        one, other = other, one
    left, right = one.left, _merge(one.right, other)
    if left is None or (right is not None and right.rank > left.rank):
        left, right = right, left
    return _Node(one.first, right.rank + 1 if right else 1, left, right)
