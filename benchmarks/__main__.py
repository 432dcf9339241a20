"""Measures Perdure against its targets and its peers. benchmarks/README.md gives the method.

The exit status is 1 if a row could not be measured. A missed target is only reported.
"""

import argparse
import json
import math
import os
import platform
import signal
import sys
import time
from pathlib import Path

from rich.console import Console

from benchmarks import chart, report
from benchmarks.bench import ROOT, measure
from benchmarks.rows import ROWS, UNPROFILED


def positive(kind):
    def number(text):
        if not 0 < kind(text) < math.inf:
            raise argparse.ArgumentTypeError("must be more than 0")
        return kind(text)

    return number


def parse_options():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=ROWS, default=ROWS, metavar="ROW", help=", ".join(ROWS))
    add("--rounds", type=positive(int), default=3, help="default: 3")
    add("--scale", type=positive(float), default=1, help="multiplies every size and duration")
    add("--users", type=positive(int), default=50, help="workflows at a time (default: 50)")
    add("--json", type=Path, metavar="FILE", help="write the results, again after each row")
    add(
        "--svg",
        type=Path,
        nargs="?",
        const=ROOT / "docs" / "images" / "benchmark.svg",
        metavar="FILE",
        help="write the chart (default: docs/images/benchmark.svg)",
    )
    add(
        "--profile",
        type=Path,
        metavar="FILE",
        help="run one row's sidecars under cProfile, into FILE, FILE.2 and so on",
    )
    add(
        "--directory",
        type=Path,
        default=Path(".perdure"),
        help="where the databases go; a RAM disk, as /tmp often is, would flatter them",
    )
    options = parser.parse_args()
    if options.profile and (len(options.only) > 1 or options.only[0] in UNPROFILED):
        parser.error(f"--profile needs --only with one row, and not {', '.join(UNPROFILED)}")
    options.directory.mkdir(parents=True, exist_ok=True)
    for path in filter(None, (options.json, options.svg, options.profile)):
        path.parent.mkdir(parents=True, exist_ok=True)
    return options


def main():
    options, results = parse_options(), {}
    console = Console(width=None if sys.stdout.isatty() else 110, highlight=False)
    setting = (
        f"{os.cpu_count()} cores, Python {platform.python_version()}, {options.users} at a time, "
        f"median of {options.rounds} rounds, scale {options.scale:g}"
    )
    console.print(setting)
    if options.scale < 1 or options.profile:
        console.print("[yellow]Scaled down or profiled, a run says nothing about the targets.")

    for name in dict.fromkeys(options.only):
        console.print(f"\n[bold]{name}[/]: {ROWS[name].__doc__}")
        began = time.monotonic()
        result = results[name] = measure(ROWS[name], options)
        if result.figures:
            console.print(report.figures_table(result.figures))
        console.print(report.targets_table({name: result}))
        console.print(f"[dim]{name} took {time.monotonic() - began:.0f} s")
        if options.json:
            rows = {row: report.as_json(each) for row, each in results.items()}
            document = {"version": 1, "setting": setting, "rows": rows}
            options.json.write_text(json.dumps(document, indent=2) + "\n")

    if len(results) > 1:
        console.print("\n[bold]All targets", report.targets_table(results))
    if bars := chart.bars_of(results):
        console.print(f"\n{chart.as_text(bars)}", soft_wrap=True)
        if options.svg:
            options.svg.write_text(chart.as_svg(bars, setting))
    elif options.svg:
        console.print("No chart was written, since no row measured throughput.")
    return any(result.failure for result in results.values())


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        sys.exit(int(main()))
    except KeyboardInterrupt:
        sys.exit(130)
