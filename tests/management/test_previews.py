"""What the commands say before they act, and reruns by filter."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.waiting import eventually

pytestmark = pytest.mark.xdist_group("management")


def reruns(api, instance_id):
    return [each["id"] for each in api.get("instance", id=instance_id).body["reruns"]]


def test_a_rerun_from_the_failure_says_what_it_repeats_and_is_linked(cli, api, p):
    api.start("saga", p, "no stock", until="FAILED")
    assert "failed is activity 'refuse'" in cli("wf", "explain", p).stdout

    assert "give --from-failure" in cli("wf", "rerun", p, "--dry-run", status=1).stderr
    preview = cli("wf", "rerun", p, "--from-failure", "--dry-run")
    assert (preview.stdout, api.ids(idPrefix=p)) == ("", [p])
    assert preview.stderr.splitlines() == [
        "The rerun begins at activity refuse (event 2).",
        "It keeps the outcomes of: activity double (completed).",
        "If the code reaches them, it runs again: activity double (completed).",
        "If one of those undid an earlier step, as a refund undoes a charge, it stays undone.",
    ]
    copy = cli("wf", "rerun", p, "--from-failure").stdout.strip()

    assert eventually(lambda: reruns(api, p)) == [copy]
    assert f"Rerun as {copy}" in cli("wf", "explain", p).stdout
    assert f"Rerun of {p}, from its event 2" in cli("wf", "explain", copy).stdout
    assert "Skipped 1 (already rerun)" in cli("wf", "rerun", "--filter-id-prefix", p).stdout


def test_a_rerun_by_filter_makes_one_copy_however_often_it_runs(cli, api, p):
    for n in "12":
        api.start("saga", p + n, "no stock", until="FAILED")
    rerun = ("wf", "rerun", "--filter-id-prefix", p)
    assert cli(*rerun).stdout.startswith("Reran 0 workflows.\nSkipped 2 (may do a step twice")

    rerun += ("--include-risky",)
    first = cli(*rerun)
    assert "starts 2 new workflows, from: activity refuse (2)." in first.stderr
    assert "done twice: activity double (2).\nIf one of those undid" in first.stderr
    assert first.stdout == "Reran 2 workflows.\n"
    copies = [eventually(lambda n=n: reruns(api, p + n))[0] for n in "12"]
    for copy in copies:
        api.reaches(copy, "FAILED")
    api.post("purge", id=copies[0])

    second = cli(*rerun).stdout
    assert all(words in second for words in ("Reran 0", "2 (already rerun)", "1 (itself a rerun"))
    assert cli(*rerun, "--include-reruns").stdout.startswith("Reran 1 ")


def test_of_simultaneous_reruns_with_once_one_succeeds(api, p):
    api.start("saga", p, "no stock", until="FAILED")

    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda _: api.post("rerun", id=p, eventId=2, once=True), range(4)))

    codes = sorted(reply.body.get("errorCode", "") for reply in replies)
    assert codes == ["", *["ERR_ALREADY_RERUN"] * 3]
    assert len(api.ids(idPrefix=p)) == 2


def test_children_and_parents_are_counted_before_they_are_affected(cli, api, p):
    for n in "12":
        api.start("family", p + n)
        api.reaches(f"{p}{n}/c", "RUNNING")
    parents, children = (("--filter-id-prefix", p, "-w", name) for name in ("family", "wait"))
    four = "4 workflows: 2 selected, and 2 of their children."

    whole = cli("wf", "terminate", *parents, "--dry-run").stderr
    assert (four in whole, "will see" in whole) == (True, False)
    done = cli("wf", "terminate", *children, "-o", json.dumps("bad batch"))
    assert f"2 parents will see a child fail, and may fail too: {p}1, {p}2" in done.stderr
    for n in "12":
        error = api.reaches(p + n, "FAILED")["failure"]["message"]
        assert f"""'{p}{n}/c' was terminated: "bad batch\"""" in error

    assert four in cli("wf", "purge", *parents, "--dry-run").stderr
    assert "2 workflows." in cli("wf", "purge", *parents, "--dry-run", "--no-recursive").stderr


def test_explain_gives_the_generation_and_a_padded_event_name_is_flagged(cli, api, p):
    first = api.start("restless", p)["firstCreatedAt"]
    eventually(lambda: api.get("instance", id=p).body["generation"] > 1)
    warning = cli("wf", "raise-event", p, "go ").stderr
    api.post("terminate", id=p)

    last = api.get("instance", id=p).body
    assert last["firstCreatedAt"] == first < last["continuedAt"]
    assert f"Generation {last['generation']}: the one before" in cli("wf", "explain", p).stdout
    assert "'go ' has a space around it" in warning


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ([], "either IDs"),
        (["a", "-e", "1", "--from-failure"], "only one"),
        (["--all", "-e", "1"], "for one workflow"),
        (["-s", "COMPLETED"], "only failed workflows"),
    ],
)
def test_flags_of_a_rerun_that_do_not_go_together(cli, arguments, advice):
    assert advice in cli("wf", "rerun", *arguments, status=2).stderr
