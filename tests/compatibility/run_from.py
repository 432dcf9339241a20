"""Runs the `perdure` command of a source tree. Usage: run_from.py TREE ARGUMENT...

Before it does, it prints the tree that Python really imports each package from.
"""

import runpy
import sys
from importlib import import_module
from pathlib import Path

PACKAGES = {
    "common": "perdure",
    "cli": "perdure_cli",
    "sidecar": "perdure_sidecar",
    "scheduler": "perdure_scheduler",
    "operator": "perdure_operator",
}


def prefer(tree):
    sys.path[:0] = [str(tree / directory) for directory in PACKAGES]
    found = {str(Path(import_module(name).__file__).parents[2]) for name in PACKAGES.values()}
    print("imported from", *sorted(found), file=sys.stderr, flush=True)


if __name__ == "__main__":
    prefer(Path(sys.argv.pop(1)))
    runpy.run_module("perdure_cli", run_name="__main__")
