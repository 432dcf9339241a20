"""Refuses a state store or an offload target that would be lost with the pod."""

import re
from collections.abc import Sequence
from pathlib import Path

from perdure.manifests import ResolvedComponent
from perdure.manifests.checks.blob_stores import DIRECTORY
from perdure.manifests.problems import listed
from perdure_sidecar.stores.metadata import Metadata
from perdure_sidecar.stores.protocol import StoreUnusable
from perdure_sidecar.stores.sqlite import files

MOUNT_TABLE = Path("/proc/self/mountinfo")

_EXAMPLE = """\
  apiVersion: dapr.io/v1alpha1
  kind: Component
  metadata: {{name: workflow-state, namespace: {namespace}}}
  spec:
    type: state.postgresql
    version: v2
    metadata:
    - {{name: connectionString, secretKeyRef: {{name: postgres, key: connectionString}}}}
    - {{name: actorStateStore, value: "true"}}
  scopes: ["{app_id}"]"""


def require_durable(
    store: ResolvedComponent | None, unmarked: Sequence[str], *, app_id: str, namespace: str
) -> None:
    """`unmarked` names the app's state Components that lack the mark. Raises `StoreUnusable`."""
    if store is None:
        cause = (
            f"No Component in the namespace {namespace} is marked actorStateStore and has the app "
            f"{app_id} in its scopes"
        )
        remedy = f"Add that mark to {listed(unmarked)}, or apply" if unmarked else "Apply"
    elif store.type == "state.in-memory":
        cause, remedy = f"The Component {store.name} keeps state in memory", "In its place, apply"
    elif store.type == "state.sqlite":
        location = files.from_metadata(Metadata(store.type, store.metadata))
        if location and _on_a_volume(location.path.resolve()):
            return
        cause = f"The Component {store.name} keeps its SQLite database on no persistent volume"
        remedy = "Put it on one that dapr.io/volume-mounts-rw names or, in its place, apply"
    else:
        return
    raise StoreUnusable(
        f"{cause}, so workflows would be lost with this pod. {remedy} a Component like this:\n"
        + _EXAMPLE.format(app_id=app_id, namespace=namespace)
    )


def require_durable_target(target: ResolvedComponent) -> None:
    """Raises `StoreUnusable`. One that is in memory has been refused with the manifests."""
    settings = Metadata(target.type, target.metadata)
    if target.type == DIRECTORY:
        path = Path(settings.text("rootPath").replace("\0", ""))
    elif target.type == "state.sqlite" and (location := files.from_metadata(settings)):
        path = location.path
    else:
        return
    if not _on_a_volume(path.resolve()):
        raise StoreUnusable(
            f"The Component {target.name} keeps payloads on no persistent volume, so they would be "
            "lost with this pod. Put them on one that dapr.io/volume-mounts-rw names and that all "
            "of the app's pods share, or offload to a bucket, PostgreSQL or Redis."
        )


def _on_a_volume(path: Path) -> bool:
    deepest, durable = Path("/"), False
    for line in MOUNT_TABLE.read_text(errors="surrogateescape").splitlines():
        mount, _, filesystem = line.partition(" - ")
        source, escaped = mount.split(" ")[3:5]
        point = Path(re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), escaped))
        if path.is_relative_to(point) and point.is_relative_to(deepest) and point != Path("/"):
            in_memory = filesystem.split(" ")[0] in ("tmpfs", "ramfs")
            deepest, durable = point, not in_memory and "kubernetes.io~empty-dir" not in source
    return durable
