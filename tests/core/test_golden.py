"""A database written in format 1 opens, and its instances finish, in every later release.

If this fails, the change has made users' data unreadable. Fix the change and never the fixture.
"""

import asyncio
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from perdure_sidecar.core.records import Section, Status, Write
from perdure_sidecar.core.restore import restore
from perdure_sidecar.core.view import view
from perdure_sidecar.stores.sqlite import files
from perdure_sidecar.stores.sqlite.store import SqliteStore
from tests.core import driver as do
from tests.recovery.lab import both_paths, simulated
from tests.simulation.loop import until

STATUSES = {
    "pending": Status.PENDING,
    "scheduled": Status.PENDING,
    "working": Status.RUNNING,
    "suspended": Status.SUSPENDED,
    "sleeping": Status.RUNNING,
    "waiting": Status.RUNNING,
    "signalled": Status.RUNNING,
    "stalled": Status.STALLED,
    "continued": Status.RUNNING,
    "parent": Status.RUNNING,
    "parent:0001": Status.PURGED,
    "parent:0002": Status.RUNNING,
    "completed": Status.COMPLETED,
    "failed": Status.FAILED,
    "terminated": Status.TERMINATED,
}
OUTPUTS = {
    "pending": ["0"],
    "working": ["stored", "1"],
    "suspended": ["in the inbox"],
    "waiting": "yes",
    "signalled": "once",
    "stalled": "after the stall",
    "continued": ["first"],
    "parent": [["stored"], ["c1-0"], ["c2-0"], ["first-0"], ["second-0"]],
}


@pytest.fixture(scope="module")
def snapshots(tmp_path_factory):
    location = files.embedded(tmp_path_factory.mktemp("golden"))
    with closing(sqlite3.connect(location.path)) as database:
        database.executescript(Path(__file__).with_name("format_1.sql").read_text())

    async def read():
        store = await SqliteStore.open(location, "default", do.APP)
        try:
            return {i: await store.load(i, tuple(Section)) for i in STATUSES}
        finally:
            await store.close()

    return asyncio.run(read())


def test_every_instance_is_read_as_it_was_written(snapshots):
    instances = {i: restore(snapshot) for i, snapshot in snapshots.items()}
    assert {i: instance.summary.status for i, instance in instances.items()} == STATUSES
    assert [instance.damage for instance in instances.values()] == [None] * len(STATUSES)

    states = {i: view(instance.summary, instance.details) for i, instance in instances.items()}
    assert (states["completed"].input.value, states["completed"].output.value) == (
        '{"steps": 0}',
        "[]",
    )
    assert states["failed"].failureDetails.errorType == "KeyError"
    assert states["stalled"].failureDetails.errorType == "VERSION_NOT_AVAILABLE"
    assert states["parent:0002"].parentInstanceId.value == "parent"


def test_a_stored_receipt_still_answers_its_repeat(snapshots):
    core = do.Core()
    core.instances["signalled"] = restore(snapshots["signalled"])
    draft = core.draft("signalled")
    assert not do.apply(draft, core.with_receipt(do.event(), "receipt")).error
    assert not draft.changed


@both_paths
@simulated()
async def test_every_instance_finishes(lab, snapshots, fast_path):
    [sidecar] = await lab.deploy(fast_path=fast_path)
    sidecar.kill()
    for instance_id, (summary, sections) in snapshots.items():
        entries = [(s, n, data) for s in sorted(sections) for n, data in sections[s].items()]
        await lab.store.commit(Write(instance_id, None, summary, put=tuple(entries)))
    sidecar.start()
    await lab.balanced()

    await lab.call("resume", "suspended", None)
    await lab.approve("waiting")
    await lab.call("raise_event", "continued", "item", '"last"')
    assert await lab.outputs(OUTPUTS, within=2) == list(OUTPUTS.values())
    assert (lab.status("scheduled"), lab.status("sleeping")) == (Status.PENDING, Status.RUNNING)
    assert await lab.outputs(["scheduled", "sleeping"], within=30) == [["0"], "after"]

    assert lab.body_starts("working") == lab.body_starts("parent:0002") == [1]
    assert lab.body_starts("suspended") == lab.body_starts("parent:0001") == []
    assert lab.body_starts("continued") == [1, 1]  # The first execution's straggler too.
    assert lab.status("completed") == Status.COMPLETED
    await until(lambda: "completed" not in lab.store.rows, within=71)
    assert lab.store.unsettled() == []
