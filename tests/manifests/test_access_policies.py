"""WorkflowAccessPolicies in files: a mistake is refused, and never leaves the app open."""

import asyncio
import json
from types import SimpleNamespace

import pytest
import yaml
from typer.testing import CliRunner

from perdure.manifests import ManifestError
from perdure_cli.main import app
from perdure_cli.run.cluster import form_cluster
from perdure_cli.run.plan import AppPlan
from perdure_sidecar.access_policies import AccessPolicies, PolicyFileWatch
from perdure_sidecar.components import ComponentFiles, ComponentWatch
from perdure_sidecar.core.access import Request
from perdure_sidecar.options import BadOption
from tests.simulation import loop
from tests.support.access import may, may_call, policy
from tests.support.cluster import state_store

GOOD = yaml.safe_dump(policy(may_call("charge"), scopes=["orders"]))


def names(files):
    found = files.load().access_policies.valid.values()
    return [each.metadata.name for policies in found for each in policies]


def test_those_of_the_app_are_found_however_they_are_saved(files):
    documents = [
        policy(name="all"),
        policy(name="theirs", scopes=["billing"], spec=3),
        policy(name="elsewhere", namespace="other"),
        policy(name="ours", namespace="shop", scopes=["billing", "orders"]),
    ]
    files.resource(b"\xef\xbb\xbf" + yaml.safe_dump_all(documents).replace("\n", "\r\n").encode())
    files.config_file(f"kind: Configuration\n---\n{json.dumps(policy(name='configured'))}")
    assert names(files) == ["all", "ours", "configured"]


def test_a_scope_that_is_nearly_the_apps_id_gets_a_warning(files):
    files.resource(json.dumps(policy(scopes=["ordres"])))
    assert "protects ordres, and not this app" in files.load().warnings[0]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (policy(scopes="billing"), "scopes must be a list"),
        (policy(scopes=["billing, orders"]), "is not an app ID"),
        (policy(scopes=["ord*"]), "is not an app ID"),
        (policy(scopes=[{"appID": "orders"}]), "must be one value"),
        (policy(scope=["billing"]), "Did you mean scopes?"),
        (policy(spec={"scopes": ["billing"]}), "in the wrong place"),
        (policy(rules=[may_call("a")]), "in the wrong place"),
        (policy(may_call("a"), kind="AccessRules"), "Did you mean WorkflowAccessPolicy?"),
        (policy(apiVersion="perdure.io/v1"), "Did you mean dapr.io/v1alpha1?"),
        (policy(may_call("a", caller="*")), "no wildcard"),
        (policy(may_call("a[")), "malformed"),
        (policy(may_call("a" * 257)), "Write 1 to 256"),
        (policy(may("start")), "not a known choice"),
        (policy(may("")), "operations is empty"),
        (policy(may("schedule get", requires=["event.raised a b"])), "applies only to schedule"),
        (policy({"callers": [{"appID": "a"}]}), "grants nothing"),
        (policy(*[may_call("a")] * 101), "more than 100 items"),
        (GOOD.replace("requires", "require"), "Did you mean requires?"),
        (GOOD.replace("appID", "appId"), "Did you mean appID?"),
        (GOOD + "scopes: [billing]", "already set"),
        (GOOD + "  : [", "not valid YAML"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) and "\n" not in value else "",
)
def test_a_mistake_stops_the_start(files, text, cause):
    assert cause in files.resource(text if isinstance(text, str) else json.dumps(text)).refusal()


def test_validate_says_what_a_policy_allows(files):
    rules = may("get raise", "ship*"), may_call("charge", requires=["event.raised yes front"])
    files.resource(json.dumps(policy(*rules, scopes=["payments"])))
    lines = CliRunner().invoke(app, ["validate", str(files.resources)]).stdout.splitlines()
    assert lines[1:] == [
        "  protects: payments",
        "  orders may get, raise workflows named ship*",
        "  orders may schedule activities named charge, after event.raised yes in front",
        "No problems found.",
    ]
    files.resource(json.dumps(policy(may("start"))))
    assert CliRunner().invoke(app, ["validate", str(files.resources)]).exit_code == 1


def options(files, cluster=None):
    paths = {"config_files": [], "resource_paths": [files.resources]}
    return SimpleNamespace(app_id="orders", namespace="shop", cluster=cluster, daprd=None, **paths)


def test_a_replica_without_certificates_does_not_start_with_a_policy(files):
    found = files.resource(GOOD).load().access_policies
    with pytest.raises(BadOption, match="--tls-cert"):
        AccessPolicies(options(files, SimpleNamespace(tls=None)), found, signs=False)


def test_a_run_file_gives_its_sidecars_certificates_if_an_app_has_a_policy(files, monkeypatch):
    monkeypatch.delenv("DAPR_API_TOKEN", raising=False)
    flags = {"resources-path": [str(files.resources)], "data-dir": [str(files.root)]}
    plans = [AppPlan(flags=flags | {"app-id": ["orders"]}, command=[])]
    assert "tls-cert" not in form_cluster(plans)[1][0].flags
    files.resource(GOOD)
    assert "tls-cert" in form_cluster(plans)[1][0].flags


def test_a_mistake_beside_the_state_store_stops_a_start_and_asks_for_no_restart(files, caplog):
    store = yaml.safe_dump(state_store("state.sqlite", connectionString="state.db"))
    source = ComponentFiles(options(files.resource(store)), {})
    no_blobs = SimpleNamespace(take_unused=lambda _: {})
    watch = ComponentWatch(source, source.load(at_start=True), None, no_blobs)

    async def main():
        watching = asyncio.create_task(watch.run())
        for mistake in GOOD.replace("rules", "rulez"), GOOD + "  : [":
            files.resource(f"{store}---\n{mistake}")
            await asyncio.sleep(2)  # On the virtual clock.
            with pytest.raises(ManifestError):
                source.load(at_start=True)
        watching.cancel()

    loop.run(main)
    assert caplog.messages == []


def test_edits_apply_and_only_a_deletion_opens_the_app(files):
    async def main():
        watch, found = PolicyFileWatch(options(files), {}), files.load().access_policies
        policies = AccessPolicies(options(files), found, signs=False)
        watching = asyncio.create_task(watch.run(found, policies.update))

        async def allowed():
            await asyncio.sleep(2)  # On the virtual clock.
            if (access := policies.access) is None:
                return "anything"
            asked = (Request("orders", "activity", "schedule", n) for n in ("charge", "refund"))
            names = [request.name for request in asked if not access.why_denied(request)]
            return [*names, *["the rest waits"] * access.incomplete]

        assert await allowed() == "anything"
        files.resource(GOOD.replace("rules", "rulez"))
        assert await allowed() == ["the rest waits"]
        files.resource(GOOD)
        assert await allowed() == ["charge"]
        for damaged in (GOOD.replace("charge", "'re[fund'"), "{", "", b"\xff\x00"):
            files.resource(damaged)
            assert await allowed() == ["charge"]
        moved = files.resources.rename(files.root / "moved")
        assert await allowed() == ["charge"]
        moved.rename(files.resources)
        files.resource(GOOD.replace("charge", "refund"))
        assert await allowed() == ["refund"]
        (files.resources / "resource.yaml").unlink()
        assert await allowed() == "anything"
        watching.cancel()

    loop.run(main)
