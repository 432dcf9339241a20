"""How long `perdure workflow export` and `perdure replay` take, with the Python SDK's worker."""

import subprocess
import sys
import time

from benchmarks.bench import ROOT
from benchmarks.results import Check, Result
from benchmarks.usage import children_cpu_seconds
from tests.replay import app
from tests.support.deployment import Deployment
from tests.support.hub import Hub
from tests.support.sdk import workers
from tests.support.sidecar import PERDURE, clean_environment


def replay(bench):
    """Exporting histories of five activities, and replaying them"""
    count, file = bench.scaled(1000), bench.directory() / "histories.jsonl"
    sidecar = bench.sidecar(fast_path=True).start()
    with workers(Deployment([sidecar]), app.register), Hub(sidecar.grpc_address) as hub:
        for instance in [hub.start("chain", 0) for _ in range(count)]:
            hub.output(instance)

    histories, exporting = _timed("workflow", "export", "--address", sidecar.http_url)
    file.write_text(histories)
    summary, replaying = _timed("replay", file, "--", sys.executable, app.__file__)
    if f"{count:,} passed." not in summary:
        raise RuntimeError(f"Not every history passed: {summary!r}")
    checks = [
        Check(f"Replaying {count:,} histories, in {unit}", [value], "under", 60)
        for unit, value in replaying.items()
    ]
    return Result({"export": exporting, "replay": replaying}, checks)


def _timed(*arguments):
    """The CPU time is that of the command and of the app that it starts."""
    began, cpu_before = time.perf_counter(), children_cpu_seconds()
    environment = clean_environment() | {"PYTHONPATH": str(ROOT)}
    output = subprocess.check_output([*PERDURE, *arguments], env=environment, text=True)
    took, cpu = time.perf_counter() - began, children_cpu_seconds() - cpu_before
    return output, {"seconds": took, "CPU seconds": cpu}
