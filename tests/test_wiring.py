"""How the sidecar is put together, where import-linter and ruff cannot see it."""

import ast
from pathlib import Path

import pytest

from perdure_sidecar.runtime import engine

SIDECAR = Path(engine.__file__).parents[1]
BUILDERS = ["runtime/engine.py", "cluster/replica.py", "joining.py", "process.py"]
STATE = {"settings", "shards", "trusted", "unloaded_backlog", "cut_off"}
"""The values that a builder may change on the parts that it has built."""


def nodes(paths, kind):
    for path in paths:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, kind):
                yield f"{path.relative_to(SIDECAR)}:{node.lineno}", node


def modules(*packages):
    return [path for package in packages for path in (SIDECAR / package).rglob("*.py")]


def test_no_builder_sets_a_collaborator_on_a_part():
    assert not [
        f"{where}: {ast.unparse(node)}"
        for where, node in nodes([SIDECAR / name for name in BUILDERS], ast.Attribute)
        if isinstance(node.ctx, ast.Store)
        and ast.unparse(node.value) != "self"
        and node.attr not in STATE
    ]


def test_no_class_declares_an_attribute_that_somebody_else_has_to_set():
    assert not [
        f"{where}: {ast.unparse(line)}"
        for where, node in nodes(modules("runtime", "cluster"), ast.ClassDef)
        if not (node.decorator_list or node.bases)
        for line in node.body
        if isinstance(line, ast.AnnAssign)
    ]


@pytest.mark.parametrize("package", ["api", "cluster"])
def test_the_engine_is_reached_only_through_its_public_methods(package):
    used = {
        node.attr
        for _, node in nodes(modules(package), ast.Attribute)
        if ast.unparse(node.value).endswith("engine") and node.attr not in ("done", "result")
    }

    assert used
    assert used <= {name for name in vars(engine.Engine) if not name.startswith("_")}
