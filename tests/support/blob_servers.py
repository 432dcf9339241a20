"""Real SeaweedFS (S3) and Azurite (Azure Blob Storage) on loopback, as context managers.

Each checks credentials, starts with one empty bucket called `bucket`, and has `kind`,
`component_metadata()`, `new_bucket()` and `keys()`, besides what `servers` gives every server.
"""

import base64
import hmac
import http.client
import itertools
import json
import os
import shutil
import subprocess
from contextlib import closing
from functools import cache
from pathlib import Path
from urllib.parse import urlencode

import obstore
from obstore.exceptions import BaseError
from obstore.store import AzureStore, S3Store

from tests.support.server_install import cache_directory, locked, program
from tests.support.servers import HOST, _Server, free_port

AZURITE = "3.37.0"
_CLIENT = {"client_options": {"allow_http": True}, "retry_config": {"max_retries": 0}}


class _BlobServer(_Server):
    """Subclasses give `client(bucket)`, which owes nothing to the code under test."""

    bucket = "payloads"

    def __init__(self, directory):
        super().__init__(directory)
        self._buckets = itertools.count(1)

    def new_bucket(self):
        name = f"bucket-{next(self._buckets)}"
        assert self._create(name)
        return name

    def keys(self, prefix="", *, bucket=None):
        listing = obstore.list(self.client(bucket or self.bucket), prefix or None)
        return sorted(item["path"] for item in listing.collect())

    def _serving(self):
        return self._takes_writes(self.bucket)

    def _takes_writes(self, bucket):
        if not self._create(bucket):
            return False
        try:
            client = self.client(bucket)
            obstore.put(client, "ready", b"x" * 4096)
            obstore.delete(client, "ready")
        except BaseError:
            return False
        return True


class SeaweedFS(_BlobServer):
    kind = "bindings.aws.s3"
    access_key = "test-access-key"
    secret_key = "test-secret-key"

    def __init__(self, directory):
        super().__init__(directory)
        roles = ("master", "volume", "filer")
        self._ports = {f"{r}.port{end}": free_port() for r in roles for end in ("", ".grpc")}
        self._ports |= {"s3.port": self.port, "s3.port.grpc": free_port(), "s3.port.iceberg": 0}

    def component_metadata(self, bucket=None):
        return {
            "bucket": bucket or self.bucket,
            "region": "us-east-1",
            "endpoint": f"http://{self.address}",
            "forcePathStyle": "true",
            "accessKey": self.access_key,
            "secretKey": self.secret_key,
        }

    def client(self, bucket):
        return S3Store(
            bucket,
            region="us-east-1",
            aws_endpoint_url_s3=f"http://{self.address}",
            access_key_id=self.access_key,
            secret_access_key=self.secret_key,
            **_CLIENT,
        )

    def close(self):
        super().close()
        for port in self._ports.values():
            for socket in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                socket.unlink(missing_ok=True)

    def _serving(self):
        # A new master makes one volume and then no other for about 15 s, and writes wait for that.
        return super()._serving() and self._takes_writes("second")

    def _create(self, bucket):
        return _status(self._ports["filer.port"], "POST", f"/buckets/{bucket}/") in (201, 409)

    def _command(self):
        # No "Admin", for whom SeaweedFS would create a missing bucket, which S3 does not.
        identity = {
            "name": "tests",
            "credentials": [{"accessKey": self.access_key, "secretKey": self.secret_key}],
            "actions": ["Read", "Write", "List"],
        }
        identities = self.directory / "identities.json"
        identities.write_text(json.dumps({"identities": [identity]}))
        settings = self._ports | {
            "dir": self.directory,
            "ip": HOST,
            "ip.bind": HOST,
            "master.telemetry": "false",
            "master.peers": "none",
            "master.volumeSizeLimitMB": 256,
            "volume.max": 1000,
            "volume.minFreeSpace": "0",
            "s3": "true",
            "s3.config": identities,
        }
        options = [f"-{name}={value}" for name, value in settings.items()]
        return [program("seaweedfs", "weed"), "server", *options]


class Azurite(_BlobServer):
    """It saves its index only now and then, so `kill()` may lose what was written last."""

    kind = "bindings.azure.blobstorage"
    account = "testaccount"
    account_key = base64.b64encode(b"test-account-key").decode()

    def component_metadata(self, bucket=None):
        return {
            "containerName": bucket or self.bucket,
            "accountName": self.account,
            "accountKey": self.account_key,
            "endpoint": f"http://{self.address}",
        }

    def client(self, bucket):
        return AzureStore(
            bucket,
            account_name=self.account,
            account_key=self.account_key,
            endpoint=f"http://{self.address}/{self.account}",
            **_CLIENT,
        )

    def shared_access_signature(self):
        grant = {"sp": "rwdlc", "ss": "b", "srt": "sco", "st": "", "se": "2100-01-01T00:00:00Z"}
        grant |= {"sip": "", "spr": "", "sv": "2019-12-12"}
        signed = "\n".join([self.account, *grant.values(), ""]).encode()
        digest = hmac.digest(base64.b64decode(self.account_key), signed, "sha256")
        return urlencode({k: v for k, v in grant.items() if v} | {"sig": base64.b64encode(digest)})

    def _create(self, bucket):
        path = f"/{self.account}/{bucket}?restype=container&{self.shared_access_signature()}"
        return _status(self.port, "PUT", path) in (201, 409)

    def _command(self):
        return [
            *("env", f"AZURITE_ACCOUNTS={self.account}:{self.account_key}"),
            *(program("nodejs", "node"), _azurite()),
            *("--blobHost", HOST, "--blobPort", self.port, "--location", self.directory),
            *("--disableTelemetry", "--silent"),
        ]


def _status(port, method, path):
    with closing(http.client.HTTPConnection(HOST, port, timeout=30)) as link:
        link.request(method, path)
        return link.getresponse().status


@cache
def _azurite():
    """Installs it from npm, once for each machine and user."""
    npm = program("nodejs", "npm")
    prefix = cache_directory() / f"azurite-{AZURITE}"
    complete = prefix / ".complete"
    with locked(cache_directory() / "azurite.lock"):
        if not complete.exists():
            shutil.rmtree(prefix, ignore_errors=True)
            prefix.mkdir()
            quiet = ("--ignore-scripts", "--no-audit", "--no-fund", "--no-update-notifier")
            subprocess.run(
                [npm, "install", "--prefix", prefix, *quiet, f"azurite@{AZURITE}"],
                env=os.environ | {"PATH": f"{npm.parent}{os.pathsep}{os.environ['PATH']}"},
                check=True,
                timeout=900,
            )
            complete.touch()
    return prefix / "node_modules" / ".bin" / "azurite-blob"
