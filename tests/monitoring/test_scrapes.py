"""A metrics port stays cheap, whatever names callers choose and however it is scraped."""

import asyncio
from contextlib import AsyncExitStack

import aiohttp
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from perdure import metrics, status_ports
from perdure.metrics import MAX_LABEL_CHARACTERS, MAX_SERIES, OVERFLOW, Registry
from perdure.shortening import MARK
from perdure.status_ports import MAX_SCRAPES, metrics_application, serve_until_closed
from tests.support.servers import HOST
from tests.support.waiting import TIMEOUT_SECONDS

OVERFLOWS = "perdure_metric_overflow_total"


def parsed(text):
    lines = "".join(f"{line}\n" for line in text.decode().split("\n") if not line.startswith("#"))
    return [s[:3] for family in text_string_to_metric_families(lines) for s in family.samples]


def values(registry, name):
    samples = parsed(b"".join(registry.render()))
    return {tuple(labels.values()): value for found, labels, value in samples if found == name}


def test_the_text_form():
    registry = Registry({"app_id": "a"})
    registry.counter("starts", "Starts.", "name").add('say "\\n"\n')
    registry.histogram("wait", "Waits.", [0.5, 2]).observe(1)
    assert b"".join(registry.render()).decode().splitlines() == [
        "# HELP starts Starts.",
        "# TYPE starts counter",
        r'starts{app_id="a",name="say \"\\n\"\n"} 1.0',
        "# HELP wait Waits.",
        "# TYPE wait histogram",
        'wait_bucket{app_id="a",le="0.5"} 0.0',
        'wait_bucket{app_id="a",le="2"} 1.0',
        'wait_bucket{app_id="a",le="+Inf"} 1.0',
        'wait_sum{app_id="a"} 1.0',
        'wait_count{app_id="a"} 1.0',
    ]


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.text() | st.text('"\\n\n,{}= #'), max_size=3))
def test_any_name_is_read_back_as_it_was_counted(names):
    registry = Registry()
    waits = registry.histogram("wait", "Waits.", [1], "name")
    for name in names:
        waits.observe(2, name)
    assert values(registry, "wait_count") == {(name,): names.count(name) for name in names}


def test_further_names_share_one_series_for_each_status_and_nothing_is_uncounted():
    registry = Registry()
    ends = registry.counter("ends", "Ends.", "workflow_name", "status")
    for number in range(MAX_SERIES):
        ends.add(f"w{number}", "success")
    assert values(registry, OVERFLOWS) == {}
    for name, status in (("x", "success"), ("y", "success"), ("x", "failed"), ("w0", "success")):
        ends.add(name, status)

    found = values(registry, "ends")
    assert (found["success", OVERFLOW], found["failed", OVERFLOW]) == (2, 1)
    assert (found["success", "w0"], len(found)) == (2, MAX_SERIES + 2)
    assert values(registry, OVERFLOWS) == {("series", "ends"): 3}


def test_series_are_limited_whichever_label_varies():
    registry = Registry()
    gauge = registry.gauge("stalls", "Stalls.", "namespace", "reason")
    for number in range(2 * MAX_SERIES):
        gauge.add(f"n{number}", f"r{number}")
    found = values(registry, "stalls")
    assert len(found) == MAX_SERIES + metrics.MAX_OVERFLOW_SERIES + 1
    assert sum(found.values()) == 2 * MAX_SERIES


@pytest.mark.parametrize("relabel", [None, lambda metric, label, value: value * 2])
def test_a_long_value_keeps_its_ends_and_says_that_it_was_cut(relabel):
    registry = Registry(relabel=relabel)
    ends = registry.counter("ends", "Ends.", "name")
    for ending in "112":
        ends.add("x" * 100_000 + ending)
    found = values(registry, "ends")
    assert [(name[-1], count) for (name,), count in found.items()] == [("1", 2), ("2", 1)]
    assert all(MARK in name and len(name) <= MAX_LABEL_CHARACTERS for (name,) in found)
    assert values(registry, OVERFLOWS)["length", "ends"] >= 3


@pytest.fixture
async def served():
    """A registry whose text is larger than the sockets' buffers, its histogram, and its port."""
    registry = Registry()
    waits = registry.histogram("wait", "Waits.", metrics.DEFAULT_LATENCY_BUCKETS, "name")
    for number in range(MAX_SERIES - 1):
        waits.observe(number, f"{number:0200}")
    async with AsyncExitStack() as opened:
        port = await serve_until_closed(opened, metrics_application(registry), HOST, 0, "")
        yield registry, waits, port


async def scrape(port, method="GET"):
    async with aiohttp.request(method, f"http://{HOST}:{port}/metrics") as response:
        return response.status, await response.read()


async def test_the_loop_runs_after_every_slice_and_may_change_the_metrics(served, monkeypatch):
    registry, waits, port = served
    render, turns, seen = registry.render, 0, []

    def watched():
        for text in render():
            seen.append((turns, len(text)))
            yield text

    monkeypatch.setattr(registry, "render", watched)
    scraping = asyncio.create_task(scrape(port))
    while not scraping.done():
        turns += 1
        if seen:
            waits.observe(1, "new")
        await asyncio.sleep(0)

    status, text = scraping.result()
    assert (status, text.count(b"\nwait_count{")) == (200, MAX_SERIES - 1)
    assert b"\nprocess_cpu_seconds_total " in text
    assert len({turn for turn, _ in seen}) == len(seen) > 50
    assert max(size for _, size in seen) < 1.1 * metrics.SLICE_CHARACTERS
    assert await scrape(port, "HEAD") == (200, b"")


async def test_scrapers_that_do_not_read_are_limited_and_then_cut_off(served, monkeypatch):
    *_, port = served
    loop = asyncio.get_running_loop()
    deadlines, timeout = [], asyncio.timeout

    def noted(seconds):
        deadline = timeout(seconds)
        if seconds == status_ports.SCRAPE_TIMEOUT_SECONDS:
            deadlines.append(deadline)
        return deadline

    monkeypatch.setattr(status_ports, "SCRAPE_TIMEOUT_SECONDS", TIMEOUT_SECONDS + 1)
    monkeypatch.setattr(asyncio, "timeout", noted)
    async with aiohttp.ClientSession() as session:
        idle = [await session.get(f"http://{HOST}:{port}/") for _ in range(MAX_SCRAPES)]
        assert (await scrape(port))[0] == 503

        for deadline in deadlines:
            deadline.reschedule(loop.time())
        for response in idle:
            with pytest.raises(aiohttp.ClientPayloadError):
                await response.read()
    assert (await scrape(port))[0] == 200
