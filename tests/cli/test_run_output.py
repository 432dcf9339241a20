"""The copying of a run file's output."""

import os

import pytest

from perdure_cli.run.output import labelled_output
from perdure_cli.run.plan import AppPlan


@pytest.mark.parametrize("size", [1, 65_520, 65_521, 65_530, 65_535, 65_536, 131_060, 131_070])
def test_an_unfinished_line_of_any_length_is_copied_and_the_copying_ends(capsysbinary, size):
    with labelled_output(AppPlan(flags={"app-id": ["a"]}, command=[]), "app") as descriptor:
        os.write(descriptor, b"x" * size)
    lines = capsysbinary.readouterr().out.splitlines()
    assert b"".join(line.removeprefix(b"== APP - a == ") for line in lines) == b"x" * size
