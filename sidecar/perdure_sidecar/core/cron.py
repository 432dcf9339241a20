"""Reads a schedule's expression, and works out its due times."""

import re
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from copy import copy
from datetime import UTC, datetime, timedelta, tzinfo
from typing import Protocol
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError

from perdure.instants import SECOND, Instant
from perdure.units import parse_duration
from perdure_sidecar.core.errors import InvalidRequest
from perdure_sidecar.core.limits import LAST_SECOND

SHORTEST_PERIOD_SECONDS = 1
"""A run's ID names its due time to the second."""

_NAMED = {
    "@yearly": "0 0 0 1 1 *",
    "@annually": "0 0 0 1 1 *",
    "@monthly": "0 0 0 1 * *",
    "@weekly": "0 0 0 * * 0",
    "@daily": "0 0 0 * * *",
    "@midnight": "0 0 0 * * *",
    "@hourly": "0 0 * * * *",
}
_LAST = LAST_SECOND * SECOND
_EPOCH = datetime(1970, 1, 1)


class Timing(Protocol):
    """The due times of an expression, with no regard to a schedule's bounds. `parse` makes one."""

    def next_after(self, instant: Instant) -> Instant | None:
        """None if there is none in the next 50 years."""

    def count(self, after: Instant, until: Instant, most: int) -> int:
        """How many lie in `(after, until]`. It may stop counting at `most`."""


def parse(expression: str, anchor: Instant) -> Timing:
    """Five fields or six. The periods of `@every` count from `anchor`."""
    words = expression.split()
    zone: tzinfo = UTC
    if words and words[0].startswith(("CRON_TZ=", "TZ=")):
        zone = _zone(words.pop(0).partition("=")[2])
    if words and words[0].lower() == "@every":
        return _Every(_period(" ".join(words[1:])), anchor)
    if len(words) == 1:
        words = _NAMED.get(words[0].lower(), words[0]).split()
    if len(words) not in (5, 6):
        raise InvalidRequest(
            f"{expression!r} is not a schedule. Give a cron expression such as '0 0 9 * * "
            f"MON-FRI', with seconds first, or '@every 90m', or one of {', '.join(_NAMED)}."
        )
    try:
        return _Cron(["0", *words][-6:], zone)
    except CronSimError as error:
        field = str(error).removeprefix("Bad ")
        raise InvalidRequest(
            f"The {field} field of {expression!r} is not valid, or never matches. The fields are "
            "second (0-59), minute (0-59), hour (0-23), day-of-month (1-31), month (1-12 or "
            "JAN-DEC) and day-of-week (0-6 or SUN-SAT)."
        ) from None


def times_after(timing: Timing, instant: Instant, until: Instant = _LAST) -> Iterator[Instant]:
    while (found := timing.next_after(instant)) is not None and found <= until:
        yield (instant := found)


def before_the_last(timing: Timing, count: int, after: Instant, until: Instant) -> Instant:
    """The first instant from `after` on which leaves at most `count` due times up to `until`.

    It bisects, so its cost hardly depends on how many times there are.
    """

    def leaves_few(instant: Instant) -> bool:
        return timing.count(instant, until, count + 1) <= count

    if leaves_few(after):
        return after
    seconds = range(after, until + SECOND, SECOND)  # No two due times are closer than that.
    return seconds[bisect_left(seconds, True, key=leaves_few)]


def _zone(name: str) -> ZoneInfo:
    # Some hosts have a zone called `localtime`, which would differ between replicas.
    if re.fullmatch(r"[A-Z][\w+-]*(/[\w+-]+)*", name, re.ASCII):
        with suppress(KeyError, ValueError, OSError):
            return ZoneInfo(name)
    raise InvalidRequest(
        f"The time zone {name!r} is not known. Give an IANA name, such as Europe/Berlin or UTC."
    )


def _period(text: str) -> int:
    try:
        seconds = parse_duration(text)
    except ValueError as error:
        raise InvalidRequest(f"The period after @every is not valid: {error}") from None
    if seconds < SHORTEST_PERIOD_SECONDS or seconds % 1:
        raise InvalidRequest(
            f"The period {text!r} is not valid. Give a whole number of seconds, and at least "
            f"{SHORTEST_PERIOD_SECONDS}s."
        )
    return int(seconds) * SECOND


class _Every:
    def __init__(self, period: int, anchor: Instant) -> None:
        self._period = period
        self._anchor = anchor

    def next_after(self, instant: Instant) -> Instant | None:
        found = self._anchor + (self._periods_until(instant) + 1) * self._period
        return found if found <= _LAST else None

    def count(self, after: Instant, until: Instant, most: int) -> int:
        return max(0, self._periods_until(until) - self._periods_until(after))

    def _periods_until(self, instant: Instant) -> int:
        return (instant - self._anchor) // self._period


class _Cron:
    """cronsim matches wall-clock times, and this class places them in the zone.

    An expression that matches every hour follows the clock through a change of daylight saving
    time. Any other runs once for each wall-clock time: at its first occurrence if the clock goes
    back, and at the change itself if the clock skips it. cronsim's own rule differs between five
    fields and six.
    """

    def __init__(self, fields: list[str], zone: tzinfo) -> None:
        # As in Go's cron: `?` is `*`, a day field with a step is restricted, and weeks end at 6.
        fields = ["*" if field in ("?", "*/1") else field for field in fields]
        fields[3] = re.sub(r"^\*/", "1-31/", fields[3])
        fields[5] = re.sub(r"(^|,)(\w+)/", r"\1\2-6/", re.sub(r"^\*/", "0/", fields[5]))
        self._matcher = CronSim(" ".join(fields), _EPOCH)
        self._zone = zone
        self._every_hour = len(self._matcher.hours) == 24

    def next_after(self, instant: Instant) -> Instant | None:
        second = instant // SECOND
        try:
            wall = self._wall_at(second)
            starts = [wall]
            if self._every_hour and (again := self._seconds(wall)[1] - second) > 0:
                starts.append(wall - timedelta(seconds=again))  # The clock is about to go back.
            found = [at for start in starts if (at := self._first(start, second)) is not None]
        except (OverflowError, ValueError):  # It has reached the end of the year 9999.
            return None
        return min(found) * SECOND if found else None

    def count(self, after: Instant, until: Instant, most: int) -> int:
        count = 0
        while count < most and (found := self.next_after(after)) is not None and found <= until:
            more, last = self._count_following(found // SECOND, until // SECOND)
            count, after = count + 1 + more, last * SECOND
        return min(count, most)

    def _count_following(self, due: int, until: int) -> tuple[int, int]:
        """How many more due times its day has, and the second up to which it has counted them.

        Near a change of the clocks it counts only to the end of the hour, or not at all.
        """
        wall, before = self._wall_at(due), self._wall_at(due - 1)
        for end in (
            wall.replace(hour=23, minute=59, second=59),
            wall.replace(minute=59, second=59),
        ):
            last = min(until, due + (end - wall).seconds)
            if (last_wall := self._wall_at(last)) - before == timedelta(seconds=last - due + 1):
                return self._place_in_day(last_wall) - self._place_in_day(wall), last
        return 0, due

    def _place_in_day(self, wall: datetime) -> int:
        """How many matching times of day there are up to this one, and including it."""
        hours, minutes, seconds = self._matcher.hours, self._matcher.minutes, self._matcher.seconds
        count = sum(hour < wall.hour for hour in hours) * len(minutes) * len(seconds)
        if wall.hour in hours:
            count += sum(minute < wall.minute for minute in minutes) * len(seconds)
            if wall.minute in minutes:
                count += sum(second <= wall.second for second in seconds)
        return count

    def _first(self, start: datetime, after: int) -> int | None:
        walls = copy(self._matcher)
        walls.dt = start
        return next((at for wall in walls for at in self._due(wall) if at > after), None)

    def _due(self, wall: datetime) -> tuple[int, ...]:
        first, second = self._seconds(wall)
        if first <= second:
            return (first, second) if self._every_hour else (first,)
        if self._every_hour:
            return ()
        skipped = range(second, first + 1)
        return (skipped[bisect_left(skipped, wall, key=self._wall_at)],)

    def _seconds(self, wall: datetime) -> tuple[int, int]:
        """By the offsets before and after a change. They are in reverse order if it is skipped."""
        first, second = (wall.replace(tzinfo=self._zone, fold=fold) for fold in (0, 1))
        return int(first.timestamp()), int(second.timestamp())

    def _wall_at(self, second: int) -> datetime:
        return datetime.fromtimestamp(second, self._zone).replace(tzinfo=None, fold=0)
