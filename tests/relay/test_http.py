"""Every shape of HTTP request, through a sidecar and a daprd to an app that echoes."""

import gzip
import json
from base64 import b64encode
from contextlib import closing, contextmanager
from hashlib import sha256
from http.client import HTTPConnection

import pytest

from tests.support.http import call
from tests.support.hub import new_id
from tests.support.raw_worker import RawWorker
from tests.support.servers import HOST
from tests.support.waiting import TIMEOUT_SECONDS, eventually

APP = "/v1.0/invoke/orders/method"
BY_HEADER = {"dapr-app-id": "orders"}
BY_USER = {"Authorization": "Basic " + b64encode(b"dapr-app-id:orders").decode()}


@pytest.fixture
def http(over_http):
    return over_http.http


@contextmanager
def sent(port, method, target, headers=(), body=None):
    """Adds no header but Host."""
    with closing(HTTPConnection(HOST, port, timeout=TIMEOUT_SECONDS)) as connection:
        connection.putrequest(method, target, skip_accept_encoding=True)
        for header in headers:
            connection.putheader(*header)
        connection.endheaders(body, encode_chunked=("Transfer-Encoding", "chunked") in headers)
        yield connection


def test_state(http):
    body = json.dumps([{"key": "k", "value": {"n": 1}}])
    assert http("POST", "/v1.0/state/statestore", body) == (204, "")
    assert http("GET", "/v1.0/state/statestore/k") == (200, {"n": 1})
    assert http("GET", "/v1.0/state/statestore/absent") == (204, "")


PACKED = gzip.compress(b"x" * 1000)
LARGE = bytes(6 << 20)


def sized(body, *headers):
    return [("Content-Length", len(body)), *headers], body


@pytest.mark.parametrize(
    ("method", "target", "headers", "body"),
    [
        ("GET", f"{APP}/a%2Fb/%7e%FF?x=1&x=%20+&&y", [], None),
        ("GET", f"{APP}//a/./b/", [], None),
        ("DELETE", f"{APP}/a", [("X-A", "1"), ("X-A", "2"), ("X-Large", "v" * 20_000)], None),
        ("GET", f"{APP}/a", [("X-Name", "naïve".encode()), ("Cookie", "b=1;a=2")], None),
        ("POST", f"{APP}/a", *sized(b"")),
        ("PUT", f"{APP}/a", *sized(PACKED, ("Content-Encoding", "gzip"))),
        ("POST", f"{APP}/a", *sized(LARGE, ("Content-Type", "image/png"))),
        ("PATCH", f"{APP}/a", [("Transfer-Encoding", "chunked")], [b"a", b"b"]),
        ("GET", f"{APP}/gzip", [("Accept-Encoding", "gzip")], None),
        ("GET", f"{APP}/redirect", [], None),
        ("GET", f"{APP}/zeros?size={len(LARGE)}", [], None),
        ("HEAD", f"{APP}/zeros?size=5", [], None),
        ("GET", "/orders/1", list(BY_HEADER.items()), None),
        ("GET", "/orders/1", list(BY_USER.items()), None),
        ("GET", "/v1.0/workflows/mine", list(BY_HEADER.items()), None),
        ("PUT", "/v1.0/workflows/dapr/x", [*BY_HEADER.items(), ("Content-Length", 0)], None),
        ("GET", "/perdure/v1/overview", list(BY_HEADER.items()), None),
        ("GET", "/perdure/v1/overview", list(BY_USER.items()), None),
        ("GET", "/v9/unknown", [], None),
    ],
    ids=lambda value: value[-30:] if isinstance(value, str) else "",
)
def test_the_answer_is_the_one_that_daprd_gives(over_http, method, target, headers, body):
    varying = ("date", "traceparent", "host", "content-length", "transfer-encoding", "forwarded")

    def lasting(pairs):
        pairs = [(name.lower(), value) for name, value in pairs]
        return sorted(pair for pair in pairs if pair[0] not in varying)

    def answer(port):
        with sent(port, method, target, headers, body) as connection:
            response = connection.getresponse()
            content = response.read()
        if content.startswith(b'{"method"'):
            content = json.loads(content)
            content["headers"] = lasting(content["headers"])
            assert (
                content["body"] == sha256(b"ab" if method == "PATCH" else body or b"").hexdigest()
            )
        return response.status, lasting(response.getheaders()), content

    assert answer(over_http.sidecar.http_port) == answer(over_http.daprd.http_port)


def test_cookies_are_not_kept(over_http, http):
    assert http("GET", f"{APP}/redirect").status in (200, 302)
    assert "Cookie" not in dict(http("GET", f"{APP}/a").body["headers"])


@pytest.mark.parametrize("route", ["hang", "events"])
def test_hanging_up_reaches_the_app(over_http, http, route):
    headers = [("Accept", "text/event-stream")]
    with sent(over_http.sidecar.http_port, "GET", f"{APP}/{route}?name={route}", headers) as link:
        if route == "events":
            with link.getresponse() as response:
                assert response.readline() == b"data: first\n"
        eventually(lambda: f"began {route}" in http("GET", f"{APP}/seen").body)
    eventually(lambda: f"cancelled {route}" in http("GET", f"{APP}/seen").body)


@pytest.mark.parametrize(
    "path",
    ["/v1.0/workflows/dapr/{}", "//v1.0//workflows/dapr/{}/", "/x/../v1.0-beta1/workflows/a/{}"],
)
def test_workflow_routes_are_perdures_however_they_are_written(over_http, http, path):
    name = new_id()
    start = path.format("order/start").replace("/start/", "/start") + f"?instanceID={name}"
    assert http("POST", start, headers=BY_HEADER).status == 202
    assert name in over_http.hub.ids()
    assert http("GET", path.format(name), headers=BY_HEADER).body["instanceID"] == name
    over_http.hub.purge(name, force=True)


def test_management_routes_are_perdures(http):
    assert http("GET", "/perdure/v1/overview").body["appId"] == "orders"
    assert http("GET", "/perdure/v1/misspelt").refusal == (404, "ERR_NOT_FOUND")


def test_metadata_is_daprds_with_perdures_workers(over_http, http):
    assert http("PUT", "/v1.0/metadata/colour", "red").status == 204
    direct = call(over_http.daprd.http_port, "GET", "/v1.0/metadata").body
    assert direct["extended"]["colour"] == "red"
    expected = direct | {"workflows": {"connectedWorkers": 1}}
    with RawWorker(over_http.sidecar.grpc_address):
        eventually(lambda: http("GET", "/v1.0/metadata").body == expected)
