"""Writes the fixture of the current stored format: `python -m tests.core.make_golden`.

Run it once, when the format's number is raised. The fixtures of earlier formats never change.
"""

import asyncio
import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from perdure.instants import after
from perdure_sidecar.core.instance import FORMAT
from perdure_sidecar.core.records import Status
from perdure_sidecar.stores.sqlite import files
from perdure_sidecar.stores.sqlite.store import SqliteStore
from tests.core import driver as do
from tests.simulation.workflows import ALL


def play():
    core = do.Core(retention={Status.COMPLETED: 100})

    def begin(instance_id, name, plan):
        core.apply(do.start(name, plan), instance_id)
        core.replay(ALL, instance_id)

    def resolve(instance_id, label):
        core.apply(do.result(next(iter(core[instance_id].ledger.activities)), label), instance_id)

    core.apply(do.start("chain", {"steps": 1}), "pending")
    core.apply(do.start("chain", {"steps": 1}, at=after(core.now, 30)), "scheduled")
    begin("working", "chain", {"steps": 2})
    resolve("working", "stored")
    core.replay(ALL, "working")
    begin("suspended", "chain", {"steps": 1})
    core.apply(do.suspend(), "suspended")
    resolve("suspended", "in the inbox")
    begin("sleeping", "sleeper", 30)
    resolve("sleeping", "before")
    core.replay(ALL, "sleeping")
    begin("waiting", "approval", 0)
    begin("signalled", "approval", 3600)
    core.apply(core.with_receipt(do.event("approve", "once"), "receipt"), "signalled")
    begin("stalled", "approval", 3600)
    core.apply(do.event("approve", "after the stall"), "stalled")
    core.answer(do.finish("STALLED"), instance_id="stalled")
    begin("continued", "collector", [])
    core.apply(do.event("item", "first"), "continued")
    core.replay(ALL, "continued")

    # One child has ended and been purged with its notice unsent, one runs, one is yet to start.
    begin("parent", "family", {"children": 3})
    core.deliver("parent")
    core.replay(ALL, "parent:0001")
    resolve("parent:0001", "stored")
    core.replay(ALL, "parent:0001")
    core.apply(do.purge(), "parent:0001")
    core.deliver("parent", hear_back=False)
    core.replay(ALL, "parent:0002")

    begin("completed", "chain", {"steps": 0})
    begin("failed", "chain", {})
    begin("terminated", "approval", 0)
    core.apply(do.terminate(), "terminated")
    return core.writes


async def dump(writes):
    with tempfile.TemporaryDirectory() as directory:
        location = files.embedded(Path(directory))
        store = await SqliteStore.open(location, "default", do.APP)
        for write in writes:
            await store.commit(write)
        await store.close()
        with closing(sqlite3.connect(location.path)) as database:
            return "\n".join(database.iterdump()) + "\n"


if __name__ == "__main__":
    path = Path(__file__).with_name(f"format_{FORMAT}.sql")
    if path.exists():
        sys.exit(f"{path.name} exists. Users have data like it, so it must stay as it is.")
    path.write_text(asyncio.run(dump(play())))
