"""What the dashboard's tests share: an app's code, and ways to move about the pages."""

import http.client
import json
from contextlib import closing
from datetime import timedelta
from urllib.parse import urlencode, urlsplit

import pytest
from dapr.ext.workflow import RetryPolicy

from tests.support.http import call
from tests.support.scale import sized
from tests.support.waiting import TIMEOUT_SECONDS

MARKUP = "<img src=x onerror=alert(1)><b>&amp;'</b>"
BIG_NUMBER = 12345678901234567890123
MARK = {"X-Perdure-Dashboard": "1"}
HOSTILE = f"{MARKUP} \u202egnp.exe \x1b[31m {'W' * 90}"
"""Markup, a change of direction, a control character, and a word that is wider than a phone."""

WORKFLOW = {
    "activityConcurrencyLimits": [{"name": "charge", "maxConcurrent": 3}],
    "activityPolicies": [
        {"name": "absent", "onMissing": "stall"},
        {"name": "<b>sms*", "rateLimit": {"count": 7, "per": "1m"}},
    ],
}

journey = pytest.mark.parametrize(
    "app", sized(usual=["one_sidecar"], full=["one_sidecar", "three_replicas"]), indirect=True
)
"""Marks a test that `make test-full` also runs against three replicas on PostgreSQL."""


def register(runtime):
    declined = set()

    def charge(ctx, value):
        if ctx.workflow_id not in declined:
            declined.add(ctx.workflow_id)
            raise ConnectionError("the gateway is down")
        return {"ledger": BIG_NUMBER, "terms": "x" * 500 + "the end"}

    def order(ctx, value):
        policy = RetryPolicy(
            first_retry_interval=timedelta(milliseconds=10), max_number_of_attempts=2
        )
        yield ctx.call_activity("charge", input=value, retry_policy=policy)
        yield ctx.call_child_workflow("echo", input="box", instance_id=f"box-{ctx.instance_id}")

    def approval(ctx, value):
        answer = yield ctx.wait_for_external_event("approve")
        return (yield ctx.call_activity("repeat", input=answer))

    def delegate(ctx, value):
        yield ctx.call_child_workflow("approval", instance_id=f"{ctx.instance_id}/child")

    def incomplete(ctx, value):
        yield ctx.call_activity("absent")

    def refuse(ctx, value):
        raise ValueError(value)

    def marked_up(ctx, value):
        ctx.set_custom_status(value)
        yield ctx.call_activity(MARKUP, input=value)

    activities = {"charge": charge, "repeat": lambda ctx, value: value, MARKUP: refuse}
    workflows = {"order": order, "approval": approval, "echo": lambda ctx, value: value}
    workflows["incomplete"] = incomplete
    for name, function in activities.items():
        runtime.register_activity(function, name=name)
    for name, function in (workflows | {MARKUP: marked_up, "delegate": delegate}).items():
        runtime.register_workflow(function, name=name)


def visit(page, path):
    """As a link would, since loading the scripts afresh is most of what a test costs."""
    page.evaluate("async (path) => (await import('/static/router.js')).go(path)", path)


def open_instance(page, instance_id):
    visit(page, f"/instance?{urlencode({'id': instance_id})}")


def region(page, name):
    return page.locator(f"[aria-label='{name}']")


def step(page, text):
    return region(page, "Steps").get_by_role("option").filter(has_text=text)


def press(scope, name):
    scope.get_by_role("button", name=name, exact=True).click()


def act(page, name):
    press(region(page, "Actions"), name)
    press(page.locator("dialog"), name)


def request(app, method, path, headers, body=None):
    with closing(
        http.client.HTTPConnection(urlsplit(app.url).netloc, timeout=TIMEOUT_SECONDS)
    ) as link:
        link.request(method, path, body and json.dumps(body), headers)
        response = link.getresponse()
        return response.status, response.headers, response.read()


def ask(app, route, **body):
    """Calls the sidecar itself, with a POST if there is a body. Only a read may be refused."""
    sent = (json.dumps(body), {"Content-Type": "application/json"}) if body else ()
    reply = call(app.sidecar.http_port, "POST" if body else "GET", f"/perdure/v1/{route}", *sent)
    assert reply.status == 200 or not body, reply
    return reply.body


def rows(app, **filters):
    return json.loads(request(app, "GET", f"/api/instances?{urlencode(filters)}", MARK)[2])[
        "instances"
    ]
