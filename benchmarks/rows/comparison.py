"""The working tree beside another revision and beside daprd, through the Go SDK.

A row is one setup. A cell, such as `redis-chain`, is one of a row's loads.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from benchmarks import contenders, installs
from benchmarks.results import Result
from benchmarks.rows.throughput import ALONE, LATENCY, RATE, SHAPES, SIDECAR_CPU, Race
from tests.compatibility.trees import RELEASE, tree_at

PERDURE, DAPRD = "Perdure", "daprd"
LOADS = {"chain": "chain", "fan-out": "fan-out", "alone": ALONE}
"""By the ending of a cell's name."""
TITLES = {RATE: "Throughput", SIDECAR_CPU: "Sidecar CPU", LATENCY: "Latency"}

# Targets for the ratio to the first release, and to daprd.
FAST_PATH = {RATE: ("at least", 2), SIDECAR_CPU: ("at most", 0.5), LATENCY: ("at most", 0.6)}
DEFAULT_PATH = {RATE: ("at least", 1.5), LATENCY: ("at most", 0.6)}
BESIDE_DAPRD = {RATE: ("over", 1)}


@dataclass(frozen=True)
class Setup:
    title: str
    store: str
    fast_path: bool


SETUPS = {
    "sqlite": Setup("Fast path on SQLite", "sqlite", fast_path=True),
    "postgres": Setup("Fast path on PostgreSQL", "postgres", fast_path=True),
    "redis": Setup("Fast path on Redis", "redis", fast_path=True),
    "default": Setup("Default path on PostgreSQL", "postgres", fast_path=False),
}
ROWS = {f"compare-{name}": setup for name, setup in SETUPS.items()}
CELLS = {
    "compare": [(row, load) for row in ROWS for load in LOADS.values()],
    **{row: [(row, load) for load in LOADS.values()] for row in ROWS},
    **{
        f"{name}-{ending}": [(f"compare-{name}", load)]
        for name in SETUPS
        for ending, load in LOADS.items()
    },
}
"""The rows and loads that each name stands for."""


def rows_for(names):
    """Cells of one setup become one row, so that its servers start only once."""
    wanted = [cell for name in names for cell in CELLS[name]]
    rows = {}
    for name, _ in wanted:
        loads = [load for load in LOADS.values() if (name, load) in wanted]
        rows[name] = partial(compare, setup=ROWS[name], loads=loads)
        rows[name].__doc__ = f"{ROWS[name].title}, through the Go SDK"
    return rows


def compare(bench, setup, loads):
    where = (bench, [installs.go_driver()], setup.store, setup.fast_path)
    starts, targets = {PERDURE: partial(contenders.perdure, *where)}, {}
    if bench.against:
        name = bench.against[:7]
        starts[name] = partial(contenders.perdure, *where, tree_at(bench.against))
        own = FAST_PATH if setup.fast_path else DEFAULT_PATH
        targets[name] = own if bench.against == RELEASE else {}
    if bench.daprd and setup.store != "sqlite":  # There it refuses starts: the database is locked.
        starts[DAPRD], targets[DAPRD] = partial(contenders.daprd, *where), BESIDE_DAPRD
    with ThreadPoolExecutor() as threads:
        started = {name: threads.submit(start) for name, start in starts.items()}
    race = Race(bench, {name: each.result() for name, each in started.items()}, loads)
    return Result(race.figures(), checks_of(race, loads, targets))


def checks_of(race, loads, targets):
    """Every ratio to each other contender, with its target where `targets` has one."""
    return [
        check
        for other, its_targets in targets.items()
        for column, title in TITLES.items()
        for check in race.checks(
            *(f"{title} / {other}", PERDURE, other, *its_targets.get(column, (None, None))),
            column,
            [load for load in loads if (load in SHAPES) != (column == LATENCY)],
        )
    ]
