"""A sidecar whose state database holds rows that it cannot read."""

import sqlite3
from contextlib import closing

from perdure.wire import state_pb2 as st
from tests.support.http import call
from tests.support.hub import Hub, refused
from tests.support.raw_worker import RawWorker, finish
from tests.support.sidecar import Sidecar
from tests.support.unreadable_rows import UNREADABLE


def edit(sidecar, instance_id, change, *values):
    with closing(sqlite3.connect(sidecar.data_dir / "state.db")) as database, database:
        update = f"UPDATE perdure_instances SET {change} WHERE instance_id = ?"
        database.execute(update, (*values, instance_id))


def test_other_workflows_go_on_and_the_damaged_can_be_listed_purged_and_repaired(tmp_path):
    ids = ["newer", "new-reason", "purged", "repaired", "unfenced", "healthy"]
    with Sidecar(tmp_path) as sidecar:
        with Hub(sidecar.grpc_address) as hub:
            for instance_id in ids:
                hub.start("order", instance_id=instance_id)
        sidecar.stop()
        edit(sidecar, "newer", "header = ?", UNREADABLE["newer format"]["header"])
        unknown_stall = st.Header(format=1, begun=True, stall=st.Stall(reason=99))
        edit(sidecar, "new-reason", "status = 8, header = ?", unknown_stall.SerializeToString())
        edit(sidecar, "new-reason", "stall_reason = 99, needs_worker = 0")
        edit(sidecar, "purged", "status = 99")
        edit(sidecar, "repaired", "name = x'ff'")
        edit(sidecar, "unfenced", "version = 'x'")
        sidecar.start()

        with RawWorker(sidecar.grpc_address) as worker:
            worker.turn("healthy").answer(finish("done"))
            assert worker.output("healthy") == "done"
            page = call(sidecar.http_port, "GET", "/perdure/v1/instances").body["instances"]
            listed = {row["id"]: row for row in page}
            assert "Upgrade this sidecar" in listed["newer"]["failureMessage"]
            assert listed["new-reason"]["stallReason"] == "99"
            assert listed["repaired"]["stallReason"] == "STATE_UNREADABLE"
            assert "name" in listed["repaired"]["failureMessage"]
            assert worker.state("purged").failureDetails.errorType == "STATE_UNREADABLE"
            assert worker.purge("purged") == 1
            with refused("UNAVAILABLE", "backup"):
                worker.purge("unfenced")
        assert sidecar.metric("unreadable_row_count", cause="damaged") >= 3
        assert sidecar.metric("unreadable_row_count", cause="newer_format") >= 1

        sidecar.stop()
        edit(sidecar, "repaired", "name = 'order'")
        sidecar.start()
        with RawWorker(sidecar.grpc_address) as worker:
            worker.turn("repaired").answer(finish("done"))
            assert worker.output("repaired") == "done"
