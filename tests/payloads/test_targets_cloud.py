"""Buckets: how their Components are read, and how they fail.

Whatever makes a call here has an endpoint on loopback and credentials of its own.
"""

import asyncio
import base64
import json
import ssl
import traceback
from contextlib import asynccontextmanager

import pytest
from aiohttp import web
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding, rsa

from perdure_sidecar.payloads.protocol import BlobMissing, BlobUnavailable
from perdure_sidecar.payloads.targets import bucket
from perdure_sidecar.payloads.targets.opening import open_bucket
from perdure_sidecar.stores.protocol import StoreUnusable
from tests.support.server_certificates import Certificates
from tests.support.servers import HOST, free_port

pytestmark = pytest.mark.xdist_group("blobs")

S3, GCS, AZURE = "bindings.aws.s3", "bindings.gcp.bucket", "bindings.azure.blobstorage"
SECRET = "aHVudGVyMiEh"
LOCAL = f"http://{HOST}:9"
VALID = {
    S3: {"bucket": "pay", "endpoint": LOCAL, "accessKey": "id", "secretKey": SECRET},
    GCS: {
        "bucket": "pay",
        "endpoint": LOCAL,
        "privateKey": SECRET,
        "privateKeyID": "1",
        "clientEmail": "app@example.test",
    },
    AZURE: {"container": "pay", "endpoint": LOCAL, "accountName": "acme", "accountKey": SECRET},
}


def opened(kind, metadata, **changes):
    return open_bucket(kind, {key.lower(): value for key, value in (metadata | changes).items()})


@pytest.fixture(params=["s3", "azure"])
def server(request):
    return request.getfixturevalue(request.param)


@asynccontextmanager
async def answering(handler, tls=None):
    """A scripted endpoint, for what the real servers cannot be made to do."""
    runner = web.ServerRunner(web.Server(handler), shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, HOST, port := free_port(), ssl_context=tls).start()
    try:
        yield f"{'https' if tls else 'http'}://{HOST}:{port}"
    finally:
        await runner.cleanup()


def shown(error):
    return "".join(traceback.format_exception(error))


async def every_call_fails(target, saying):
    calls = (target.put("a/b", b"x"), target.get("a/b"), target.delete("a/b"))
    errors = await asyncio.gather(*calls, anext(target.list("a/")), return_exceptions=True)
    assert [(type(e), saying in str(e)) for e in errors] == [(BlobUnavailable, True)] * 4, errors
    return "".join(map(shown, errors))


async def test_wrong_credentials_are_named_and_not_shown(server):
    target = opened(server.kind, server.component_metadata(), secretKey=SECRET, accountKey=SECRET)
    text = await every_call_fails(target, "access was denied")
    assert SECRET not in text
    assert "http://" not in text


async def test_a_missing_bucket_is_not_a_missing_blob(server):
    target = opened(server.kind, server.component_metadata("absent"))
    await every_call_fails(target, "exist")  # SeaweedFS denies the put, as it may not create one.
    with pytest.raises(BlobUnavailable, match="it does not exist"):
        await target.get("a")


async def test_a_stopped_server_is_unavailable(server):
    metadata = server.component_metadata() | {"endpoint": f"http://{HOST}:{free_port()}"}
    await every_call_fails(opened(server.kind, metadata), "cannot be reached")


async def test_an_untrusted_certificate_is_refused_unless_insecure_ssl_is_set(tmp_path, caplog):
    async def accept(_):
        return web.Response(headers={"ETag": "1"})

    certificates = Certificates.create(tmp_path / "tls")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificates.server_cert, certificates.server_key)
    async with answering(accept, context) as endpoint:
        await every_call_fails(opened(S3, VALID[S3], endpoint=endpoint), "not trusted")
        await opened(S3, VALID[S3], endpoint=endpoint, insecureSSL="true").put("a", b"x")
        assert "insecureSSL" in caplog.text
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("SSL_CERT_FILE", str(certificates.ca))
            await opened(S3, VALID[S3], endpoint=endpoint).put("a", b"x")


async def test_a_silent_server_times_out_and_is_used_again_later(server, monkeypatch):
    target = opened(server.kind, server.component_metadata(server.new_bucket()))
    server.freeze()
    try:
        with monkeypatch.context() as patch:
            patch.setattr(bucket, "TIMEOUT_SECONDS", 0.2)
            await every_call_fails(target, "did not answer")
            with pytest.raises(BlobUnavailable, match="did not answer"):
                await target.put("large", bytes(20 << 20))  # Its size alone allows ten minutes.
    finally:
        server.thaw()
    await target.put("later", b"x")
    assert await target.get("later") == b"x"


async def test_a_slow_transfer_may_outlast_the_timeout_for_silence(monkeypatch):
    monkeypatch.setattr(bucket, "TIMEOUT_SECONDS", 1.5)
    piece, pieces, received = bytes(bucket.READ_BYTES), 20, []

    async def trickle(request):
        if request.method == "HEAD":
            return web.Response(status=404)
        response = web.StreamResponse(headers={"ETag": "1"})
        if request.method == "GET":
            response.content_length = len(piece) * pieces
            await response.prepare(request)
        for _ in range(pieces):
            await asyncio.sleep(0.1)
            if request.method == "GET":
                await response.write(piece)
            else:
                received.append(await request.content.readexactly(len(piece)))
        return response

    async with answering(trickle) as endpoint:
        target = opened(S3, VALID[S3], endpoint=endpoint)
        _, data = await asyncio.gather(target.put("a", piece * pieces), target.get("b"))
    assert [len(data), len(received)] == [len(piece) * pieces, pieces]


async def test_the_component_outranks_the_environment(server, monkeypatch):
    for name in ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT", "AZURE_STORAGE_ENDPOINT"):
        monkeypatch.setenv(name, f"http://{HOST}:{free_port()}")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"):
        monkeypatch.setenv(name, "other")
    monkeypatch.setenv("AZURE_STORAGE_TOKEN", "other")
    target = opened(server.kind, server.component_metadata())
    await target.put("outranks", b"x")
    assert await target.get("outranks") == b"x"


async def test_azure_connection_strings_work_and_their_signature_is_not_shown(azure):
    start = f"BlobEndpoint=http://{azure.address}/{azure.account};"
    signed = f"{start}SharedAccessSignature={azure.shared_access_signature()}"
    for text in (f"{start}AccountName={azure.account};AccountKey={azure.account_key};", signed):
        name = azure.new_bucket()
        target = opened(AZURE, {"container": name, "connectionString": text})
        await target.put("a/b", b"x")
        assert await target.get("a/b") == b"x"
        assert [blob.key async for blob in target.list("a/")] == azure.keys(bucket=name) == ["a/b"]
        if text != signed:  # A delete is a batch, which Azurite cannot authorise by a signature.
            await target.delete("a/b")
            assert azure.keys(bucket=name) == []
    wrong = signed.partition("sig=")[0] + f"sig={SECRET}"
    target = opened(AZURE, {"container": azure.bucket, "connectionString": wrong})
    assert SECRET not in await every_call_fails(target, "access was denied")


async def test_s3_sends_its_session_token_and_storage_class():
    seen = {}

    async def record(request):
        seen.update({name.lower(): value for name, value in request.headers.items()})
        return web.Response(headers={"ETag": "1"})

    async with answering(record) as endpoint:
        changes = {"endpoint": endpoint, "sessionToken": "token", "storageClass": "standard_ia"}
        await opened(S3, VALID[S3], **changes).put("a", b"x")
    assert (seen["x-amz-security-token"], seen["x-amz-storage-class"]) == ("token", "STANDARD_IA")


@pytest.mark.parametrize("line_break", ["\n", "\r\n", "\\n"])
async def test_gcs_signs_as_the_service_account(line_break):
    key, seen = rsa.generate_private_key(65537, 2048), []
    pem = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )

    async def record(request):
        seen.append((request.path, request.headers["Authorization"].removeprefix("Bearer ")))
        return web.Response(status=404, text="<Error><Code>NoSuchKey</Code></Error>")

    async with answering(record) as endpoint:
        text = pem.decode().replace("\n", line_break)
        with pytest.raises(BlobMissing):
            await opened(GCS, VALID[GCS], endpoint=endpoint, private_key=text).get("a/b")
    [(path, token)] = seen
    _, claims, signature = (base64.urlsafe_b64decode(part + "==") for part in token.split("."))
    signed = token.rpartition(".")[0].encode()
    key.public_key().verify(signature, signed, padding.PKCS1v15(), hashes.SHA256())
    assert (path, json.loads(claims)["iss"]) == ("/pay/a/b", "app@example.test")


@pytest.mark.parametrize(
    ("kind", "changes", "endpoint"),
    [
        (S3, {"endpoint": "", "awsRegion": "eu-west-1"}, "https://pay.s3.eu-west-1.amazonaws.com"),
        (S3, {"endpoint": "s3.test:9000"}, "https://pay.s3.test:9000"),
        (S3, {"endpoint": "s3.test", "bucket": "a.b"}, "https://s3.test"),
        (S3, {"endpoint": "s3.test/", "forcePathStyle": "True"}, "https://s3.test"),
        (S3, {"endpoint": "s3.test", "disableSSL": "true"}, "http://pay.s3.test"),
        (S3, {"endpoint": "https://s3.test", "disableSSL": "true"}, "https://pay.s3.test"),
        (S3, {}, LOCAL),
        (AZURE, {}, f"{LOCAL}/acme"),
        (AZURE, {"endpoint": ""}, "https://acme.blob.core.windows.net"),
        (
            AZURE,
            {"endpoint": "", "azureEnvironment": "AzureChinaCloud"},
            "https://acme.blob.core.chinacloudapi.cn",
        ),
        (
            AZURE,
            {"connectionString": f"AccountName=b;AccountKey={SECRET};EndpointSuffix=azure.test"},
            "https://b.blob.azure.test",
        ),
    ],
)
def test_the_address_follows_from_the_component(kind, changes, endpoint):
    store = opened(kind, VALID[kind], **changes).store
    assert store.config["endpoint"] == endpoint
    assert store.client_options["allow_http"] == str(endpoint.startswith("http:")).lower()
    assert store.client_options["allow_invalid_certificates"] == "false"


@pytest.mark.parametrize("key", ["azureEnvironment", "azureCloud"])
@pytest.mark.parametrize("ending", ["", "Cloud"])
@pytest.mark.parametrize(
    ("cloud", "storage", "sign_in"),
    [
        ("AzurePublic", "windows.net", "microsoftonline.com"),
        ("AzureChina", "chinacloudapi.cn", "chinacloudapi.cn"),
        ("AZUREUSGOVERNMENT", "usgovcloudapi.net", "microsoftonline.us"),
    ],
)
def test_each_name_of_an_azure_cloud_moves_storage_and_sign_in(
    key, ending, cloud, storage, sign_in
):
    principal = {"tenantId": "t", "clientId": "c", "clientSecret": SECRET, key: cloud + ending}
    config = opened(AZURE, VALID[AZURE], endpoint="", accountKey="", **principal).store.config
    assert config["endpoint"] == f"https://acme.blob.core.{storage}"
    assert config["authority_host"] == f"https://login.{sign_in}"


@pytest.mark.parametrize("kind", ["external_account", "impersonated_service_account"])
def test_a_federated_google_identity_is_refused_by_name(kind, tmp_path, monkeypatch):
    file = tmp_path / "credentials.json"
    file.write_text(json.dumps({"type": kind, "token_url": LOCAL, "audience": SECRET}))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(file))
    with pytest.raises(StoreUnusable, match="external_account file is not supported") as refusal:
        opened(GCS, {"bucket": "pay", "endpoint": LOCAL})
    assert "private_key" not in str(refusal.value)
    assert SECRET not in shown(refusal.value)


def test_azure_takes_a_service_principal():
    principal = {"azureTenantId": "t", "spnClientId": "c", "azureClientSecret": SECRET}
    config = opened(AZURE, VALID[AZURE], accountKey="", **principal).store.config
    assert [config[k] for k in ("tenant_id", "client_id", "client_secret")] == ["t", "c", SECRET]


@pytest.mark.parametrize(
    ("kind", "changes", "cause"),
    [
        ("bindings.kafka", {}, "cannot keep payloads"),
        ("bindings.localstorage", {}, "rootPath"),
        (S3, {"bucket": ""}, "bucket is missing"),
        (S3, {"bucket": "a/b"}, "plain name"),
        (S3, {"region": "a/b"}, "region"),
        (S3, {"accessKey": ""}, "go together"),
        (S3, {"sessionToken": f"{SECRET}\n{SECRET}"}, "line break"),
        (S3, {"assumeRoleArn": "arn"}, "assumeRoleArn"),
        (S3, {"storageClass": "GLACIER"}, "storageClass"),
        (S3, {"forcePathStyle": "maybe"}, "forcePathStyle"),
        (S3, {"endpoint": f"http://user:{SECRET}@{HOST}"}, "endpoint"),
        (S3, {"endpoint": f"http://{HOST}:port"}, "endpoint"),
        (S3, {"endpoint": f"ftp://{HOST}"}, "endpoint"),
        (GCS, {}, "private_key whole"),
        (GCS, {"clientEmail": ""}, "no client_email"),
        (GCS, {"type": "external_account"}, "service_account"),
        (AZURE, {"container": ""}, "containerName"),
        (AZURE, {"accountName": ""}, "accountName"),
        (AZURE, {"accountKey": f"{SECRET}!"}, "Base64"),
        (AZURE, {"publicAccessLevel": "blob"}, "anybody"),
        (AZURE, {"azureEnvironment": "moon"}, "azureEnvironment"),
        (AZURE, {"connectionString": SECRET}, "neither AccountKey"),
        (AZURE, {"accountKey": "", "azureCertificate": SECRET}, "azureCertificate"),
        (AZURE, {"accountKey": "", "azureClientSecret": SECRET}, "azureTenantId"),
    ],
)
def test_what_cannot_be_honoured_is_refused_without_its_secret(kind, changes, cause):
    with pytest.raises(StoreUnusable, match=cause) as refusal:
        opened(kind, VALID.get(kind, {}), **changes)
    assert SECRET not in shown(refusal.value)
