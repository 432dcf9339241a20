"""A disk that fills up and a database that is damaged, as the person who runs it sees them."""

import resource
import shutil
from contextlib import contextmanager

import grpc
import pytest

from tests.support import app
from tests.support.app import probe
from tests.support.deployment import Deployment
from tests.support.hub import Hub, new_id, refused
from tests.support.sdk import workers
from tests.support.sidecar import Sidecar
from tests.support.waiting import eventually


@contextmanager
def full_disk(sidecar):
    before = resource.prlimit(sidecar.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(sidecar.pid, resource.RLIMIT_FSIZE, (1, before[1]))
    yield
    if sidecar.running:
        resource.prlimit(sidecar.pid, resource.RLIMIT_FSIZE, before)


def test_a_full_disk_refuses_new_work_and_running_work_goes_on_when_there_is_room(sidecar):
    gate, refused_id = new_id("gate"), new_id()
    with workers(Deployment([sidecar]), app.register), Hub(sidecar.grpc_address) as hub:
        waiting = hub.start("wait")
        with probe.closed(gate):
            working = hub.start("call_each", [["held", gate], ["add_one", 1]])
            probe.holds(gate)
            sleeping = hub.start("sleep", 0.3)
            with full_disk(sidecar):
                probe.open(gate)
                with refused("UNAVAILABLE", "disk"):
                    hub.start("echo", 1, refused_id)
                with refused("UNAVAILABLE", "disk"):
                    hub.raise_event(waiting, "go", "refused")
                with refused("UNAVAILABLE", "disk"):
                    hub.terminate(waiting)
                eventually(lambda: "Free some space" in sidecar.logs)
                assert hub.status(working) == hub.status(waiting) == "RUNNING"

        assert hub.output(working) == [gate, 2]
        assert hub.output(sleeping) >= 0.3
        hub.raise_event(waiting, "go", "accepted")
        assert hub.output(waiting) == "accepted"
        assert hub.state(refused_id) is None
    assert probe.inputs(working) == [gate, 1]
    assert "Traceback" not in sidecar.logs


def test_what_was_acknowledged_before_the_disk_filled_survives_a_kill(sidecar):
    wal_size = (sidecar.data_dir / "state.db-wal").stat().st_size
    room = (wal_size + 1_000_000, resource.RLIM_INFINITY)
    resource.prlimit(sidecar.pid, resource.RLIMIT_FSIZE, room)
    acknowledged, text = [], "x" * 30_000
    with Hub(sidecar.grpc_address) as hub, refused("UNAVAILABLE", "disk"):
        for _ in range(1000):
            acknowledged.append(hub.start("echo", text))
    assert acknowledged

    sidecar.restart()
    with workers(Deployment([sidecar]), app.register), Hub(sidecar.grpc_address) as hub:
        assert sorted(hub.ids()) == sorted(acknowledged)
        assert {hub.output(instance_id) for instance_id in acknowledged} == {text}


def test_a_damaged_database_is_reported_and_left_alone_and_a_backup_restores_it(tmp_path):
    with Sidecar(tmp_path / "sidecar") as sidecar:
        with Hub(sidecar.grpc_address) as hub:
            ids = [hub.start("echo", "x" * 5000) for _ in range(20)]
        assert sidecar.stop() == 0
        backup = shutil.copytree(sidecar.data_dir, tmp_path / "backup")
        database = sidecar.data_dir / "state.db"
        sound = database.read_bytes()

        for damaged in (
            b"not a database" + sound[14:],
            sound[: len(sound) // 2],
            sound[:4096] + b"\xa5" * (len(sound) - 4096),
        ):
            database.write_bytes(damaged)
            printed = len(sidecar.logs)
            sidecar.launch()
            assert sidecar.wait() == 1
            message = sidecar.logs[printed:]
            assert f"{database} is corrupt" in message
            assert "Restore it from a backup" in message
            assert "Traceback" not in message
            assert database.read_bytes() == damaged

        shutil.rmtree(sidecar.data_dir)
        shutil.copytree(backup, sidecar.data_dir)
        sidecar.start()
        with workers(Deployment([sidecar]), app.register), Hub(sidecar.grpc_address) as hub:
            assert {hub.output(instance_id) for instance_id in ids} == {"x" * 5000}


def test_damage_to_one_instances_pages_is_named_and_spares_the_others(tmp_path):
    with Sidecar(tmp_path) as sidecar:
        deployment = Deployment([sidecar])
        with workers(deployment, app.register), Hub(sidecar.grpc_address) as hub:
            damaged, healthy = hub.start("wait", "Z" * 100_000), hub.start("wait")
        assert sidecar.stop() == 0
        database = sidecar.data_dir / "state.db"
        stored = database.read_bytes()
        pages = [stored[start : start + 4096] for start in range(0, len(stored), 4096)]
        database.write_bytes(b"".join(b"\xa5" * 4096 if b"Z" * 4000 in p else p for p in pages))

        sidecar.start()
        with workers(deployment, app.register), Hub(sidecar.grpc_address) as hub:
            with pytest.raises(grpc.RpcError, match=r"corrupt.*Restore it from a backup"):
                hub.history(damaged)
            hub.raise_event(healthy, "go", "fine")
            assert hub.output(healthy) == "fine"
