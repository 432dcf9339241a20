"""The rows in which contenders take turns under the same closed-loop load."""

from collections import defaultdict
from statistics import median

from benchmarks import contenders, installs
from benchmarks.results import Bar, Check, Result, medians, ratios, turns

SHAPES = ("chain", "fan-out")
ALONE = "one alone"
RATE, CPU, LATENCY = "workflows a second", "server CPU ms each", "median ms"
SIDECAR_CPU = "sidecar CPU ms each"
CEILING, FAST = "Ceiling", "Fast path"
BATCH_SECONDS, ALONE_SECONDS, WARM_UP_SECONDS = 3, 1, 0.25


class Race:
    """All entrants stay up throughout, and one is loaded at a time."""

    def __init__(self, bench, entrants, loads=SHAPES):
        self._names = list(entrants)
        self._rounds = defaultdict(list)
        batches = {shape: (shape, bench.users, BATCH_SECONDS * bench.scale) for shape in SHAPES}
        batches[ALONE] = ("chain", 1, ALONE_SECONDS * bench.scale)
        for shape in dict.fromkeys(batches[load][0] for load in loads):
            for entrant in entrants.values():
                entrant.measure(shape, bench.users, WARM_UP_SECONDS)
        for load in loads:
            for name in self._names:
                self._rounds[name, load] = []
            for name in turns(entrants, bench.rounds):
                self._rounds[name, load].append(entrants[name].measure(*batches[load]))

    def samples(self, name, load, column):
        return [figures[column] for figures in self._rounds[name, load]]

    def ratios(self, name, other, load, column=RATE):
        return ratios(self.samples(name, load, column), self.samples(other, load, column))

    def checks(self, title, name, other, relation, bound, column=RATE, loads=SHAPES):
        return [
            Check(f"{title}, {load}", self.ratios(name, other, load, column), relation, bound)
            for load in loads
        ]

    def figures(self):
        return {f"{name}, {load}": medians(each) for (name, load), each in self._rounds.items()}

    def result(self, *checks):
        """For a race whose first entrant is the ceiling."""
        ceiling, *others = self._names
        bars = [
            Bar(
                name,
                shape,
                median(self.samples(name, shape, RATE)),
                median(self.ratios(name, ceiling, shape)),
            )
            for name in others
            for shape in SHAPES
        ]
        return Result(self.figures(), [check for group in checks for check in group], bars)


def sqlite(bench):
    """The fast path on SQLite, through the Python SDK"""
    entrants = {CEILING: contenders.ceiling(bench), FAST: contenders.on_sqlite(bench)}
    race = Race(bench, entrants, (*SHAPES, ALONE))
    return race.result(
        race.checks("Throughput / ceiling", FAST, CEILING, "at least", 0.9),
        race.checks("Sidecar CPU / ceiling", FAST, CEILING, "at most", 1.5, CPU),
        race.checks("Latency / ceiling", FAST, CEILING, "at most", 1.5, LATENCY, [ALONE]),
    )


def go(bench):
    """The fast path on SQLite, through the Go SDK"""
    sdk, name = [installs.go_driver()], "Fast path (Go SDK)"
    entrants = {CEILING: contenders.ceiling(bench, sdk), name: contenders.on_sqlite(bench, sdk)}
    race = Race(bench, entrants, (*SHAPES, ALONE))
    return race.result(race.checks("Throughput / ceiling", name, CEILING, "at least", 0.6))


def default(bench):
    """The default path on SQLite"""
    name = "Default path"
    entrants = {
        CEILING: contenders.ceiling(bench),
        FAST: contenders.on_sqlite(bench),
        name: contenders.on_sqlite(bench, fast_path=False),
    }
    race = Race(bench, entrants, (*SHAPES, ALONE))
    return race.result(race.checks("Throughput / fast path", name, FAST, "at least", 0.5))


def signing(bench):
    """The fast path on SQLite, with history signing and without"""
    name = "Signing"
    race = Race(bench, {FAST: contenders.on_sqlite(bench), name: contenders.signing(bench)})
    checks = race.checks("Throughput with signing / without", name, FAST, "at least", 0.75)
    # The Python SDK is the bottleneck here. This is the same target for an app that is not.
    checks += race.checks("Sidecar CPU with signing / without", name, FAST, "at most", 1.33, CPU)
    return Result(race.figures(), checks)


def cluster(bench):
    """The fast path in a cluster: one sidecar, PostgreSQL, etcd and a scheduler"""
    free, limited = "Cluster", "Cluster with limits"
    entrants = {
        CEILING: contenders.ceiling(bench),
        free: contenders.in_cluster(bench),
        limited: contenders.in_cluster(bench, limited=True),
    }
    race = Race(bench, entrants)
    return race.result(
        race.checks("Throughput / ceiling", free, CEILING, "at least", 0.7),
        race.checks("All servers' CPU / ceiling", free, CEILING, "at most", 2.5, CPU),
        race.checks("Throughput with limits / without", limited, free, "at least", 0.8),
    )


def peers(bench):
    """DBOS on SQLite, and Temporal's dev server on a file"""
    dbos, temporal = "DBOS", "Temporal dev server"
    entrants = {
        CEILING: contenders.ceiling(bench),
        FAST: contenders.on_sqlite(bench),
        dbos: contenders.dbos(bench),
        temporal: contenders.temporal(bench),
    }
    race = Race(bench, entrants)
    return race.result(
        race.checks("Fast path / DBOS", FAST, dbos, "over", 1),
        race.checks("Fast path / Temporal", FAST, temporal, "at least", 5),
    )
