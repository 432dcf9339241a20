"""The check at `kubectl apply`, called by a real API server under the chart's rules."""

import asyncio
from contextlib import asynccontextmanager

import pytest
import yaml
from typer.testing import CliRunner

from perdure.clock import SystemClock
from perdure.tasks import Tasks
from perdure_cli.main import app
from perdure_operator.inject import webhook
from perdure_operator.kube import (
    CONFIGURATIONS,
    VALIDATING_WEBHOOKS,
    KubeError,
    connect,
    path_of,
)
from perdure_operator.pki.keeper import VALIDATOR, Pki
from perdure_operator.settings import OperatorSettings
from perdure_operator.validation import MAX_REPORTED, validate
from tests.support.access import may_call, policy
from tests.support.chart import IMAGE, render
from tests.support.crds import install_crds
from tests.support.delivery import resource
from tests.support.kubernetes import CommandFailed, kubectl_path, run_client
from tests.support.servers import HOST, free_port
from tests.support.waiting import TIMEOUT_SECONDS

pytestmark = pytest.mark.xdist_group("kubernetes")

MISSPELT = {"features": [{"name": "WorkflowFastPath", "enabled": True}]}
ANNOTATION = "perdure.io/workflow"


def configuration(spec, namespace="shop", name="app", annotation=None):
    made = resource("Configuration", namespace, name, spec=spec)
    if annotation is not None:
        made["metadata"]["annotations"] = {ANNOTATION: annotation}
    return made


@asynccontextmanager
async def registered(kube, settings, namespace):
    """Until the operator's webhook is started, it stands for an operator that is down."""
    rules = render(IMAGE)[f"ValidatingWebhookConfiguration/{VALIDATOR}"]
    rules["webhooks"][0] |= {
        "clientConfig": {"url": f"https://{HOST}:{settings.webhook_port}/validate"},
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}},
        "timeoutSeconds": 30,
    }
    await kube.create(VALIDATING_WEBHOOKS, None, rules)
    try:
        yield
    finally:
        await kube.request("DELETE", path_of(VALIDATING_WEBHOOKS, None, VALIDATOR))


async def test_apply_refuses_what_is_wrong_in_itself_and_nothing_else(api_server, tmp_path):
    install_crds(api_server)
    shop, tasks = api_server.namespace(), Tasks()
    settings = OperatorSettings(
        namespace=api_server.namespace(), webhook_port=free_port(), work_dir=tmp_path
    )
    file = tmp_path / "applied.yaml"

    async def apply(*arguments, **options):
        file.write_text(yaml.safe_dump(configuration(*arguments, shop, **options)))
        command = [kubectl_path(), "apply", "-f", file]
        return await asyncio.to_thread(run_client, command, api_server.kubeconfig)

    async def is_refused(kube):
        try:
            trial = configuration(MISSPELT, shop, "trial")
            await kube.request("POST", path_of(CONFIGURATIONS, shop), trial, dry_run="All")
        except KubeError:
            return True
        return False

    async with connect(api_server.kubeconfig) as kube, registered(kube, settings, shop):
        await (pki := Pki(kube, settings, SystemClock())).start()
        await kube.create(CONFIGURATIONS, shop, configuration(MISSPELT, shop, "stored"))
        tasks.spawn_critical(webhook.serve(settings, pki, asyncio.Event()), "webhook")
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                while not await is_refused(kube):  # noqa: ASYNC110
                    await asyncio.sleep(0.05)

            with pytest.raises(CommandFailed) as refusal:
                await apply(MISSPELT)
            said = str(refusal.value).partition("denied the request: ")[2].strip()
            assert "WorkflowsFastPath" in said
            assert said in CliRunner().invoke(app, ["validate", str(file)]).output

            wrong = configuration({}, shop, annotation="activityPolicy: []")
            with pytest.raises(KubeError, match=f"{ANNOTATION}.*activityPolicy"):
                await kube.create(CONFIGURATIONS, shop, wrong)

            misplaced = configuration({"stateRetentionPolicy": {"completed": "1h"}}, shop)
            with pytest.raises(KubeError, match=r"denied the request: .*stateRetentionPolicy"):
                await kube.create(CONFIGURATIONS, shop, misplaced)

            gates = ["WorkflowPayloadOffload", "WorkflowsFastPath"]
            limited = {"globalMaxConcurrentActivityInvocations": 5}
            early = {
                "features": [{"name": gate, "enabled": True} for gate in gates],
                "workflow": limited | {"payloadOffload": {"component": "not-applied-yet"}},
            }
            assert "Warning: " in (await apply(early)).stderr

            stored = path_of(CONFIGURATIONS, shop, "stored")
            await kube.patch(stored, {"metadata": {"finalizers": ["example.test/held"]}})
            await kube.patch(f"{stored}/status", {"status": {"reportedBy": "a"}})
            with pytest.raises(KubeError, match="WorkflowFastPath"):
                await kube.patch(stored, {"spec": {"workflow": limited}})
            await kube.request("DELETE", stored)
            await kube.patch(stored, {"metadata": {"finalizers": None}})
            assert await kube.get(CONFIGURATIONS, shop, "stored") is None
        finally:
            await tasks.close()
        assert not await is_refused(kube)


def test_beside_dapr_only_a_configuration_with_perdures_annotation_is_judged():
    def is_allowed(spec, annotation=None):
        return validate({"object": configuration(spec, annotation=annotation)}, True)["allowed"]

    daprs = {"appHttpPipeline": {"handlers": [{"name": "oauth", "type": "middleware.http.oauth2"}]}}
    assert is_allowed(MISSPELT)
    assert is_allowed(daprs, "onReplayError: stall")
    assert not is_allowed(daprs, "onReplayError: stal")


def test_the_answer_is_short_and_printable_whatever_was_applied():
    spec = {"workflow": {f"key\x1b[2J\n{number}": 1 for number in range(200)}}
    lines = validate({"object": configuration(spec)}, False)["status"]["message"].split("\n")
    assert len(lines) <= MAX_REPORTED + 1
    assert all(line.isprintable() for line in lines)


def test_a_wrong_access_policy_is_refused_or_beside_dapr_warned_of():
    good, bad = (policy(may_call("a"), namespace="shop", **{k: ["b"]}) for k in ("scopes", "scope"))
    assert validate({"object": good}, False) == {"allowed": True, "warnings": []}
    refused = validate({"object": bad, "oldObject": good}, False)
    assert not refused["allowed"]
    assert "Did you mean scopes?" in refused["status"]["message"]
    warned = validate({"object": bad}, True)
    assert warned == {"allowed": True, "warnings": [refused["status"]["message"]]}
    [rule] = render(IMAGE)[f"ValidatingWebhookConfiguration/{VALIDATOR}"]["webhooks"][0]["rules"]
    assert "workflowaccesspolicies" in rule["resources"]
