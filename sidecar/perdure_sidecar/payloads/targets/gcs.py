"""Reads a `bindings.gcp.bucket` Component."""

import json
from typing import TYPE_CHECKING

from obstore.store import GCSStore

from perdure_sidecar.payloads.targets import bucket
from perdure_sidecar.stores.metadata import Metadata

if TYPE_CHECKING:
    from obstore.store import GCSConfig


def open_gcs(settings: Metadata) -> bucket.BucketTarget:
    name = bucket.read_name(settings, "bucket")
    url = bucket.read_endpoint(settings, settings.text("endpoint") or "storage.googleapis.com")
    config: GCSConfig = {"base_url": url.geturl(), "skip_signature": False}
    if account := _service_account(settings):
        config["service_account_key"] = account
    problem = (
        "its credentials cannot be read. Copy private_key whole from the service account's key "
        "file, and set either that or a GOOGLE_ variable that names such a file."
    )
    with bucket.refusing(settings, problem):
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
        raise settings.refusal(
            "type is not service_account. Use a service account's key, "
            "or leave the credentials out to use the identity of the pod or the instance."
        )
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
