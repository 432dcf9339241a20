from pathlib import Path

import pytest

from perdure.manifests import Location, ResolvedComponent
from perdure_sidecar.pod.durability import require_durable, require_durable_target
from perdure_sidecar.stores.protocol import StoreUnusable

MOUNTS = r"""1 0 0:50 / / rw - overlay overlay rw
2 1 8:16 / /pod/data rw shared:1 - ext4 /dev/sdb rw
3 1 8:32 / /pod/my\040data rw - xfs /dev/sdc rw
4 2 0:60 / /pod/data/memory rw - tmpfs tmpfs rw
5 1 8:1 /var/lib/kubelet/pods/1/volumes/kubernetes.io~empty-dir/x /pod/scratch rw - ext4 /dev/sda rw
"""


@pytest.fixture(autouse=True)
def mounts(tmp_path, monkeypatch):
    (table := tmp_path / "mountinfo").write_text(MOUNTS)
    monkeypatch.setattr("perdure_sidecar.pod.durability.MOUNT_TABLE", table)


@pytest.fixture
def check():
    def check(target):
        settings = {"connectionstring": target}
        store = ResolvedComponent("state", "state.sqlite", "v1", Location(Path("state")), settings)
        try:
            require_durable(store, (), app_id="orders", namespace="shop")
        except StoreUnusable as error:
            return str(error)
        return "accepted"

    return check


@pytest.mark.parametrize("target", ["/pod/data/a/state.db", "file:/pod/my%20data/state.db"])
def test_sqlite_on_a_volume_is_accepted(check, target):
    assert check(target) == "accepted"


@pytest.mark.parametrize(
    "target",
    [
        *(":memory:", "/pod/state.db", "/pod/database/state.db", "/pod/data/../state.db"),
        *("/pod/data/memory/state.db", "/pod/scratch/state.db"),
    ],
)
def test_sqlite_that_goes_with_the_pod_is_refused(check, target):
    assert "on no persistent volume" in check(target)


@pytest.mark.parametrize(
    ("kind", "key"), [("bindings.localstorage", "rootpath"), ("state.sqlite", "connectionstring")]
)
def test_an_offload_target_on_disk_needs_a_volume(kind, key):
    def target(path):
        return ResolvedComponent("blobs", kind, "v1", Location(Path("blobs")), {key: path})

    require_durable_target(target("/pod/data/blobs"))
    with pytest.raises(StoreUnusable, match="blobs keeps payloads on no persistent volume"):
        require_durable_target(target("/pod/scratch/blobs"))
