"""What a WorkflowAccessPolicy allows."""

import fnmatch
import re
from itertools import combinations
from typing import get_args

import pytest
from hypothesis import given, settings
from hypothesis import strategies as some

from perdure.manifests.schema.access_policy import Operation
from perdure.name_globs import compile_glob
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.cluster.forwarding import OPEN_TO_OTHER_APPS
from perdure_sidecar.core import access as rules
from perdure_sidecar.core.access import NOT_ALLOWED, REQUIRES_UNMET, Request
from tests.support.access import access, may, may_call

quick = settings(max_examples=60, derandomize=True, deadline=None)
CHARGE = Request("orders", "activity", "schedule", "charge")


@pytest.mark.parametrize(
    ("glob", "matching", "others"),
    [
        ("ship", ["ship"], ["Ship", "shipping", "ship\n", ""]),
        ("*", ["", "a.b", "two\nlines"], ["a/b"]),
        ("a*/?", ["a/é", "abc/d"], ["a/b/c", "a//"]),
        ("v[1-3x]", ["v2", "vx"], ["v4", "v-"]),
        ("a[^b]c", ["axc", "a/c"], ["abc"]),
        ("[!a]", ["!", "a"], ["b"]),
        (r"\*[\]\-]].", ["*]].", "*-]."], ["a]].", "*]]x"]),
        ("[z-a]", [], ["m", "z"]),
        ("[^z-a]", ["m"], [""]),
        ("*a" * 100 + "b", ["a" * 500 + "b"], ["a" * 1000]),
    ],
)
def test_globs_are_read_as_dapr_reads_them(glob, matching, others):
    assert [name for name in (*matching, *others) if compile_glob(glob).fullmatch(name)] == matching


@pytest.mark.parametrize(
    "glob", ["[", "a[b", "[]", "[^]", "[]a]", "[a-]", "[-a]", "[a-b-c]", "a\\"]
)
def test_a_malformed_glob_is_refused(glob):
    with pytest.raises(ValueError, match="malformed"):
        compile_glob(glob)


@quick
@given(some.text("ab*?/", max_size=7), some.lists(some.text("ab/", max_size=6), max_size=20))
def test_wildcards_match_within_each_part_between_slashes(glob, names):
    for name in (*names, re.sub(r"[*?]", "a", glob)):
        parts, patterns = name.split("/"), glob.split("/")
        expected = len(parts) == len(patterns) and all(map(fnmatch.fnmatchcase, parts, patterns))
        assert bool(compile_glob(glob).fullmatch(name)) == expected


def test_every_command_of_another_app_needs_an_operation_or_concerns_accepted_work():
    assert {*rules.OPERATIONS, *rules.REPLIES, *rules.REPAIRS} == set(OPEN_TO_OTHER_APPS)
    assert set(rules.OPERATIONS.values()) == set(get_args(Operation))


def test_an_entry_allows_only_its_callers_type_and_operations():
    policies = access(may_call("ch*"), may("get", "ship", caller="audit"))
    assert policies.why_denied(CHARGE) == ""
    assert policies.why_denied(Request("audit", "workflow", "get", "ship")) == ""
    for other in ({"caller": "audit"}, {"type": "workflow"}, {"name": "refund"}):
        assert policies.why_denied(CHARGE._replace(**other)) == NOT_ALLOWED
    assert policies.why_denied(Request("audit", "workflow", "purge", "ship")) == NOT_ALLOWED
    assert access().why_denied(CHARGE) == NOT_ALLOWED


def history(app_id, *steps):
    """A step is "TYPE NAME", or "failed NAME" for an activity. A completion brings its start."""
    events = []
    for number, (what, name) in enumerate(step.split() for step in steps):
        ended = {"taskScheduledId": number}
        bodies = {
            "activity.started": [{"taskScheduled": {"name": name}}],
            "activity.completed": [{"taskScheduled": {"name": name}}, {"taskCompleted": ended}],
            "failed": [{"taskScheduled": {"name": name}}, {"taskFailed": ended}],
            "workflow.completed": [
                {"childWorkflowInstanceCreated": {"name": name}},
                {"childWorkflowInstanceCompleted": ended},
            ],
            "event.raised": [{"eventRaised": {"name": name}}],
        }[what]
        events += [pb.HistoryEvent(eventId=number, **body).SerializeToString() for body in bodies]
    return pb.PropagatedHistoryChunk(appId=app_id, rawEvents=events)


@pytest.mark.parametrize(
    ("required", "met"),
    [
        (["activity.completed check front", "event.raised yes orders"], True),
        (["workflow.started audit orders", "workflow.completed audit orders"], True),
        (["activity.started scan front"], True),
        (["activity.completed scan front"], False),
        (["activity.completed check orders"], False),
        (["activity.completed audit orders"], False),
        (["activity.completed ch* front"], False),
        (["event.raised yes orders", "activity.completed check front"], False),
        (["event.raised yes orders"] * 2, False),
    ],
)
def test_required_events_count_in_order_and_in_their_own_apps_history(required, met):
    chunks = [
        history("front", "failed scan", "activity.completed check"),
        history("orders", "workflow.completed audit", "event.raised yes"),
    ]
    policies = access(may_call("charge", requires=required))
    assert policies.why_denied(CHARGE, chunks) == ("" if met else REQUIRES_UNMET)
    assert policies.why_denied(CHARGE) == REQUIRES_UNMET


_names = some.lists(some.sampled_from("abc"), max_size=5)


@quick
@given(_names, some.lists(_names.filter(bool), max_size=3))
def test_entries_are_alternatives_and_each_is_a_subsequence(raised, alternatives):
    entries = [[f"event.raised {name} orders" for name in each] for each in alternatives]
    policies = access(*(may_call("charge", requires=each) for each in entries))
    chunk = history("orders", *(f"event.raised {name}" for name in raised))
    expected = any(tuple(each) in combinations(raised, len(each)) for each in alternatives)
    assert (policies.why_denied(CHARGE, [chunk]) == "") == expected
