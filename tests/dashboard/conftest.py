"""One Chromium, one sidecar and one dashboard for all the files here.

A test file adds to the shared app by defining any of these:

- `WORKFLOW`, more of the Configuration's `spec.workflow`. Lists are joined.
- `register(runtime)`, more workflows and activities for the stock SDK's worker.
- `prepare(sidecar)`, which runs before that worker connects. Three replicas do not run it.
"""

from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import pytest
from dapr.ext.workflow import WorkflowRuntime
from playwright.sync_api import expect

from tests.support import dashboard as shared
from tests.support.browser import browser, dashboard
from tests.support.cluster import Cluster
from tests.support.deployment import ClusterDeployment, Deployment
from tests.support.sdk import Client, endpoint
from tests.support.sidecar import Sidecar
from tests.support.waiting import TIMEOUT_SECONDS


def additions(request, name):
    """What the shared module and each collected file here define under this name."""
    here = [item.module for item in request.session.items if item.path.parent.name == "dashboard"]
    return [vars(each)[name] for each in dict.fromkeys([shared, *here]) if name in vars(each)]


def workflow_settings(request):
    joined = {}
    for settings in additions(request, "WORKFLOW"):
        for key, value in settings.items():
            joined[key] = joined.get(key, []) + value if isinstance(value, list) else value
    return joined


@contextmanager
def served(request, chromium, deployment):
    """Gives each sidecar a worker, and opens a dashboard for the first in a tab."""
    sidecar = deployment.sidecars[0]
    with ExitStack() as stack:
        for each in deployment.sidecars:
            runtime = WorkflowRuntime(**endpoint(each.grpc_address), maximum_thread_pool_workers=32)
            for register in additions(request, "register"):
                register(runtime)
            runtime.start()
            stack.callback(runtime.shutdown)
        deployment.await_workers(len(deployment.sidecars))
        client = stack.enter_context(Client(sidecar.grpc_address))
        url = stack.enter_context(dashboard(sidecar))
        tab = chromium.new_page(base_url=url, viewport={"width": 960, "height": 600})
        stack.callback(tab.close)
        tab.set_default_timeout(TIMEOUT_SECONDS * 1000)
        problems = []
        tab.on("pageerror", problems.append)
        tab.on("dialog", lambda alert: (problems.append(alert.message), alert.dismiss()))
        tab.on("console", lambda line: "Policy" in line.text and problems.append(line.text))
        tab.on("request", lambda sent: sent.url.startswith(url) or problems.append(sent.url))
        tab.goto("/")
        yield SimpleNamespace(
            sidecar=sidecar,
            sidecars=deployment.sidecars,
            client=client,
            url=url,
            tab=tab,
            problems=problems,
        )


@pytest.fixture(scope="package")
def chromium():
    expect.set_options(timeout=TIMEOUT_SECONDS * 1000)
    with browser() as launched:
        yield launched


@pytest.fixture(scope="package")
def one_sidecar(request, chromium, tmp_path_factory):
    directory = tmp_path_factory.mktemp("dashboard")
    with Sidecar(directory, workflow=workflow_settings(request)) as sidecar:
        for prepare in additions(request, "prepare"):
            prepare(sidecar)
        with served(request, chromium, Deployment([sidecar])) as app:
            yield app


@pytest.fixture(scope="package")
def three_replicas(request, chromium, tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("dashboard-cluster")) as cluster:
        sidecars = cluster.start_sidecars(3, workflow=workflow_settings(request))
        with served(request, chromium, ClusterDeployment(sidecars)) as app:
            yield app


@pytest.fixture
def app(request):
    """The shared app. A test that is marked `journey` may get three replicas."""
    return request.getfixturevalue(getattr(request, "param", "one_sidecar"))


@pytest.fixture
def page(app):
    """No test may see a script error, an alert, a breach of the CSP or an outside request."""
    app.problems.clear()
    app.tab.mouse.move(0, 0)
    size = app.tab.viewport_size
    yield app.tab
    app.tab.set_viewport_size(size)
    assert app.problems == []
