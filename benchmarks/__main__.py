"""Runs the same load against the ceiling, the fast path and the default path.

Every run has a new sidecar, a new database and a new app. The three take turns within each round,
in an order that rotates, so that a noisy neighbour hurts them alike. Ratios are taken within a
round, and every figure is the median over the rounds.
"""

import argparse
import json
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median

from rich import box
from rich.console import Console
from rich.table import Table

from tests.support.servers import HOST, free_port
from tests.support.sidecar import Sidecar, clean_environment
from tests.support.waiting import eventually

ROOT = Path(__file__).parents[1]
SHAPES = {"chain": "Chain of 5 activities", "fan-out": "Fan-out of 10 activities"}


@contextmanager
def ceiling(directory):
    """Like `perdure`, yields its port, its process id and a way to count its commits."""
    port = free_port()
    with subprocess.Popen([sys.executable, "-m", "benchmarks.ceiling", str(port)], cwd=ROOT) as run:
        try:
            eventually(partial(listening, port))
            yield port, run.pid, lambda: 0
        finally:
            run.kill()


@contextmanager
def perdure(directory, *, fast_path):
    sidecar = Sidecar(directory, fast_path=fast_path)
    try:
        sidecar.start()
        yield sidecar.grpc_port, sidecar.pid, lambda: sidecar.metric("state_commit_count")
    finally:
        sidecar.kill()


TARGETS = {
    "ceiling": ceiling,
    "fast path": partial(perdure, fast_path=True),
    "default path": partial(perdure, fast_path=False),
}


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


def measure(target, shape, options):
    with (
        tempfile.TemporaryDirectory(prefix="benchmark-", dir=options.directory) as directory,
        TARGETS[target](directory) as (port, pid, commits),
    ):
        arguments = map(str, (port, pid, shape, options.workflows, options.users))
        command = [sys.executable, "-m", "benchmarks.load", *arguments]
        figures = json.loads(subprocess.check_output(command, cwd=ROOT, env=clean_environment()))
        return figures | {"commits": commits() / figures["workflows_run"]}


def run_round(number, shape, options):
    names, figures = list(TARGETS), {}
    shift = number % len(names)
    for target in names[shift:] + names[:shift]:
        figures[target] = measure(target, shape, options)
        rate = figures[target]["per_second"]
        print(f"round {number + 1}, {shape}, {target}: {rate:.1f}/s", file=sys.stderr)
    for run in figures.values():
        run["of_ceiling"] = run["per_second"] / figures["ceiling"]["per_second"]
    return figures


def table(shape, rounds, options):
    title = (
        f"{SHAPES[shape]}: {options.workflows} workflows, {options.users} at a time, "
        f"median of {len(rounds)} rounds"
    )
    columns = {
        "per_second": ("workflows\na second", ".1f"),
        "of_ceiling": ("of the\nceiling", ".2f"),
        "p50_ms": ("median\nms", ".1f"),
        "sidecar_cpu_ms": ("sidecar CPU\nms each", ".2f"),
        "app_cpu_ms": ("app CPU\nms each", ".2f"),
        "commits": ("commits\neach", ".1f"),
    }
    result = Table("", title=title, box=box.SIMPLE_HEAD, pad_edge=False)
    for heading, _ in columns.values():
        result.add_column(heading, justify="right")
    result.add_column("ratio, worst\nto best round", justify="right")
    for target in TARGETS:
        runs = [figures[target] for figures in rounds]
        cells = [format(median(run[key] for run in runs), f) for key, (_, f) in columns.items()]
        ratios = [run["of_ceiling"] for run in runs]
        result.add_row(target, *cells, f"{min(ratios):.2f} to {max(ratios):.2f}")
    return result


def positive(text):
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return number


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--rounds", type=positive, default=5)
    parser.add_argument("--workflows", type=positive, default=1000, help="in each run")
    parser.add_argument("--users", type=positive, default=50, help="workflows running at once")
    parser.add_argument("--shape", choices=SHAPES, action="append", help="default: both")
    parser.add_argument(
        "--directory",
        type=Path,
        default=Path(".perdure"),
        help="where the databases go; a RAM disk, as /tmp often is, would flatter them",
    )
    options = parser.parse_args()
    options.directory.mkdir(parents=True, exist_ok=True)
    for shape in options.shape or SHAPES:
        rounds = [run_round(number, shape, options) for number in range(options.rounds)]
        Console(width=100).print(table(shape, rounds, options))


if __name__ == "__main__":
    main()
