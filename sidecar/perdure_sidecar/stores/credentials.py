"""Tells a Component's credentials, which may change under a running sidecar, from the rest."""

from perdure.manifests import ResolvedComponent
from perdure_sidecar.stores.metadata import Metadata

_CREDENTIALS = {
    "state.postgresql": "user password",
    "state.redis": "redisUsername redisPassword sentinelUsername sentinelPassword "
    "clientCert clientKey",
    "bindings.aws.s3": "accessKey secretKey sessionToken",
    "bindings.gcp.bucket": "private_key privateKey private_key_id privateKeyID "
    "client_email clientEmail client_id clientID client_x509_cert_url",
    "bindings.azure.blobstorage": "accountKey storageAccessKey accessKey storageAccountKey "
    "SharedAccessSignature azureClientId spnClientId clientId "
    "azureClientSecret spnClientSecret clientSecret",
}
"""By type: the names of settings, and of the parts of a connection string."""


def same_but_for_credentials(first: ResolvedComponent, second: ResolvedComponent) -> bool:
    """Raises `StoreUnusable` if a connection string cannot be read."""
    return _without_credentials(first) == _without_credentials(second)


def _without_credentials(component: ResolvedComponent) -> object:
    settings = dict(component.metadata)
    parts: dict[str, str] = {}
    if component.type == "state.postgresql":
        from perdure_sidecar.stores.postgres.settings import connection_options

        parts = connection_options(Metadata(component.type, component.metadata))
        settings = {k: v for k, v in settings.items() if k not in ("connectionstring", "url")}
    elif component.type == "bindings.azure.blobstorage":
        parts = azure_connection_parts(settings.pop("connectionstring", ""))
    credentials = _CREDENTIALS.get(component.type, "").lower().split()
    kept = [{k: v for k, v in each.items() if k not in credentials} for each in (settings, parts)]
    return component.type, component.version, kept


def azure_connection_parts(text: str) -> dict[str, str]:
    """By their names in lower case."""
    pairs = (part.partition("=") for part in text.split(";"))
    return {name.strip().lower(): value for name, _, value in pairs if name.strip()}
