"""The sidecar's peak memory under large payloads, on SQLite and with the stock Python SDK.

The exit status is 1 if a scenario went wrong. A missed target is only reported.
"""

import argparse
import sys
import time
from pathlib import Path

from rich.console import Console

from benchmarks import report
from benchmarks.bench import measure
from benchmarks.results import Check, Result
from benchmarks.usage import peak_mib
from tests.offload import scenarios
from tests.offload.lab import offloading

MOST_MIB = 500
CALLS = 100


def agent(sidecar):
    scenarios.agent_finishes(sidecar, CALLS)


def oversized_under_a_raised_limit(sidecar):
    instance_id = scenarios.gathered(sidecar)
    scenarios.unreceivable_stalls_alone(sidecar, instance_id)
    scenarios.oversized_finishes(sidecar, instance_id)


SCENARIOS = {
    "agent": (agent, offloading()),
    "oversized": (scenarios.oversized_stalls_alone, {}),
    "raised-limit": (oversized_under_a_raised_limit, {"flags": scenarios.RAISED_LIMIT}),
}


def row(scenario, settings, fast_path):
    def run(bench):
        sidecar = bench.sidecar(fast_path=fast_path, **settings).start()
        scenario(sidecar)
        return Result(checks=[Check("peak RSS, MiB", [peak_mib(sidecar.pid)], "under", MOST_MIB)])

    return run


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.payloads", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=SCENARIOS, default=SCENARIOS)
    add("--default-path", action="store_true", help="leave WorkflowsFastPath off")
    add("--directory", type=Path, default=Path(".perdure"), help="where the databases go")
    parser.set_defaults(rounds=1, users=1, scale=1, profile=None)
    options, results = parser.parse_args(), {}
    options.directory.mkdir(parents=True, exist_ok=True)
    console = Console(width=None if sys.stdout.isatty() else 110, highlight=False)
    for name in options.only:
        began = time.perf_counter()
        results[name] = measure(row(*SCENARIOS[name], not options.default_path), options)
        console.print(f"{name} took {time.perf_counter() - began:.0f} s")
    console.print(report.targets_table(results))
    return any(result.failure for result in results.values())


if __name__ == "__main__":
    sys.exit(main())
