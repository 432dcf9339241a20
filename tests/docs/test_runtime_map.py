"""The map of the runtime agrees with the code that it describes."""

import re
import tomllib
from pathlib import Path

from perdure_sidecar.runtime.activities.state import TRANSITIONS

ROOT = Path(__file__).resolve().parents[2]
ROWS = [
    [cell.strip() for cell in line.strip("|").split("|")]
    for line in (ROOT / "docs/internals/runtime.md").read_text().splitlines()
    if line.startswith("|")
]


def test_the_layers_are_those_that_import_linter_holds():
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]
    [held] = [
        c for c in contracts["contracts"] if c.get("containers") == ["perdure_sidecar.runtime"]
    ]
    numbered = enumerate(reversed(held["layers"]), 1)
    layers = {name: number for number, layer in numbered for name in layer.split(" | ")}

    rows = (row for row in ROWS if row[0].isdigit())
    assert {n: int(row[0]) for row in rows for n in re.findall(r"`runtime/(\w+)", row[1])} == layers


def test_the_stages_of_an_activity_are_those_of_its_table():
    rows = (row for row in ROWS if re.fullmatch("`[A-Z]+`", row[0]))

    assert {row[0].strip("`"): re.findall("[A-Z]+", row[2]) for row in rows} == {
        stage.name: [following.name for following in allowed]
        for stage, allowed in TRANSITIONS.items()
    }
