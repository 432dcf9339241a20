"""What only a daprd serves: the warnings without one, and what is accepted beside one."""

import pytest
from typer.testing import CliRunner

from perdure.manifests import load_configuration
from perdure.manifests.app import has_work_for_daprd
from perdure_cli.main import app as perdure

CLOSED = """
api:
  denied:
  - {name: workflows, version: v1, protocol: http}
  - {name: workflows, version: v1beta1, protocol: http}
  - {name: workflows, version: v1alpha1, protocol: http}
  - {name: shutdown, version: v1, protocol: http}
"""


def add(files, kind, version="dapr.io/v1alpha1", top=""):
    name = kind.lower()
    files.resource(f"apiVersion: {version}\nkind: {kind}\nmetadata: {{name: {name}}}\n{top}", name)


def pipeline(kind):
    return f"httpPipeline: {{handlers: [{{name: first, type: middleware.http.{kind}}}]}}"


def test_each_resource_that_needs_a_daprd_is_named_with_the_remedy(files):
    files.store().component("pubsub.redis", name="events")
    add(files, "Subscription", "dapr.io/v2alpha1")
    add(files, "MCPServer")
    add(files, "Deployment", "apps/v1")
    expected = [
        "events.yaml:1: events (pubsub.redis)",
        "mcpserver.yaml:1: mcpserver (MCPServer)",
        "subscription.yaml:1: subscription (Subscription)",
    ]

    def named(lines):
        warnings = [line for line in lines if "perdure run --daprd PATH" in line]
        return [line.partition(" will not work")[0].rpartition("/")[2] for line in warnings]

    def validate(*flags):
        result = CliRunner().invoke(perdure, ["validate", *flags, str(files.resources)])
        assert result.exit_code == 0
        return result.output.splitlines()

    assert named(files.load().daprd_only) == named(validate()) == expected
    assert named(validate("--beside-daprd")) == []
    assert ["SaveState" in note for note in files.load().notes] == [False, True]
    assert "SaveState" not in str(files.load(beside_daprd=True).notes)


def test_only_the_apps_own_components_and_subscriptions_are_work_for_a_daprd(files):
    files.store(top="scopes: [orders]")
    add(files, "Subscription", top="scopes: [mail]")
    add(files, "Resiliency")
    files.resource("apiVersion: messaging.knative.dev/v1\nkind: Subscription", "knative")
    apps = ("orders", "mail", "idle")
    assert [has_work_for_daprd([files.resources], app, "shop") for app in apps] == [1, 1, 0]


def test_beside_a_daprd_middleware_that_admits_everyone_is_a_warning(files):
    files.config(pipeline("ratelimit"))
    assert "no middleware" in files.refusal()
    [warning] = files.load(beside_daprd=True).warnings
    assert "first does not apply to workflow calls" in warning
    assert load_configuration(files.configs, {}, beside_daprd=True).spec.http_pipeline.handlers


@pytest.mark.parametrize("kind", ["bearer", "opa", "newer"])
def test_beside_a_daprd_a_guard_is_accepted_only_if_nothing_gets_past_it(files, kind):
    files.config(pipeline(kind))
    assert "config0.yaml:5: the middleware first runs in daprd" in files.refusal(beside_daprd=True)
    files.config(CLOSED.rpartition("  - ")[0])
    assert "spec.api.denied" in files.refusal(beside_daprd=True)
    assert files.config(CLOSED).load(beside_daprd=True).warnings == []
