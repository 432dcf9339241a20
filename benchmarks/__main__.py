"""Measures Perdure against its targets and its peers. benchmarks/README.md gives the method.

The exit status is 1 if a row could not be measured. A missed target is only reported.
"""

import argparse
import json
import math
import os
import platform
import signal
import subprocess
import sys
import time
from pathlib import Path

from rich.console import Console

from benchmarks import chart, comparison_chart, installs, isolation, report
from benchmarks.bench import ROOT, measure
from benchmarks.rows import ROWS, UNPROFILED, select
from benchmarks.rows.comparison import CELLS


def positive(kind):
    def number(text):
        if not 0 < kind(text) < math.inf:
            raise argparse.ArgumentTypeError("must be more than 0")
        return kind(text)

    return number


def commit(revision):
    command = ["git", "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}"]
    found = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if found.returncode:
        raise argparse.ArgumentTypeError(f"git knows no commit {revision!r}")
    return found.stdout.strip()


def parse_options():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add, names = parser.add_argument, [*ROWS, *CELLS]
    add("--only", nargs="+", choices=names, metavar="ROW", help=", ".join(names))
    add("--against", type=commit, metavar="REV", help="a git revision for the compare rows")
    add("--rounds", type=positive(int), help="default: 3, or 5 with --against or DAPRD")
    add("--scale", type=positive(float), default=1, help="multiplies every size and duration")
    add("--users", type=positive(int), default=50, help="workflows at a time (default: 50)")
    add("--json", type=Path, metavar="FILE", help="write the results, again after each row")
    add(
        "--svg",
        type=Path,
        nargs="?",
        const=ROOT / "docs" / "images",
        metavar="DIRECTORY",
        help="write the charts of what was measured (default: into docs/images)",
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
    options.daprd = Path(path).absolute() if (path := os.environ.get("DAPRD")) else None
    comparing = options.against or options.daprd
    options.only = options.only or ["compare", *([] if comparing else ROWS)]
    options.rounds = options.rounds or (5 if comparing else 3)
    options.rows = select(options.only)
    if not any(name in CELLS for name in options.only):
        options.daprd = None
        if options.against:
            parser.error("--against needs a compare row, or a cell such as sqlite-chain")
    for name in (options.daprd.name, "scheduler", "placement") if options.daprd else ():
        if not os.access(program := options.daprd.with_name(name), os.X_OK):
            parser.error(f"DAPRD needs the program {program}")
    if options.profile and (len(options.rows) > 1 or options.only[0] in UNPROFILED):
        parser.error(f"--profile needs --only with one row, and not {', '.join(UNPROFILED)}")
    files = filter(None, (options.json, options.profile))
    for directory in filter(None, (options.directory, options.svg, *(f.parent for f in files))):
        directory.mkdir(parents=True, exist_ok=True)
    return options


def main():
    options, results = parse_options(), {}
    if options.daprd and not isolation.is_isolated():
        installs.everything_for_comparisons()
        isolation.restart_isolated()
    console = Console(width=None if sys.stdout.isatty() else 110, highlight=False)
    setting = (
        f"{os.cpu_count()} cores, Python {platform.python_version()}, {options.users} at a time, "
        f"median of {options.rounds} rounds, scale {options.scale:g}"
    )
    console.print(setting)
    if options.scale < 1 or options.profile:
        console.print("[yellow]Scaled down or profiled, a run says nothing about the targets.")

    for name, row in options.rows.items():
        console.print(f"\n[bold]{name}[/]: {row.__doc__}")
        began = time.monotonic()
        result = results[name] = measure(row, options)
        if result.figures:
            console.print(report.figures_table(result.figures))
        if result.checks or result.failure:
            console.print(report.targets_table({name: result}))
        console.print(f"[dim]{name} took {time.monotonic() - began:.0f} s")
        if options.json:
            rows = {key: report.as_json(each) for key, each in results.items()}
            document = {"version": 1, "setting": setting, "rows": rows}
            options.json.write_text(json.dumps(document, indent=2) + "\n")

    if len(results) > 1:
        console.print("\n[bold]All targets", report.targets_table(results))
    charts = {}
    if bars := chart.bars_of(results):
        console.print(f"\n{chart.as_text(bars)}", soft_wrap=True)
        charts["benchmark.svg"] = chart.as_svg(bars, setting)
    if setups := comparison_chart.figures_of(results):
        charts["comparison.svg"] = comparison_chart.as_svg(setups, setting)
    if options.svg:
        for name, svg in charts.items():
            (options.svg / name).write_text(svg)
        console.print(f"Charts written: {', '.join(charts) or 'none'}")
    return any(result.failure for result in results.values())


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        sys.exit(int(main()))
    except KeyboardInterrupt:
        sys.exit(130)
