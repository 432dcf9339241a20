"""The commands and flags that `perdure --help` leads to, and the module `perdure.workflow`."""

import inspect
import io
import json
import re
import runpy
import subprocess
import sys
from contextlib import redirect_stdout, suppress
from pathlib import Path

from tests.compatibility.run_from import prefer
from tests.compatibility.trees import WORKING_TREE, tree_in

ALIASES = (("wf",), ("workflow", "ls"), ("reminders", "ls"))
"""The help does not list these."""


def observe(tree, _directory):
    """One process of its own asks for every page of help, since each start takes half a second."""
    command = [sys.executable, "-m", __name__, tree]
    done = subprocess.run(command, cwd=WORKING_TREE, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert tree_in(done.stderr) == tree
    return json.loads(done.stdout)


def _help(words):
    sys.argv[1:] = [*words, "--help"]
    with redirect_stdout(io.StringIO()) as text, suppress(SystemExit):
        runpy.run_module("perdure_cli", run_name="__main__")
    return text.getvalue()


def _entries(text, heading):
    """The entries under a heading. Each begins on a line that is indented by two spaces."""
    section = text.partition(f"\n{heading}:\n")[2].partition("\n\n")[0]
    return re.split(r"^  (?=\S)", section, flags=re.MULTILINE)[1:]


def _flags(text):
    for entry in _entries(text, "Options"):
        names = re.findall(r"(?<![\w-])--?[\w-]+", re.split(r"  |\n", entry)[0])
        yield from names
        if number := re.search(r"\[default:\s+(\d+)[];]", entry):
            yield f"{max(names, key=len)} defaults to {number[1]}"


def _commands(words, *, descend=True):
    if text := _help(words):
        yield " ".join(("perdure", *words)), list(_flags(text))
    for entry in _entries(text, "Commands") if descend else ():
        yield from _commands((*words, entry.split()[0]))


def _workflow_module():
    from perdure import workflow

    for name, value in vars(workflow).items():
        if inspect.isfunction(value) and not name.startswith("_"):
            parameters = enumerate(inspect.signature(value).parameters, 1)
            yield f"perdure.workflow.{name}", [f"parameter {n} is {each}" for n, each in parameters]
        elif name.isupper() and not name.startswith("_"):
            yield f"perdure.workflow.{name}", [repr(value)]


if __name__ == "__main__":
    prefer(Path(sys.argv[1]))
    found = dict(_commands(())) | dict(_workflow_module())
    for alias in ALIASES:
        found |= _commands(alias, descend=False)
    print(json.dumps(found))
