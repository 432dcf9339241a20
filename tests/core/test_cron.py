"""Due times, against a reference that walks the clock and shares no code with the product."""

from datetime import UTC, datetime, timedelta
from itertools import islice
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as some

from perdure.instants import SECOND
from perdure_sidecar.core import cron
from perdure_sidecar.core.errors import InvalidRequest
from tests.support.scale import sized

CHANGES = [
    ("UTC", "2028-02-28T12:00Z"),
    ("Europe/Berlin", "2027-03-28T01:00Z"),
    ("Europe/Berlin", "2027-10-31T01:00Z"),
    ("America/New_York", "2027-03-14T07:00Z"),
    ("America/New_York", "2027-11-07T06:00Z"),
    ("America/Santiago", "2024-09-08T04:00Z"),  # Midnight is skipped.
    ("America/Santiago", "2024-04-07T03:00Z"),  # The clock goes back into the day before.
    ("Australia/Lord_Howe", "2024-10-05T15:30Z"),  # By half an hour.
    ("Australia/Lord_Howe", "2024-04-06T15:00Z"),
    ("Pacific/Apia", "2011-12-30T10:00Z"),  # A whole day is skipped.
]
MINUTE = timedelta(minutes=1)
HORIZON = timedelta(hours=30)


def instant(text):
    return int(datetime.fromisoformat(text).timestamp()) * SECOND


def times(expression, start, count):
    found = islice(cron.times_after(cron.parse(expression, instant(start)), instant(start)), count)
    return [f"{datetime.fromtimestamp(at / SECOND, UTC):%m-%dT%H:%M:%S}" for at in found]


def field(low, high):
    """The text of a field, and the values that it stands for."""
    every, value = range(low, high + 1), some.integers(low, high)
    ends = some.tuples(value, value).map(sorted)
    return some.one_of(
        some.just(("*", set(every))),
        some.sets(value, min_size=1, max_size=4).map(lambda s: (",".join(map(str, s)), s)),
        ends.map(lambda e: (f"{e[0]}-{e[1]}", set(range(e[0], e[1] + 1)))),
        some.integers(2, 7).map(lambda step: (f"*/{step}", set(every[::step]))),
        value.map(lambda first: (f"{first}/2", set(range(first, high + 1, 2)))),
    )


ANY_DAY = some.just(("*", set(range(32))))
FIELDS = some.tuples(
    some.sets(some.integers(0, 59), min_size=1, max_size=2).map(
        lambda s: (",".join(map(str, s)), s)
    ),
    field(0, 59),
    field(0, 3).filter(lambda f: "*" not in f[0] and "/" not in f[0]) | field(0, 23),
    ANY_DAY | field(1, 31),
    ANY_DAY | field(1, 12),
    ANY_DAY | field(0, 6),
)


def reference(fields, zone, start):
    (_, seconds), (_, minutes), (_, hours), (dom, days), (_, months), (dow, weekdays) = fields

    def matches(wall):
        on_day = wall.day in days, wall.isoweekday() % 7 in weekdays
        in_time = wall.minute in minutes and wall.hour in hours and wall.month in months
        return in_time and (all(on_day) if "*" in (dom, dow) else any(on_day))

    def wall_at(moment):
        return moment.astimezone(zone).replace(tzinfo=None, fold=0)

    moment = start.replace(second=0) - timedelta(hours=2)
    latest, due = wall_at(moment), set()
    while (moment := moment + MINUTE) <= start + HORIZON:
        wall = wall_at(moment)
        if len(hours) < 24:
            while latest + MINUTE < wall:
                if matches(latest := latest + MINUTE):
                    due.add(moment)
            if wall <= latest:
                continue
            latest = wall
        if matches(wall):
            due |= {moment + timedelta(seconds=second) for second in seconds}
    return sorted(int(at.timestamp()) * SECOND for at in due if start < at <= start + HORIZON)


@settings(max_examples=sized(usual=30, full=3000), deadline=None, derandomize=True)
@given(FIELDS, some.sampled_from(CHANGES), some.integers(-2 * 3600, 3600), some.integers(1, 50))
def test_due_times_are_those_of_a_walk_along_the_clock(fields, change, offset, keep):
    zone, start = change[0], datetime.fromisoformat(change[1]) + timedelta(seconds=offset)
    expected = reference(fields, ZoneInfo(zone), start)
    after = int(start.timestamp()) * SECOND
    until = after + int(HORIZON.total_seconds()) * SECOND
    try:
        timing = cron.parse(f"CRON_TZ={zone} " + " ".join(text for text, _ in fields), 0)
    except InvalidRequest:  # Such as the 31st of April.
        assert expected == []
        return
    assert list(islice(cron.times_after(timing, after, until), 400)) == expected[:400]
    assert timing.count(after, until, 10**6) == len(expected)
    cut = cron.before_the_last(timing, keep, after, until)
    assert list(cron.times_after(timing, cut, until)) == expected[-keep:]


@pytest.mark.parametrize(("zone", "change"), [*CHANGES, ("America/Nuuk", "2027-03-28T01:00Z")])
@pytest.mark.parametrize("fields", ["*/20 * * * *", "10,50 0-3,23 * * *", "10,50 0,23 * * SAT"])
def test_counting_agrees_with_listing_across_a_change_of_the_clocks(zone, change, fields):
    timing = cron.parse(f"CRON_TZ={zone} {fields}", 0)
    after, until = (instant(change) + minutes * 60 * SECOND for minutes in (-125, 155))
    assert timing.count(after, until, 100) == len(list(cron.times_after(timing, after, until)))


@pytest.mark.parametrize("expression", ["* * * * * *", "* * * * *", "* * 9 * * MON"])
def test_a_year_of_dense_times_takes_few_searches(expression, monkeypatch):
    timing, searches = cron.parse(f"CRON_TZ=Europe/Berlin {expression}", 0), []
    search, year = timing.next_after, 365 * 86400 * SECOND
    monkeypatch.setattr(timing, "next_after", lambda at: searches.append(at) or search(at))
    cut = cron.before_the_last(timing, 100, 0, year)
    assert timing.count(0, cut, 1000) == 1000
    assert len(searches) < 120
    assert len(list(cron.times_after(timing, cut, year))) == 100


@settings(max_examples=30, deadline=None, derandomize=True)
@given(some.integers(1, 900), some.integers(-(10**9), 10**9), some.integers(0, 10**9))
def test_a_period_counts_from_its_anchor(period, anchor, span):
    timing = cron.parse(f"@every {period}s", anchor)
    steps = range(anchor - 1000 * period * SECOND, span + 1, period * SECOND)
    expected = [at for at in steps if at > 0]
    assert list(cron.times_after(timing, 0, span)) == expected
    assert timing.count(0, span, 1) == len(expected)
    assert (
        list(cron.times_after(timing, cron.before_the_last(timing, 3, 0, span), span))
        == (expected[-3:])
    )


@pytest.mark.parametrize("expression", ["30 2 * * *", "0 30 2 * * ?"])
def test_a_daily_run_happens_once_on_both_days_of_a_change(expression):
    berlin = f"CRON_TZ=Europe/Berlin {expression}"
    spring = ["03-27T01:30:00", "03-28T01:00:00", "03-29T00:30:00"]
    assert times(berlin, "2027-03-27T00:00Z", 3) == spring
    autumn = ["10-30T00:30:00", "10-31T00:30:00", "11-01T01:30:00"]
    assert times(berlin, "2027-10-30T00:00Z", 3) == autumn


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("@yearly", "01-01T00:00:00"),
        ("@monthly", "02-01T00:00:00"),
        ("@weekly", "01-17T00:00:00"),
        ("TZ=Asia/Kolkata @daily", "01-15T18:30:00"),
        ("@hourly", "01-15T11:00:00"),
        ("@every 1h30m", "01-15T11:30:00"),
        ("\t0 9 * * mon-fri\r\n", "01-18T09:00:00"),
        ("0 0 29 2 *", "02-29T00:00:00"),
        ("0 0 L * *", "01-31T00:00:00"),
        ("0 0 * * 7", "01-17T00:00:00"),
    ],
)
def test_each_form_of_expression(expression, expected):
    assert times(expression, "2027-01-15T10:00Z", 1) == [expected]


@pytest.mark.parametrize(
    ("expression", "cause"),
    [
        ("", "is not a schedule"),
        ("* * * *", "is not a schedule"),
        ("@fortnightly", "is not a schedule"),
        ("CRON_TZ=UTC", "is not a schedule"),
        ("61 * * * *", "minute field"),
        ("0 0 30 2 *", "day-of-month field"),
        ("0 0 0 * * 8", "day-of-week field"),
        ("*/0 * * * * *", "second field"),
        ("@every 1d", "24h"),
        ("@every", "not a duration"),
        ("@every 500ms", "whole number of seconds"),
        ("@every -1h", "at least 1s"),
        *[
            (f"CRON_TZ={zone} @daily", "time zone")
            for zone in ("Mars/Base", "Europe", "../UTC", "")
        ],
        ("CRON_TZ=localtime @daily", "time zone"),
    ],
)
def test_a_bad_expression_is_refused_with_its_cause(expression, cause):
    with pytest.raises(InvalidRequest, match=cause):
        cron.parse(expression, 0)


@settings(max_examples=sized(usual=100, full=5000), deadline=None, derandomize=True)
@given(some.lists(some.text("*?/-,#LW012579", min_size=1, max_size=4), min_size=3, max_size=3))
def test_any_day_fields_are_either_refused_or_usable(fields):
    try:
        timing = cron.parse(" ".join(["0 0 0", *fields]), 0)
    except InvalidRequest:
        return
    found = timing.next_after(0)
    assert found is None or found % (86400 * SECOND) == 0 < found


def test_the_times_end_with_the_year_9999():
    for expression in ("@yearly", "CRON_TZ=Asia/Tokyo @monthly", "@every 720h"):
        assert times(expression, "9999-12-30T00:00Z", 1) == []
