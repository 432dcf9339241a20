"""One sidecar and one stock SDK worker serve every test here. Each test has its own ID prefix."""

import json
import uuid
from datetime import timedelta
from urllib.parse import urlencode

import pytest
from dapr.ext.workflow import WorkflowRuntime, when_all
from typer.testing import CliRunner

from perdure_cli.main import app
from tests.support.http import call
from tests.support.sdk import endpoint
from tests.support.sidecar import Sidecar
from tests.support.waiting import eventually


def order(ctx, value):
    doubled = yield ctx.call_activity("double", input=value)
    yield ctx.create_timer(timedelta(milliseconds=1))
    return (
        yield ctx.call_child_workflow("echo", input=doubled, instance_id=f"{ctx.instance_id}/c")
    )


def wait(ctx, custom_status):
    if custom_status:
        ctx.set_custom_status(custom_status)
    return (yield ctx.wait_for_external_event("go"))


def family(ctx, _):
    yield ctx.call_child_workflow("wait", instance_id=f"{ctx.instance_id}/c")


def restless(ctx, _):
    yield ctx.create_timer(timedelta(milliseconds=10))
    ctx.continue_as_new(0)


def nap(ctx, _):
    yield ctx.create_timer(timedelta(seconds=115))  # Near enough to have a reminder.


def fail(ctx, message):
    yield ctx.call_activity("refuse", input=message)


def saga(ctx, message):
    yield ctx.call_activity("double", input=1)
    try:
        yield ctx.call_activity("refuse", input=message)
    except Exception:
        yield ctx.call_activity("double", input=-1)
        raise


def swell(ctx, _):
    yield ctx.call_activity("double", input="x" * 300_000)


def absent(ctx, _):
    """The policy below keeps both activities open, since no worker has them."""
    return (yield when_all([ctx.call_activity("absent"), ctx.call_activity("absent")]))


def refuse(_, message):
    raise ValueError(message)


@pytest.fixture(scope="session")
def sidecar(tmp_path_factory):
    directory = tmp_path_factory.mktemp("management")
    env = {"XDG_RUNTIME_DIR": str(directory)}
    policies = {"activityPolicies": [{"name": "absent", "onMissing": "stall"}]}
    with Sidecar(directory, flags=["--max-body-size=256Ki"], env=env, workflow=policies) as sidecar:
        runtime = WorkflowRuntime(**endpoint(sidecar.grpc_address))
        for workflow in (order, wait, family, restless, nap, fail, saga, swell, absent):
            runtime.register_workflow(workflow)
        runtime.register_workflow(lambda _, value: value, name="echo")
        runtime.register_activity(lambda _, value: 2 * value, name="double")
        runtime.register_activity(refuse)
        runtime.start()
        try:
            eventually(lambda: Api(sidecar.http_port).get("overview").body["workers"])
            yield sidecar
        finally:
            runtime.shutdown()


class Api:
    def __init__(self, port):
        self.port = port

    def get(self, route, **parameters):
        return call(self.port, "GET", f"/perdure/v1/{route}?{urlencode(parameters)}")

    def post(self, route, body=None, **fields):
        headers = {"Content-Type": "application/json"}
        return call(self.port, "POST", f"/perdure/v1/{route}", body or json.dumps(fields), headers)

    def start(self, name, instance_id, value=None, until="RUNNING"):
        assert self.post("start", name=name, id=instance_id, input=json.dumps(value)).status == 200
        return self.reaches(instance_id, until)

    def status(self, instance_id):
        return self.get("instance", id=instance_id).body.get("status")

    def reaches(self, instance_id, status):
        eventually(lambda: self.status(instance_id) == status)
        return self.get("instance", id=instance_id).body

    def ids(self, **filters):
        return [row["id"] for row in self.get("instances", **filters).body["instances"]]


@pytest.fixture
def api(sidecar):
    return Api(sidecar.http_port)


@pytest.fixture
def p():
    return uuid.uuid4().hex[:8] + "-"


@pytest.fixture
def cli(sidecar):
    """Runs `perdure` in this process, where it can discover this sidecar and no other."""
    isolated = dict.fromkeys(("DAPR_HTTP_PORT", "DAPR_HTTP_ENDPOINT", "DAPR_API_TOKEN"))
    isolated |= sidecar.env | {"COLUMNS": "100", "PATH": str(sidecar.directory)}
    eventually(lambda: list(sidecar.directory.glob("perdure-sidecars-*/*.json")))

    def run(*arguments, status=0, env=None):
        done = CliRunner().invoke(
            app, arguments, env=isolated | (env or {}), catch_exceptions=False, color=True
        )
        assert done.exit_code == status, done.output
        return done

    return run
