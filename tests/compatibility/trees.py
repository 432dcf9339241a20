"""The two source trees that these tests run: the first release, and the working tree.

Both run on the libraries of the current virtual environment.
"""

import compileall
import re
import shutil
import subprocess
import sys
from pathlib import Path

from tests.compatibility import run_from
from tests.support.server_install import cache_directory, locked

RELEASE = "c8f8cdb97d325c29b2c49d26500a64328292d73f"
WORKING_TREE = Path(__file__).resolve().parents[2]


def released_tree():
    return tree_at(RELEASE)


def tree_at(commit):
    """Unpacks a commit from git's history, once for each machine and user."""
    root = cache_directory().resolve()
    tree = root / f"perdure-{commit[:12]}"
    root.mkdir(parents=True, exist_ok=True)
    with locked(root / f"{tree.name}.lock"):
        if not (tree / ".complete").exists():
            archive = _archive(commit)
            shutil.rmtree(tree, ignore_errors=True)
            tree.mkdir()
            subprocess.run(["tar", "-x", "-C", tree], input=archive, check=True)
            compileall.compile_dir(tree, quiet=1)
            (tree / ".complete").touch()
    return tree


def _archive(commit):
    command = ["git", "archive", commit, *run_from.PACKAGES, "charts", "crds"]
    done = subprocess.run(command, cwd=WORKING_TREE, capture_output=True)
    if done.returncode:
        raise RuntimeError(
            f"This runs the commit {commit[:7]}, which git cannot find in {WORKING_TREE} "
            f"({done.stderr.decode().strip()}). Run it in a full clone. In a shallow one, run "
            "`git fetch --unshallow`; on GitHub, give actions/checkout `fetch-depth: 0`."
        )
    return done.stdout


def program_of(tree):
    """The command line that stands for `perdure`."""
    return sys.executable, run_from.__file__, str(tree)


def tree_of(process):
    """Where a process imported its code from at its last start."""
    return tree_in(process.logs)


def tree_in(output):
    return Path(re.findall(r"^imported from (.*)$", output, re.MULTILINE)[-1])
