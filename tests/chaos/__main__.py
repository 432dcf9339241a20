"""Kills, freezes and partitions a real cluster under load: `python -m tests.chaos --help`.

Three schedulers, three etcd members and PostgreSQL serve one app for each path, under mutual TLS.
The seed fixes the faults, their order and their lengths. Real processes add timing of their own.
"""

import argparse
import shutil
import sys
import tempfile
import time
from contextlib import ExitStack
from random import Random

from tests.chaos.audit import audit
from tests.chaos.load import Load
from tests.chaos.phases import PHASES
from tests.chaos.replicas import App, each
from tests.support.cluster import Cluster

PATHS = ["default", "fast"]
DETAILS_SHOWN = 10


class Run:
    def __init__(self, cluster, options):
        self.cluster, self.options = cluster, options
        self.apps = [App(cluster, path) for path in options.paths]
        self.loads = [Load(app, self.rng(f"load {app.path}"), options.rate) for app in self.apps]
        self.verdicts = []
        self._began = time.monotonic()

    def rng(self, purpose):
        """One for each purpose, so that leaving a phase out does not change the others."""
        return Random(f"{self.options.seed} {purpose}")

    def say(self, text):
        print(f"{time.monotonic() - self._began:6.1f}  {text}", flush=True)

    def check(self, app, text, passed, details=()):
        line = f"{'ok  ' if passed else 'MISS'}  {app.path if app else 'all':8}{text}"
        self.verdicts.append((bool(passed), line))
        self.say("\n          ".join([line, *details[:DETAILS_SHOWN]]))

    def figure(self, app, text, seconds, target):
        self.check(app, f"{text} in {seconds:.1f} s (target {target} s)", seconds <= target)

    def perform(self):
        with ExitStack() as ending:
            for app in self.apps:
                ending.callback(app.close)
            each(App.start, self.apps)
            with ExitStack() as loaded:
                for load in self.loads:
                    load.start()
                    loaded.callback(load.stop)
                for name in self.options.phases:
                    self.say(name)
                    PHASES[name](self)
            self.say("audit")
            for load in self.loads:
                load.drain()
                totals, problems = audit(load)
                text = f"{len(problems)} lost, doubled or unfinished among {totals}"
                self.check(load.app, text, not problems, problems)
            self._check_processes()

    def _check_processes(self):
        problems = [
            f"see the log in {process.directory}"
            for process in self.cluster.sidecars + self.cluster.schedulers
            if not process.running or "Traceback" in process.logs
        ]
        text = f"{len(problems)} processes ended by themselves or logged a traceback"
        self.check(None, text, not problems, problems)


def parse_options():
    parser = argparse.ArgumentParser(
        "python -m tests.chaos", formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--seed", type=int, default=0, help="chooses the faults and the load")
    add("--paths", nargs="+", choices=PATHS, default=PATHS, help="an app runs on each")
    add("--phases", nargs="+", choices=PHASES, default=list(PHASES), help="in this order")
    add("--rounds", type=int, default=8, help="of faults; eight use every kind once")
    add("--rate", type=float, default=1, help="workflows started each second in each app")
    add("--activity-seconds", type=int, default=60, help="for the phase new-replica")
    return parser.parse_args()


def main():
    options = parse_options()
    directory = tempfile.mkdtemp(prefix="perdure-chaos-")
    print(f"Seed {options.seed}. Logs are in {directory}, and are kept after a miss.", flush=True)
    with Cluster(directory, etcd_members=3, schedulers=3, tls=True, proxied=True) as cluster:
        run = Run(cluster, options)
        run.perform()
    print("", *(line for _, line in run.verdicts), sep="\n")
    if not all(passed for passed, _ in run.verdicts):
        return 1
    shutil.rmtree(directory)
    return 0


if __name__ == "__main__":
    sys.exit(main())
