"""The benchmarks' arithmetic and reports. No figure here is measured."""

import asyncio
import json
from argparse import Namespace
from collections import Counter
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
from rich.console import Console

from benchmarks import chart, comparison_chart, report
from benchmarks.bench import measure
from benchmarks.drivers.closed_loop import OUTPUTS, batch
from benchmarks.results import Bar, Check, Result, figure, medians, percentile, ratios, turns
from benchmarks.rows import comparison, select
from benchmarks.rows.throughput import ALONE, LATENCY, RATE, SIDECAR_CPU, Race


def test_everyone_runs_once_a_round_and_each_goes_first_in_turn():
    assert "".join(turns("abc", 4)) == "abc" + "bca" + "cab" + "abc"


def test_a_slow_round_cancels_out_and_one_wild_round_decides_nothing():
    check = Check("speed", ratios([90, 9, 10], [100, 10, 100]), "at least", 0.9)
    assert (check.value, check.met) == (0.9, True)
    assert medians([{"a": 1, "b": 9}, {"a": 50, "b": 7}, {"a": 2, "b": 8}]) == {"a": 2, "b": 8}


@pytest.mark.parametrize(
    ("relation", "meeting"),
    [("at least", [2, 3]), ("over", [3]), ("at most", [1, 2]), ("under", [1])],
)
def test_a_bound_is_read_as_it_is_worded(relation, meeting):
    assert [value for value in (1, 2, 3) if Check("", [value], relation, 2).met] == meeting


def test_a_percentile_is_a_value_that_was_seen():
    assert percentile(range(200, 0, -1), 99) == 198
    assert percentile([7], 99) == 7


def test_figures_keep_three_digits():
    values = (0, 0.8996, 1.5, 46.24, 99.97, 12345.6)
    assert [figure(value) for value in values] == ["0", "0.900", "1.50", "46.2", "100", "12,346"]


def test_the_report_tells_met_from_missed_from_failed():
    results = {
        "one": Result(checks=[Check("quick", [3], "over", 2), Check("small", [3], "under", 2)]),
        "two": Result(failure="OSError: [/no] such file"),
    }
    console = Console(width=200)
    with console.capture() as captured:
        console.print(report.targets_table(results))
    lines = [line for line in captured.get().splitlines() if "one" in line or "two" in line]
    assert [line.split()[-1] for line in lines] == ["met", "MISSED", "FAILED"]
    assert "[/no] such file" in lines[2]
    stored = json.loads(json.dumps(report.as_json(results["one"])))
    assert [check["met"] for check in stored["checks"]] == [True, False]


def test_bars_are_in_proportion_and_fit_when_one_passes_the_ceiling():
    results = {
        "one": Result(bars=[Bar("A <b>", "chain", 25, 0.5), Bar("A <b>", "fan-out", 50, 1)]),
        "two": Result(bars=[Bar("A <b>", "chain", 1, 0.1), Bar("C", "chain", 100, 2)]),
    }
    bars = chart.bars_of(results)
    assert [line.count("█") for line in chart.as_text(bars, 40).splitlines()[2:]] == [10, 20, 40]
    svg = ElementTree.fromstring(chart.as_svg(bars, "2 cores & a disk"))
    assert [box.get("width") for box in svg.findall("{*}rect")[1:4]] == ["100.0", "200.0", "400.0"]
    texts = Counter(text.text for text in svg.findall("{*}text"))
    assert texts["A <b>"] == texts["2 cores & a disk"] == texts["0.50 (25/s)"] == 1


def test_cells_of_one_setup_share_a_row():
    rows = select(["redis-alone", "idle", "sqlite-fan-out", "redis-chain"])
    assert list(rows) == ["compare-redis", "compare-sqlite", "idle"]
    assert rows["compare-redis"].keywords["loads"] == ["chain", ALONE]
    assert [len(row.keywords["loads"]) for row in select(["compare"]).values()] == [3] * 4


def test_a_comparison_gives_each_ratio_with_its_target_and_draws_each_figure():
    def entrant(rate, cpu, latency):
        return SimpleNamespace(measure=lambda *_: {RATE: rate, SIDECAR_CPU: cpu, LATENCY: latency})

    entrants = {"Perdure": entrant(200, 6, 10), "old": entrant(100, 10, 20)}
    loads = ["chain", ALONE]
    race = Race(Namespace(rounds=2, users=1, scale=1), entrants, loads)

    checks = comparison.checks_of(race, loads, {"old": comparison.FAST_PATH})
    assert [(check.name, check.value, check.met) for check in checks] == [
        ("Throughput / old, chain", 2, True),
        ("Sidecar CPU / old, chain", 0.6, False),
        ("Latency / old, one alone", 0.5, True),
    ]
    assert {check.met for check in comparison.checks_of(race, loads, {"old": {}})} == {None}

    results = {"compare-redis": Result(race.figures()), "idle": Result({"Idle": {"MiB": 1}})}
    svg = ElementTree.fromstring(comparison_chart.as_svg(comparison_chart.figures_of(results), ""))
    widths = [float(box.get("width")) for box in svg.findall("{*}rect")[3:]]
    assert ratios(widths[::2], widths[1::2]) == [2, 0.6, 0.5]


async def test_every_user_runs_at_once_and_a_wrong_output_ends_the_batch():
    together = asyncio.Barrier(3)

    async def right(shape, number):
        await together.wait()
        return OUTPUTS[shape](number)

    async def wrong(shape, number):
        return number

    assert (await batch(right, "fan-out", users=3, seconds=0))["workflows"] == 3
    with pytest.raises(RuntimeError, match="gave 0 for the input 0"):
        await batch(wrong, "chain", users=1, seconds=0)


def test_a_row_that_fails_is_reported_with_its_logs_and_leaves_nothing(tmp_path, capsys):
    def row(bench):
        (bench.directory() / "server.log").write_text("no space left")
        raise ExceptionGroup("tasks", [TimeoutError("too slow")])

    options = Namespace(rounds=1, users=1, scale=1, profile=None, directory=tmp_path)
    assert measure(row, options).failure == "TimeoutError: too slow"
    assert "no space left" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []
