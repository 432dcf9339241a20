"""A start with the wrong encryption key does no lasting harm."""

from collections import defaultdict

import pytest

from perdure_sidecar.core.errors import Unavailable, WorkflowError
from perdure_sidecar.core.records import Status
from perdure_sidecar.payloads.encryption import AesCipher, EncryptedStore
from perdure_sidecar.stores.memory import MemoryStore
from tests.recovery.lab import simulated
from tests.simulation.audit import Execution
from tests.simulation.loop import until


@simulated()
async def test_under_the_right_key_everything_goes_on(lab):
    [sidecar] = await lab.deploy()
    plain, encrypted = sidecar.link, MemoryStore()

    async def restart_with(key):
        sidecar.kill()
        plain._server = EncryptedStore(encrypted, AesCipher(key * 32), lab.clock)
        sidecar.start()
        await lab.balanced()

    async def reaches(instance_id, status):
        await until(lambda: encrypted._summaries[instance_id].status == status, 65)

    # The audit cannot read this store, so it cannot vouch for what workers replay.
    lab.world.audit.check = lambda holds, what: None
    lab.store.executions = defaultdict(lambda: Execution("", ""))
    await restart_with(b"1")
    await lab.start("done", "parent", {"steps": 1, "child_id": "child"})
    await reaches("done", Status.COMPLETED)
    for instance_id in ("busy", "doomed"):
        await lab.start(instance_id, "chain", {"steps": 1, "seconds": 30}, wait=5)

    await restart_with(b"2")
    await reaches("busy", Status.STALLED)
    with pytest.raises(Unavailable, match="secondaryEncryptionKey"):
        await lab.approve("busy")
    with pytest.raises(WorkflowError, match="encryption key"):
        await lab.call("wait_for_completion", "done", True)
    with pytest.raises(Unavailable, match="owe its parent"):
        await lab.call("purge", "child", False, False)
    assert await lab.call("purge", "child", False, True) == 1
    assert await lab.call("purge", "doomed", True, True) == 1

    await restart_with(b"1")
    await reaches("busy", Status.COMPLETED)
    for instance_id in ("busy", "done"):
        assert (await lab.call("get", instance_id, True)).output.value == '["0"]'
