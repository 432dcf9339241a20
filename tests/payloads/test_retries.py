"""A payload that cannot be stored is retried without end, so no try may leave a copy."""

import gc
import shutil
import tracemalloc
from random import Random

import pytest

from perdure.clock import SystemClock
from perdure.metrics import Registry
from perdure_scheduler.embedded import EmbeddedJobs
from perdure_sidecar.core.errors import PayloadUnavailable
from perdure_sidecar.core.policy import Offload, Policy
from perdure_sidecar.payloads.targets.opening import open_bucket
from perdure_sidecar.runtime.engine import Engine
from perdure_sidecar.runtime.settings import Settings
from perdure_sidecar.stores.memory import MemoryStore
from tests.simulation.clients import request

SIZE = 1 << 20


async def test_failed_tries_are_freed_without_the_collector(tmp_path):
    class BlobStores:
        async def target(self, component):
            return directory

    (root := tmp_path / "blobs").mkdir()
    directory = open_bucket("bindings.localstorage", {"rootpath": str(root)})
    shutil.rmtree(root)
    root.write_text("not a directory")
    clock, settings = SystemClock(), Settings(Policy("orders", offload=Offload("blobs")))
    parts = {"store": MemoryStore(), "jobs": EmbeddedJobs(clock), "blob_stores": BlobStores()}
    engine = Engine(settings, clock=clock, rng=Random(0), registry=Registry(), **parts)
    await engine.start()
    gc.disable()
    tracemalloc.start()
    try:
        for _ in range(20):
            with pytest.raises(PayloadUnavailable):
                await engine.workflows().start(request("w", "flow", "x" * SIZE))
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        gc.enable()
        await engine.close()
    assert held < 5 * SIZE
