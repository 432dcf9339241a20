"""Reads a `bindings.gcp.bucket` Component."""

import json
from typing import TYPE_CHECKING

from obstore.store import GCSStore

from perdure_sidecar.payloads.targets import bucket
from perdure_sidecar.stores.metadata import Metadata

if TYPE_CHECKING:
    from obstore.store import GCSConfig

_NO_FEDERATION = (
    "Workload identity federation by an external_account file is not supported, and neither is "
    "impersonation. Use the identity of the GKE pod or the instance, or a service account's key."
)
_BAD_KEY = (
    "its credentials cannot be read. Copy private_key whole from the service account's key file."
)
_BAD_DEFAULTS = (
    "the credentials that a GOOGLE_ variable or gcloud provides cannot be read. Their file must be "
    f"of the type service_account or authorized_user. {_NO_FEDERATION}"
)


def open_gcs(settings: Metadata) -> bucket.BucketTarget:
    name = bucket.read_name(settings, "bucket")
    url = bucket.read_endpoint(settings, settings.text("endpoint") or "storage.googleapis.com")
    config: GCSConfig = {"base_url": url.geturl(), "skip_signature": False}
    if account := _service_account(settings):
        config["service_account_key"] = account
    with bucket.refusing(settings, _BAD_KEY if account else _BAD_DEFAULTS):
        store = GCSStore(
            name,
            config=config,
            client_options=bucket.client_options(allow_http=url.scheme == "http"),
            retry_config=bucket.retries(),
        )
    return bucket.BucketTarget(store, f"the Cloud Storage bucket {name} at {url.netloc}")


def _service_account(settings: Metadata) -> str | None:
    """None leaves it to Application Default Credentials."""
    if settings.text("type") not in ("", "service_account"):
        raise settings.refusal(f"type is not service_account. {_NO_FEDERATION}")
    account = {
        # A key that was pasted from its JSON file still has that file's escapes.
        "private_key": settings.text("private_key", "privateKey").replace("\\n", "\n"),
        "private_key_id": settings.text("private_key_id", "privateKeyID"),
        "client_email": settings.text("client_email", "clientEmail"),
    }
    if not any(account.values()):
        return None
    if absent := [key for key, value in account.items() if not value]:
        raise settings.refusal(
            f"its service account has no {' and no '.join(absent)}. Copy that from the key file."
        )
    return json.dumps(account)
