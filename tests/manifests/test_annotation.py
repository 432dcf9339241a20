"""The annotation perdure.io/workflow, in files and as the Kubernetes API returns it."""

import json
import textwrap

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from perdure.manifests import ManifestError, delivered
from tests.manifests.test_validate import run

SPEC = """\
spec:
  workflow:
    maxConcurrentWorkflowInvocations: 1
    maxConcurrentActivityInvocations: 2
    stateRetentionPolicy: {completed: 1h}
    activityConcurrencyLimits: [{name: Mail, maxConcurrent: 3}]
"""
OVERLAY = """\
maxConcurrentActivityInvocations: "20"
stateRetentionPolicy:
  stalled: 2h
activityConcurrencyLimits: [{name: Ship, maxConcurrent: 4}]
"""


def manifest(overlay, name="perdure.io/workflow", style="|"):
    """The annotation is on line 6."""
    head = "apiVersion: dapr.io/v1alpha1\nkind: Configuration\nmetadata:\n  name: c\n"
    return f"{head}  annotations:\n    {name}: {style}\n{textwrap.indent(overlay, ' ' * 6)}\n{SPEC}"


def resource(overlay, **workflow):
    metadata = {"name": "c", "namespace": "shop", "annotations": {"perdure.io/workflow": overlay}}
    return {"kind": "Configuration", "metadata": metadata, "spec": {"workflow": workflow}}


@pytest.mark.parametrize(
    "text",
    [
        manifest(OVERLAY),
        "\ufeff" + manifest(OVERLAY).replace("\n", "\r\n"),
        manifest(OVERLAY.replace("stateRet", "---\nstateRet")),
        manifest("", style=json.dumps(OVERLAY.replace("\n", "\r\n"))),
    ],
    ids=["plain", "windows", "documents", "quoted"],
)
def test_mappings_merge_and_everything_else_is_replaced(files, text):
    flow = files.config_file(text.encode()).load().configuration.workflow
    assert (flow.max_concurrent_workflows, flow.max_concurrent_activities) == (1, 20)
    assert flow.retention == {"completed": 3600, "stalled": 7200}
    assert flow.activity_limits == {"Ship": 4}


def test_a_later_file_overrides_an_earlier_files_annotation(files):
    files.config_file(manifest(OVERLAY)).config("workflow: {maxConcurrentActivityInvocations: 7}")
    assert files.load().configuration.workflow.max_concurrent_activities == 7


def test_validate_shows_the_result_and_the_line_of_a_mistake(files):
    result = run(files.write("good.yaml", manifest(OVERLAY)))
    assert "activity limits: 20 per sidecar, 4 for Ship" in result.output

    result = run(files.write("bad.yaml", manifest("stateRetentionPolicy:\n  staled: 1h")))
    assert result.exit_code == 1
    assert result.stderr.replace(f"{files.root}/", "") == (
        "bad.yaml:6, annotation perdure.io/workflow:2: spec.workflow.stateRetentionPolicy.staled "
        "is not a known key. Did you mean stalled?\n"
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (manifest(OVERLAY, style=""), "must be text. Write | after its colon"),
        (manifest(OVERLAY, name="perdure.io/workflows"), "Did you mean perdure.io/workflow?"),
        (manifest("workflow: {historySize: {}}"), "only what goes under spec.workflow"),
        (manifest("a: [1"), "this is not valid YAML"),
        (manifest("- 1"), "spec.workflow must be a mapping"),
        (manifest("historySize: {warnRatio: 0.9, warnRatio: 0.7}"), "is already set"),
        (manifest("a: " + "b" * 40_000), "longer than 32,768 characters"),
        (manifest(f"a: [{'1,' * 2600}]"), "more than 2,500 values"),
    ],
    ids=lambda text: text[-30:],
)
def test_a_mistake_is_refused_with_a_remedy(files, text, message):
    refusal = files.config_file(text).refusal()
    assert refusal.startswith("config0.yaml:6")
    assert message in refusal


def test_an_empty_annotation_changes_nothing(files):
    files.config_file(manifest("# Nothing yet.")).config_file(manifest("", style='""'))
    assert files.load().configuration.workflow.max_concurrent_activities == 2


def test_a_sidecar_that_ignores_annotations_is_sent_the_same_settings():
    written = resource(OVERLAY, maxConcurrentWorkflowInvocations=1)
    sent = json.loads(json.dumps(delivered.overlaid(written)))
    expected = delivered.read_configuration(written).workflow
    assert (expected.max_concurrent_workflows, expected.max_concurrent_activities) == (1, 20)
    assert delivered.read_configuration(sent).workflow == expected
    del sent["metadata"]["annotations"]
    assert delivered.read_configuration(sent).workflow == expected


@settings(derandomize=True, deadline=None, max_examples=100)
@given(
    st.text(max_size=20) | st.lists(st.sampled_from([*OVERLAY.split(), *"\n[]{}*&-"])).map(" ".join)
)
def test_any_text_is_read_or_refused_in_printable_lines(overlay):
    try:
        lines = [str(delivered.read_configuration(resource(overlay)).workflow)]
    except ManifestError as error:
        lines = str(error).split("\n")
        assert all("annotation perdure.io/workflow" in line for line in lines)
    assert all(line.isprintable() for line in lines)
