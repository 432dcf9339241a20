"""Workflows of six shapes are in mid-flight when a process dies."""

import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.deployment import Deployment
from tests.support.hub import Hub, kinds, only
from tests.support.scale import sized
from tests.support.sidecar import clean_environment
from tests.support.waiting import eventually

SHAPES = ("chain", "fan-out", "timer", "child", "event", "continue")
FEWER = sized(usual=72, full=200)


class Load:
    def __init__(self, sidecar, directory, count):
        self.sidecar, self.directory = sidecar, directory
        self.orders = {f"order-{n}": (SHAPES[n % len(SHAPES)], n) for n in range(count)}
        self.worker = None
        (directory / "journal").touch()

    def start_worker(self):
        self.worker = subprocess.Popen(
            [sys.executable, "-m", "tests.crash.worker", self.sidecar.grpc_address, self.directory],
            cwd=Path(__file__).parents[2],
            env=clean_environment(),
            stdin=subprocess.PIPE,
        )

    def kill_worker(self):
        self.worker.kill()
        self.worker.communicate()

    def journal(self):
        return (self.directory / "journal").read_text().splitlines()

    def get_going(self):
        """Returns with all of them running, at every stage, and with events just acknowledged."""
        self.start_worker()
        Deployment([self.sidecar]).await_workers(1)
        with Hub(self.sidecar.grpc_address) as hub, ThreadPoolExecutor(40) as threads:
            list(threads.map(lambda i: hub.start("order", self.orders[i], i), self.orders))
            (self.directory / "first").touch()
            eventually(lambda: len(self.journal()) >= 1.75 * len(self.orders))
            waiting = [i for i, (shape, _) in self.orders.items() if shape == "event"]
            list(threads.map(lambda i: hub.raise_event(i, "add", 1), waiting))

    def take_stock(self):
        """Called while no worker can run anything."""
        with Hub(self.sidecar.grpc_address) as hub:
            assert {hub.status(instance_id) for instance_id in self.orders} == {"RUNNING"}
            self._histories = {instance_id: hub.history(instance_id) for instance_id in hub.ids()}
        self._runs = len(self.journal())

    def assert_finishes_without_repeating_anything(self):
        (self.directory / "last").touch()
        with Hub(self.sidecar.grpc_address) as hub:
            outputs = {instance_id: hub.output(instance_id) for instance_id in self.orders}
            assert outputs == {i: number + 3 for i, (_, number) in self.orders.items()}
            histories = {instance_id: hub.history(instance_id) for instance_id in hub.ids()}

        for instance_id, history in histories.items():
            asked = [event.eventId for event in history if event.HasField("taskScheduled")]
            assert sorted(done.taskScheduledId for done in only(history, "taskCompleted")) == asked
            shape = self.orders.get(instance_id, ["inner"])[0]
            assert kinds(history).count("eventRaised") == (shape == "event")
            if shape != "continue":
                earlier = self._histories.get(instance_id, [])
                assert history[: len(earlier)] == earlier

        recorded = {
            json.loads(done.result.value)["key"]
            for history in self._histories.values()
            for done in only(history, "taskCompleted")
        }
        run_since = set(self.journal()[self._runs :])
        assert len(recorded) > len(self.orders) / 2
        assert len(run_since) > 0
        assert not recorded & run_since
        assert "Traceback" not in self.sidecar.logs


@pytest.fixture
def load(request, sidecar, tmp_path):
    load = Load(sidecar, tmp_path, getattr(request, "param", FEWER))
    try:
        load.get_going()
        yield load
    finally:
        if load.worker:
            load.kill_worker()


@pytest.mark.parametrize(
    ("flip", "load"),
    [(False, 200), (True, FEWER)],
    ids=["same gate", "gate flipped"],
    indirect=["load"],
)
@pytest.mark.sampled
def test_the_sidecar_is_killed(sidecar, load, flip):
    sidecar.kill()
    # The worker lives on, with old work in hand, and is only held still while stock is taken.
    load.worker.send_signal(signal.SIGSTOP)
    sidecar.fast_path ^= flip
    sidecar.start()
    load.take_stock()
    load.worker.send_signal(signal.SIGCONT)
    load.assert_finishes_without_repeating_anything()


def test_the_worker_is_killed(load):
    load.kill_worker()
    load.take_stock()
    load.start_worker()
    load.assert_finishes_without_repeating_anything()


@pytest.mark.sampled
def test_the_sidecar_is_asked_to_stop(sidecar, load):
    assert sidecar.stop() == 0
    load.kill_worker()
    sidecar.start()
    load.take_stock()
    load.start_worker()
    load.assert_finishes_without_repeating_anything()
