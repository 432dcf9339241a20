"""A real Kubernetes API server on loopback, with RBAC and service account tokens.

It has no controllers and no nodes: objects are validated, admitted and stored, and nothing runs.
"""

import http.client
import json
import os
import secrets
import ssl
import subprocess
from contextlib import closing

from tests.support.server_certificates import Certificates
from tests.support.server_install import program
from tests.support.servers import HOST, Etcd, _Server


class CommandFailed(RuntimeError):
    """Its text is what the command printed."""


def helm_path():
    return program("kubernetes-helm", "helm")


def kubectl_path():
    return program("kubernetes-client", "kubectl")


def run_client(command, kubeconfig, stdin=None):
    """Runs kubectl or helm where it can find no cluster but the one given."""
    home = kubeconfig.parent / "home"
    done = subprocess.run(
        [str(part) for part in command],
        input=stdin or "",
        env={"PATH": os.defpath, "HOME": str(home), "KUBECONFIG": str(kubeconfig)},
        capture_output=True,
        text=True,
        timeout=180,
    )
    if done.returncode:
        raise CommandFailed(done.stdout + done.stderr)
    return done


class ApiServer(_Server):
    """`kubeconfig` is the path of an administrator's. A failed command raises `CommandFailed`."""

    def __init__(self, directory):
        super().__init__(directory)
        self.url = f"https://{self.address}"
        self.tls = Certificates.create(self.directory / "tls")
        self._etcd = Etcd(self.directory / "etcd")
        self._token = secrets.token_hex(16)
        self._tokens = self.directory / "tokens.csv"
        self._tokens.write_text(f"{self._token},admin,admin,system:masters\n")
        self.kubeconfig = self._write_kubeconfig("admin", self._token)

    def start(self):
        self._etcd.start()
        super().start()

    def close(self):
        super().close()
        self._etcd.close()

    def kubectl(self, *args, input=None):  # noqa: A002 - as subprocess.run names it
        """Returns what it printed. `input` is text, or an object to send as JSON."""
        text = input if isinstance(input, str | None) else json.dumps(input)
        return run_client([kubectl_path(), *args], self.kubeconfig, text).stdout

    def helm(self, *args):
        return run_client([helm_path(), *args], self.kubeconfig).stdout

    def request(self, method, path, body=None, token=None):
        """Returns the status and the decoded answer. Far cheaper than starting kubectl."""
        context = ssl.create_default_context(cafile=self.tls.ca)
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {token or self._token}", "Content-Type": kind}
        link = http.client.HTTPSConnection(HOST, self.port, timeout=60, context=context)
        with closing(link):
            link.request(method, path, body and json.dumps(body), headers)
            answer = link.getresponse()
            is_json = answer.getheader("Content-Type") == "application/json"
            return answer.status, json.load(answer) if is_json else answer.read().decode()

    def create(self, path, body):
        status, answer = self.request("POST", path, body)
        assert status == 201, answer
        return answer

    def namespace(self, name=None, labels=None):
        """Makes one, with the service account that a controller would add. Returns its name."""
        name = name or f"test-{secrets.token_hex(4)}"
        self.create("/api/v1/namespaces", {"metadata": {"name": name, "labels": labels or {}}})
        self.create(f"/api/v1/namespaces/{name}/serviceaccounts", {"metadata": {"name": "default"}})
        return name

    def kubeconfig_for(self, namespace, service_account):
        """The path of a kubeconfig with only that service account's rights."""
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{service_account}/token"
        token = self.create(path, {"spec": {}})["status"]["token"]
        return self._write_kubeconfig(f"{namespace}.{service_account}", token)

    def _write_kubeconfig(self, name, token):
        cluster = {"server": self.url, "certificate-authority": str(self.tls.ca)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        path = self.directory / f"{name}.kubeconfig"
        path.touch(mode=0o600)
        path.write_text(json.dumps(config))
        return path

    def _command(self):
        settings = {
            "etcd-servers": f"http://{self._etcd.endpoints[0]}",
            "bind-address": HOST,
            "advertise-address": HOST,
            "secure-port": self.port,
            "tls-cert-file": self.tls.server_cert,
            "tls-private-key-file": self.tls.server_key,
            "token-auth-file": self._tokens,
            "authorization-mode": "RBAC",
            "service-account-issuer": "https://kubernetes.default.svc",
            "service-account-key-file": self.tls.client_cert,
            "service-account-signing-key-file": self.tls.client_key,
            "service-cluster-ip-range": "10.96.0.0/16",
            # A loopback address is not allowed in the `kubernetes` Service's endpoints.
            "endpoint-reconciler-type": "none",
            # A webhook behind a Service then fails at once, and nothing dials a cluster IP.
            "enable-aggregator-routing": "true",
            "enable-priority-and-fairness": "false",
            "profiling": "false",
        }
        options = [f"--{name}={value}" for name, value in settings.items()]
        return [program("kubernetes-server", "kube-apiserver"), *options]

    def _serving(self):
        paths = ("/readyz", "/api/v1/namespaces/default")
        return all(self.request("GET", path)[0] == 200 for path in paths)
