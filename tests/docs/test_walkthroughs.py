"""Follows the README's example and the tutorial as a reader would, and checks what they show.

A page's Python block is saved as `app.py`. In its `console` blocks, each line that starts with `$`
is typed into one Bash shell, and the lines under it are the expected output.
"""

import os
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from markdown_it import MarkdownIt

from tests.support.sidecar import clean_environment
from tests.support.waiting import eventually

ROOT = Path(__file__).parents[2]
END = "end of output, with status"
SAFE_TO_REPEAT = re.compile(r"cat |perdure workflow (list|history|explain)\b")
TIME_OR_SIZE = re.compile(r"\b(\d[\d.]*(ms|s|m|h| B))+\b")


class Shell:
    """One Bash process, which ends together with everything that it has started."""

    def __init__(self, directory):
        environment = clean_environment()
        environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{environment['PATH']}"
        # Commands find sidecars through this directory, so they do not see those of other tests.
        environment["XDG_RUNTIME_DIR"] = str(directory)
        environment["COLUMNS"] = "100"  # The pages show output as it wraps at this width.
        self._bash = psutil.Popen(
            ["bash"],
            cwd=directory,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def run(self, command):
        if command.startswith("perdure workflow") and not self.processes():
            pytest.fail("The sidecar has ended, so the command would try the default port.")
        print(f'{command}\necho "{END} $?"', file=self._bash.stdin, flush=True)
        output = ""
        while END not in output:
            line = self._bash.stdout.readline()
            assert line, f"The shell ended during: {command}"
            output += line
        output, _, status = output.partition(END)
        assert int(status) == 0, f"$ {command}\n{output}"
        return output

    def processes(self):
        return self._bash.children(recursive=True)

    def close(self):
        for process in [*self.processes(), self._bash]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._bash.communicate()


@pytest.fixture
def shell(tmp_path):
    shell = Shell(tmp_path)
    yield shell
    shell.close()
    for log in tmp_path.glob("*.log"):
        print(f"{log.name}:\n{log.read_text()}")  # pytest shows this if the test failed.


def blocks(page, language):
    tokens = MarkdownIt().parse((ROOT / page).read_text())
    return [token.content for token in tokens if token.info == language]


def comparable(output):
    """The output's lines, without the times, sizes and column widths that vary between runs."""
    return [" ".join(TIME_OR_SIZE.sub("N", line).split()) + "\n" for line in output.splitlines()]


def check(shell, command, shown):
    output = shell.run(command)
    pattern = "".join(r"(.*\n)*" if x == "...\n" else re.escape(x) for x in comparable(shown))
    matches = re.fullmatch(pattern, "".join(comparable(output)))
    assert matches, f"$ {command}\n{output}\nThe page shows:\n{shown}"
    return True


@pytest.mark.parametrize("page", ["README.md", "docs/getting-started/tutorial.md"])
def test_the_commands_print_what_the_page_shows(page, shell, tmp_path):
    (code,) = blocks(page, "python")
    (tmp_path / "app.py").write_text(code)
    steps = re.findall(r"^\$ (.*)\n((?:[^$\n].*\n|\n)*)", "".join(blocks(page, "console")), re.M)
    assert steps

    for command, shown in steps:
        if SAFE_TO_REPEAT.match(command):
            eventually(lambda command=command, shown=shown: check(shell, command, shown))
        else:
            check(shell, command, shown)

    assert shell.processes() == []
