"""The operator's client of the Kubernetes API: credentials, timeouts and errors."""

import datetime
import json
import socket
from types import SimpleNamespace

import pytest
from kubernetes.aio.config import incluster_config

from perdure_operator import kube as kube_module
from perdure_operator.kube import SECRETS, Conflict, KubeError, NotFound, connect
from tests.support.servers import HOST

pytestmark = pytest.mark.xdist_group("kubernetes")


def new_token(api_server, namespace):
    path = f"/api/v1/namespaces/{namespace}/serviceaccounts/default/token"
    return api_server.create(path, {"spec": {}})["status"]["token"]


async def namespace_of_caller(kube):
    path = "/apis/authentication.k8s.io/v1/selfsubjectreviews"
    review = await kube.request("POST", path, {"kind": "SelfSubjectReview"})
    return review["status"]["userInfo"]["username"].split(":")[2]


def kubeconfig_with(api_server, directory, user=None, **cluster):
    config = json.loads(api_server.kubeconfig.read_text())
    config["clusters"][0]["cluster"] |= cluster
    config["users"][0]["user"] = user or config["users"][0]["user"]
    (directory / "kubeconfig").write_text(json.dumps(config))
    return directory / "kubeconfig"


async def test_a_service_accounts_token_is_read_again(api_server, tmp_path, monkeypatch):
    first, second, token = api_server.namespace(), api_server.namespace(), tmp_path / "token"
    token.write_text(new_token(api_server, first))
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", HOST)
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(api_server.port))
    monkeypatch.setattr(incluster_config, "SERVICE_TOKEN_FILENAME", str(token))
    monkeypatch.setattr(incluster_config, "SERVICE_CERT_FILENAME", str(api_server.tls.ca))
    no_wait = SimpleNamespace(
        datetime=datetime.datetime, timedelta=lambda **_: datetime.timedelta()
    )
    monkeypatch.setattr(incluster_config, "datetime", no_wait)
    async with connect(None) as kube:
        assert await namespace_of_caller(kube) == first
        token.write_text("")
        with pytest.raises(KubeError, match="empty"):
            await namespace_of_caller(kube)
        token.write_text(new_token(api_server, second))
        assert await namespace_of_caller(kube) == second


async def test_a_login_plugin_is_run_again_when_its_token_expires(api_server, tmp_path):
    version, output = "client.authentication.k8s.io/v1", tmp_path / "output"

    def log_in_to(namespace, expiry):
        status = {"token": new_token(api_server, namespace), "expirationTimestamp": expiry}
        credential = {"apiVersion": version, "kind": "ExecCredential", "status": status}
        output.write_text(json.dumps(credential))
        return namespace

    plugin = {"exec": {"apiVersion": version, "command": "cat", "args": [str(output)]}}
    first = log_in_to(api_server.namespace(), "2001-01-01T00:00:00Z")
    async with connect(kubeconfig_with(api_server, tmp_path, plugin)) as kube:
        assert await namespace_of_caller(kube) == first
        second = log_in_to(api_server.namespace(), "2999-01-01T00:00:00Z")
        assert await namespace_of_caller(kube) == second
        log_in_to(first, "2999-01-01T00:00:00Z")
        assert await namespace_of_caller(kube) == second


async def test_a_silent_server_is_given_up_on(api_server, tmp_path, monkeypatch):
    monkeypatch.setattr(kube_module, "REQUEST_TIMEOUT_SECONDS", 0.1)
    with socket.create_server((HOST, 0)) as silent:
        server = f"https://{HOST}:{silent.getsockname()[1]}"
        async with connect(kubeconfig_with(api_server, tmp_path, server=server)) as kube:
            with pytest.raises(KubeError, match="did not answer: nothing came") as caught:
                await kube.list(SECRETS, None)
    assert caught.value.status == 0


async def test_a_proxy_in_the_environment_is_not_used(api_server, monkeypatch):
    with socket.socket() as refusing:
        refusing.bind((HOST, 0))
        monkeypatch.setenv("https_proxy", f"http://{HOST}:{refusing.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "")
        async with connect(api_server.kubeconfig) as kube:
            assert await kube.list(SECRETS, "default") == []


async def test_errors_have_the_servers_status_and_message(api_server):
    namespace, secret = api_server.namespace(), {"metadata": {"name": "one"}}
    async with connect(api_server.kubeconfig) as kube:
        assert await kube.get(SECRETS, namespace, "one") is None
        await kube.create(SECRETS, namespace, secret)
        with pytest.raises(Conflict, match=r'^secrets "one" already exists$'):
            await kube.create(SECRETS, namespace, secret)
        with pytest.raises(NotFound):
            await kube.request("GET", "/apis/absent.example/v1/things")
    async with connect(api_server.kubeconfig_for(namespace, "default")) as kube:
        with pytest.raises(KubeError, match="is forbidden") as caught:
            await kube.get(SECRETS, namespace, "one")
    assert caught.value.status == 403


async def test_an_odd_name_reaches_no_other_object(api_server):
    namespace = api_server.namespace()
    async with connect(api_server.kubeconfig) as kube:
        await kube.create(SECRETS, namespace, {"metadata": {"name": "one"}})
        for name in ("one?", "one#"):
            assert await kube.get(SECRETS, namespace, name) is None
        for name in ("", ".", "..", "two/../one", "%6fne"):
            with pytest.raises(KubeError) as caught:
                await kube.get(SECRETS, namespace, name)
            assert caught.value.status == 400
