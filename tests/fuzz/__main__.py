"""Fuzzes a real sidecar: `python -m tests.fuzz [FIRST [COUNT]] [-- SIDECAR_FLAG...]`."""

import argparse
import io
import sys
from collections import Counter
from contextlib import closing, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.fuzz.run import deployed, fuzz
from tests.support.deployment import LAYOUTS, SERVERS


def main():
    own, flags = sys.argv[1:], []
    if "--" in own:
        own, flags = own[: own.index("--")], own[own.index("--") + 1 :]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int, nargs="?", default=0)
    parser.add_argument("count", type=int, nargs="?", default=1)
    parser.add_argument("--layout", choices=list(LAYOUTS), default="fast")
    arguments, counts, failed, out = parser.parse_args(own), Counter(), 0, sys.stdout
    with (
        TemporaryDirectory() as directory,
        redirect_stdout(io.StringIO()),  # A sidecar's whole log is printed when it ends.
        closing(SERVERS),
        deployed(Path(directory, "fuzz"), arguments.layout, flags) as deployment,
    ):
        Path(directory).chmod(0o755)
        for seed in range(arguments.first, arguments.first + arguments.count):
            report = fuzz(deployment, seed)
            counts += report.counts
            if report.findings:
                failed += 1
                print(f"seed {seed}:", *report.findings[:5], sep="\n    ", file=out, flush=True)
    print(*(f"{count} {what}" for what, count in counts.most_common()), sep=", ")
    print(f"{arguments.count - failed} passed, {failed} failed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
