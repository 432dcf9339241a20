"""Reads a `bindings.aws.s3` Component."""

import ipaddress
import logging
import os
import re
from typing import TYPE_CHECKING
from urllib.parse import SplitResult

from obstore.store import S3Store

from perdure_sidecar.payloads.targets import bucket
from perdure_sidecar.stores.metadata import Metadata

if TYPE_CHECKING:
    from obstore.store import S3Config, S3Credential, S3CredentialProvider

log = logging.getLogger(__name__)

_ARCHIVES = ("GLACIER", "DEEP_ARCHIVE")


def open_s3(settings: Metadata) -> bucket.BucketTarget:
    name = bucket.read_name(settings, "bucket")
    for key in ("assumeRoleArn", "trustAnchorArn", "trustProfileArn"):
        if settings.text(key):
            raise settings.refusal(
                f"{key} is not supported. Give the role to the pod or the instance and leave the "
                "key out, or use accessKey and secretKey."
            )
    address = (
        settings.text("endpoint")
        or os.environ.get("AWS_ENDPOINT_URL_S3")
        or os.environ.get("AWS_ENDPOINT_URL")
    )
    region = _region(settings, default="us-east-1" if address else "")
    domain = "amazonaws.com.cn" if region.startswith("cn-") else "amazonaws.com"
    scheme = "http" if settings.flag("disableSSL") else "https"
    url = bucket.read_endpoint(settings, address or f"https://s3.{region}.{domain}", scheme)
    by_host = not settings.flag("forcePathStyle") and _fits_in_host(name, url)
    endpoint = (url._replace(netloc=f"{name}.{url.netloc}") if by_host else url).geturl()

    verify = not settings.flag("insecureSSL")
    if not verify:
        log.warning(
            "insecureSSL is set, so anybody on the network can pose as the payload bucket",
            extra={"bucket": name},
        )
    config: S3Config = {
        "region": region,
        "endpoint": endpoint,
        "aws_endpoint_url_s3": endpoint,  # Or the environment's would take precedence.
        "virtual_hosted_style_request": by_host,
        "skip_signature": False,
        "disable_bulk_delete": True,
    }
    with bucket.refusing(settings, "its settings were rejected. Check the AWS_ variables too."):
        store = S3Store(
            name,
            config=config,
            client_options=bucket.client_options(allow_http=url.scheme == "http", verify=verify),
            retry_config=bucket.retries(),
            credential_provider=_credentials(settings),
        )
    storage_class = _storage_class(settings)
    return bucket.BucketTarget(
        store,
        f"the S3 bucket {name} at {url.netloc}",
        {"Storage-Class": storage_class} if storage_class else None,
    )


def _region(settings: Metadata, default: str) -> str:
    region = (
        settings.text("region", "awsRegion")
        or os.environ.get("AWS_REGION")
        or os.environ.get("AWS_DEFAULT_REGION")
        or default
    )
    if not re.fullmatch("[A-Za-z0-9_-]+", region):
        raise settings.refusal("region is missing or not a name. Set it like eu-west-1.")
    return region


def _fits_in_host(name: str, url: SplitResult) -> bool:
    """As in the AWS SDKs. A wildcard certificate does not cover a name that has dots."""
    try:
        ipaddress.ip_address(url.hostname or "")
    except ValueError:
        return bool(re.fullmatch("[a-z0-9-]{3,63}", name))
    return False


def _credentials(settings: Metadata) -> "S3CredentialProvider | None":
    """None leaves it to the environment. Otherwise no part of them is taken from there."""
    key, secret, token = map(settings.text, ("accessKey", "secretKey", "sessionToken"))
    if not (key or secret or token):
        return None
    if not (key and secret):
        raise settings.refusal(
            "accessKey and secretKey go together, and one is empty. Set both, "
            "or neither to use the identity of the pod or the instance."
        )
    bucket.check_header_safe(settings, "accessKey", key)
    bucket.check_header_safe(settings, "sessionToken", token)
    credential: S3Credential = {
        "access_key_id": key,
        "secret_access_key": secret,
        "token": token or None,
        "expires_at": None,
    }
    return lambda: credential


def _storage_class(settings: Metadata) -> str:
    chosen = settings.text("storageClass").upper()
    if chosen in _ARCHIVES or not re.fullmatch("[A-Z0-9_]*", chosen):
        raise settings.refusal(
            "storageClass is not a class whose objects can be read at once. Use STANDARD."
        )
    return chosen
