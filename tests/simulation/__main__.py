"""Runs many seeds: `python -m tests.simulation [FIRST [COUNT]]`. One seed replays exactly."""

import argparse
import sys
from multiprocessing import Pool

from tests.simulation.scenario import simulate


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int, nargs="?", default=0)
    parser.add_argument("count", type=int, nargs="?", default=1)
    parser.add_argument("--traces", action="store_true", help="print a checksum of each run")
    arguments = parser.parse_args()
    seeds = range(arguments.first, arguments.first + arguments.count)
    failed = commits = 0
    with Pool(maxtasksperchild=50) as pool:
        for seed, report in zip(seeds, pool.imap(simulate, seeds), strict=True):
            commits += report.commits
            if arguments.traces:
                print(f"seed {seed}: trace {report.trace}", flush=True)
            if report.violations:
                failed += 1
                print(f"seed {seed}: {report.shape}", *report.violations[:5], sep="\n    ")
                print(f"    replay: python -m tests.simulation {seed}", flush=True)
    print(f"{commits} commits checked\n{len(seeds) - failed} passed, {failed} failed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
