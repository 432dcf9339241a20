"""Chooses and opens the target that a binding Component describes."""

from collections.abc import Mapping

from perdure.manifests.checks.blob_stores import BINDINGS
from perdure_sidecar.payloads.protocol import Target
from perdure_sidecar.payloads.targets.local import LocalTarget
from perdure_sidecar.stores.metadata import Metadata
from perdure_sidecar.stores.protocol import StoreUnusable


def open_bucket(kind: str, metadata: Mapping[str, str]) -> Target:
    """`metadata` has lower-case keys and no references. Raises `StoreUnusable`.

    Nothing is contacted, so a wrong address or password shows on first use. The cloud driver is
    imported only if it is needed.
    """
    settings = Metadata(kind, metadata)
    match kind:
        case "bindings.localstorage":
            return LocalTarget.from_metadata(settings)
        case "bindings.aws.s3":
            from perdure_sidecar.payloads.targets.s3 import open_s3

            return open_s3(settings)
        case "bindings.gcp.bucket":
            from perdure_sidecar.payloads.targets.gcs import open_gcs

            return open_gcs(settings)
        case "bindings.azure.blobstorage":
            from perdure_sidecar.payloads.targets.azure import open_azure

            return open_azure(settings)
    raise StoreUnusable(
        f"Perdure cannot keep payloads in {kind!r}. "
        f"Use a state store or one of {', '.join(BINDINGS)}."
    )
