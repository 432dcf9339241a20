"""Reads a `bindings.azure.blobstorage` Component."""

import base64
from typing import TYPE_CHECKING

from obstore.store import AzureStore

from perdure_sidecar.payloads.targets import bucket
from perdure_sidecar.stores.credentials import azure_connection_parts
from perdure_sidecar.stores.metadata import Metadata

if TYPE_CHECKING:
    from obstore.store import AzureConfig, AzureCredential

_ACCOUNT = ("accountName", "storageAccount", "storageAccountName")
_KEY = ("accountKey", "storageAccessKey", "accessKey", "storageAccountKey")
_CONTAINER = ("containerName", "container", "storageAccountContainer")
_ENDPOINT = ("endpoint", "storageEndpoint", "storageAccountEndpoint")
_CLOUD = ("azureEnvironment", "azureCloud")
_CLOUDS = {
    "azurepublic": ("core.windows.net", "login.microsoftonline.com"),
    "azurechina": ("core.chinacloudapi.cn", "login.chinacloudapi.cn"),
    "azureusgovernment": ("core.usgovcloudapi.net", "login.microsoftonline.us"),
}
_UNSUPPORTED = (
    "azureCertificate",
    "azureCertificateFile",
    "spnCertificate",
    "spnCertificateFile",
    "azureAuthMethods",
    "azureAuthMethod",
)


def open_azure(settings: Metadata) -> bucket.BucketTarget:
    container = bucket.read_name(settings, *_CONTAINER)
    if settings.text("publicAccessLevel").lower() not in ("", "none"):
        raise settings.refusal(
            "publicAccessLevel would let anybody read the payloads. "
            "Use a private container, and set it to none."
        )
    cloud = (settings.text(*_CLOUD) or "AzurePublic").lower().removesuffix("cloud")
    if cloud not in _CLOUDS:
        raise settings.refusal(
            "azureEnvironment, or azureCloud, is unknown. "
            "Use AzurePublicCloud, AzureChinaCloud or AzureUSGovernmentCloud."
        )
    suffix, authority = _CLOUDS[cloud]

    credential: AzureCredential | None
    if connection := settings.text("connectionString"):
        account, address, credential = _from_connection_string(settings, connection)
    else:
        account = bucket.read_name(settings, *_ACCOUNT)
        base = settings.text(*_ENDPOINT).rstrip("/")
        address = f"{base}/{account}" if base else f"{account}.blob.{suffix}"
        key = settings.text(*_KEY)
        credential = _shared_key(settings, key) if key else None
    url = bucket.read_endpoint(settings, address)

    config: AzureConfig = {} if credential else _identity(settings, authority)
    config["account_name"] = account
    config["endpoint"] = url.geturl()
    config["skip_signature"] = config["use_emulator"] = False
    with bucket.refusing(settings, "its settings were rejected. Check the AZURE_ variables too."):
        store = AzureStore(
            container,
            config=config,
            client_options=bucket.client_options(allow_http=url.scheme == "http"),
            retry_config=bucket.retries(settings.whole_number("retryCount", 3)),
            # A provider outranks whatever the environment holds.
            credential_provider=(lambda: credential) if credential else None,
        )
    return bucket.BucketTarget(store, f"the Azure container {container} at {url.netloc}")


def _from_connection_string(settings: Metadata, text: str) -> "tuple[str, str, AzureCredential]":
    parts = Metadata(settings.kind, azure_connection_parts(text))
    key, signature = parts.text("AccountKey"), parts.text("SharedAccessSignature")
    if not (key or signature):
        raise settings.refusal(
            "connectionString has neither AccountKey nor SharedAccessSignature. "
            "Copy it whole from the storage account."
        )
    address = parts.text("BlobEndpoint")
    # A signature names no account, though the driver wants a name.
    account = bucket.read_name(parts, "AccountName") if key or not address else "unnamed"
    if not address:
        scheme = parts.text("DefaultEndpointsProtocol") or "https"
        address = f"{scheme}://{account}.blob.{parts.text('EndpointSuffix') or 'core.windows.net'}"
    if key:
        return account, address, _shared_key(settings, key)
    return account, address, {"sas_token": signature.removeprefix("?"), "expires_at": None}


def _shared_key(settings: Metadata, key: str) -> "AzureCredential":
    with bucket.refusing(settings, "its account key is not Base64. Copy it again, whole."):
        base64.b64decode(key, validate=True)
    return {"access_key": key, "expires_at": None}


def _identity(settings: Metadata, authority: str) -> "AzureConfig":
    """A service principal, or else the workload's or the machine's own identity."""
    for name in _UNSUPPORTED:
        if settings.text(name):
            raise settings.refusal(
                f"{name} is not supported. Leave it out, and use azureClientSecret, "
                "a workload identity, a managed identity or an account key."
            )
    tenant = settings.text("azureTenantId", "spnTenantId", "tenantId")
    client = settings.text("azureClientId", "spnClientId", "clientId")
    secret = settings.text("azureClientSecret", "spnClientSecret", "clientSecret")
    if secret and not (tenant and client):
        raise settings.refusal("azureClientSecret needs azureTenantId and azureClientId. Set both.")
    config: AzureConfig = {}
    if settings.text(*_CLOUD):
        config["authority_host"] = f"https://{authority}"
    if tenant:
        config["tenant_id"] = tenant
    if client:
        config["client_id"] = client
    if secret:
        config["client_secret"] = secret
        config["credential_type"] = "client_secret"
    return config
