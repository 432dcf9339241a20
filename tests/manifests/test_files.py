import contextlib
import copy
import tempfile
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from perdure.manifests import ManifestError, load_app
from perdure.manifests.offline import survey

BOTH = """\
apiVersion: dapr.io/v1alpha1
kind: Configuration
metadata:
  name: config
spec:
  features:
  - name: WorkflowsFastPath
    enabled: true
  workflow:
    activityConcurrencyLimits:
    - name: Prüfung
      maxConcurrent: 5
---
apiVersion: dapr.io/v1alpha1
kind: Component
metadata:
  name: store
spec:
  type: state.sqlite
  metadata:
  - name: connectionString
    value: bücher.db
  - name: actorStateStore
    value: true
"""
PARSED = list(yaml.safe_load_all(BOTH))

SAVED = {
    "bom": BOTH.encode("utf-8-sig"),
    "utf-16": BOTH.encode("utf-16"),
    "crlf": BOTH.replace("\n", "\r\n").encode(),
    "joined with boms": BOTH.replace("---\n", "---\n\ufeff").encode("utf-8-sig"),
    "empty documents": f"---\n# nothing\n---\n{BOTH}---\n".encode(),
    "quoted": yaml.safe_dump_all(PARSED, default_style='"').encode(),
    "list": yaml.safe_dump({"apiVersion": "v1", "kind": "List", "items": PARSED}).encode(),
    "repeated key": BOTH.replace("  name: store\n", "  name: store\n" * 2).encode(),
    "anchors": BOTH.replace("spec:\n  f", "x: &x {maxConcurrent: 5, name: b}\nspec:\n  f")
    .replace("maxConcurrent: 5\n", "<<: *x\n")
    .encode(),
}


@pytest.mark.parametrize("way", SAVED)
def test_files_read_the_same_however_they_were_saved(files, way):
    files.configs = [files.write("resources/both.yaml", SAVED[way])]
    app = files.load()
    assert app.configuration.enabled("WorkflowsFastPath")
    assert app.configuration.workflow.activity_limits == {"Prüfung": 5}
    assert app.state_store.metadata["connectionstring"] == "bücher.db"
    assert app.warnings == []


BOMB = "a0: &a0 [x]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12)
)
BAD = {
    ":4: YAML does not allow a tab": BOTH.replace("  name: config", "\tname: config").encode(),
    ":2: this line holds U+00A0": BOTH.replace("kind: ", "kind:\u00a0").encode(),
    ":11: this is not UTF-8": BOTH.encode("latin-1"),
    "control character U+0000": b"kind: \0",
    ":4: this is not valid YAML": BOTH.replace("name: config", 'name: "config').encode(),
    ":9: 'enabled' is already set on line 8": BOTH.replace(
        "enabled: true", "enabled: true\n    enabled: false"
    ).encode(),
    "larger than 1 MiB": b"#" * (2**20 + 1),
    "once aliases are expanded": BOMB.encode(),
    "an alias holds itself": b"a: &a {<<: *a}",
    "nested more than 40 deep": b"[" * 5000,
    "more than 1000 documents": b"--- a\n" * 1001,
}


@pytest.mark.parametrize("message", BAD)
def test_bad_files_get_a_cause(files, message):
    assert message in files.config_file(BAD[message]).refusal()


def test_paths_that_cannot_be_read(files):
    files.configs = [files.root / "missing.yaml", files.root]
    files.resources.rmdir()
    refusal = files.refusal()
    assert "missing.yaml: cannot be read (No such file or directory)" in refusal
    assert "resources: cannot be read" in refusal
    assert "(Is a directory). Name a file in it." in refusal


def test_a_mounted_config_map_is_read_once(files):
    (files.resources / "..2026_01_02").mkdir()
    files.write("resources/..2026_01_02/both.yaml", BOTH)
    (files.resources / "..data").symlink_to("..2026_01_02")
    (files.resources / "both.yaml").symlink_to("..data/both.yaml")
    (files.resources / ".#both.yaml").symlink_to("editor.lock")
    files.write("resources/README.md", "`not yaml")
    app = files.load()
    assert app.state_store.name == "store"
    [warning] = app.warnings
    assert "pass it to --config" in warning


def test_a_store_in_a_config_file_is_not_dropped(files):
    assert "--resources-path as well" in files.config_file(BOTH).refusal()


def test_an_empty_file_is_pointed_out(files):
    assert files.resource("").load().warnings == [
        f"{files.resources}/resource.yaml: the file is empty"
    ]


def places(data):
    if isinstance(data, dict | list):
        for key in data if isinstance(data, dict) else range(len(data)):
            yield data, key
            yield from places(data[key])


words = st.sampled_from(["name", "value", "spec", "kind", "scopes", "items", "List", "true", "<<"])
junk = st.recursive(
    st.none() | st.booleans() | st.floats() | st.text(max_size=5) | words,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(words, inner, max_size=2),
    max_leaves=4,
)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.integers(0, len(list(places(PARSED))) - 1), junk)
def test_any_shape_anywhere_loads_or_is_refused_printably(position, value):
    documents = copy.deepcopy(PARSED)
    holder, key = list(places(documents))[position]
    holder[key] = value
    with tempfile.TemporaryDirectory() as directory:
        file = Path(directory, "both.yaml")
        file.write_text(yaml.safe_dump_all(documents))
        with contextlib.suppress(ManifestError):
            survey([file], {})
        try:
            app = load_app([file], [file], app_id="a", namespace="n", environ={})
            lines = [*app.notes, *app.warnings, *app.daprd_only]
        except ManifestError as error:
            lines = str(error).split("\n")
        assert all(line.isprintable() for line in lines)
