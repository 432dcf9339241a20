"""What a directory has to do for itself, which a storage service would do for it."""

import asyncio
import errno
import os
import threading
from pathlib import Path

import pytest

from perdure_sidecar.payloads.protocol import BlobUnavailable
from perdure_sidecar.payloads.targets import local


@pytest.fixture
def root(tmp_path):
    return tmp_path / "root"


@pytest.fixture
async def target(root):
    opened = local.LocalTarget(root)
    yield opened
    await opened.close()


async def test_the_file_is_synced_before_it_has_its_name_and_directories_after(
    target, root, monkeypatch
):
    path, synced = root / "a/b/c", []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append((os.fstat(fd), path.exists())))
    await target.put("a/b/c", b"four")
    order = [(status.st_ino, named) for status, named in synced]
    assert order[0] == (path.stat().st_ino, False)
    assert synced[0][0].st_size == 4
    assert order[1:5] == [(directory.stat().st_ino, True) for directory in path.parents[:4]]


async def test_a_full_disk_leaves_nothing(target, root, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(BlobUnavailable, match="No space left"):
        await target.put("a/b/c", b"x")
    assert list(root.iterdir()) == []


async def test_a_hung_disk_times_out_while_the_loop_runs(target, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(os, "fsync", lambda _: released.wait(60))
    monkeypatch.setattr(local, "TIMEOUT_SECONDS", 0.05)
    with pytest.raises(BlobUnavailable, match="no answer"):
        await target.put("a", b"x")
    released.set()


async def test_a_put_outlasts_a_delete_that_prunes_its_directory(target, root, monkeypatch):
    touch, pruned = Path.touch, []

    def prune_first(path, **options):
        if len(pruned) < 3:
            path.parent.rmdir()
            pruned.append(path)
        touch(path, **options)

    monkeypatch.setattr(Path, "touch", prune_first)
    await target.put("a/b/c", b"x")
    assert len(pruned) == 3
    assert (root / "a/b/c").read_bytes() == b"x"


async def test_puts_and_deletes_in_one_directory_leave_it_empty(target, root):
    async def churn(key):
        for _ in range(20):
            await target.put(key, b"x")
            assert await target.get(key) == b"x"
            await target.delete(key)

    await asyncio.gather(*(churn(f"a/b/c/{number}") for number in range(4)))
    assert list(root.iterdir()) == []


async def test_listing_removes_what_crashes_left_and_nothing_else(target, root):
    old, young = (root / f"a/{age}/{local.UNFINISHED}1" for age in ("old", "young"))
    foreign = root / "a/not ours"
    for path in (old, young, foreign):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"part")
    (root / "a/empty/too").mkdir(parents=True)
    for path in (old, foreign):
        os.utime(path, (0, 0))
    assert [blob async for blob in target.list("a/")] == []
    assert sorted((root / "a").rglob("*")) == [foreign, young.parent, young]


async def test_a_root_that_is_absent_or_a_file_says_so(target, root):
    with pytest.raises(BlobUnavailable, match=r"does not exist.*mounted"):
        await target.get("a/b")
    root.write_text("")
    with pytest.raises(BlobUnavailable, match="Not a directory"):
        await target.put("a/b", b"x")


async def test_a_directory_that_cannot_be_read_hides_no_other(target, root, monkeypatch, caplog):
    for name in "abc":
        await target.put(f"top/{name}/blob", b"")
    scandir = os.scandir

    def denying(path):
        if path == root / "top/b":
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        return scandir(path)

    with monkeypatch.context() as patched:
        patched.setattr(os, "scandir", denying)
        assert {blob.key async for blob in target.list("top/")} == {"top/a/blob", "top/c/blob"}
    assert "top/b" in caplog.text
