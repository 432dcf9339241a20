"""Steady work for one app, and a record of what its sidecars acknowledged."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import grpc

SHAPES = ("chain", "fan_out", "timers", "children", "events")
"""All but the last return their input plus four."""
EVENTS = (1, 2, 3, 4)
"""The SDK sends no data for 0."""


@dataclass
class Order:
    shape: str
    number: int
    acknowledged: bool = False
    events: list[int] = field(default_factory=list)
    """Those that were acknowledged."""


class Load:
    """No call is ever repeated, so whatever shows twice in a history was doubled by Perdure."""

    def __init__(self, app, rng, rate):
        self.app = app
        self.orders = {}
        self.calls = []
        """For each, None or how it failed."""
        self._rng, self._rate = rng, rate
        self._stopping = threading.Event()
        self._callers = ThreadPoolExecutor(64)
        self._placed = []
        self._pacer = threading.Thread(target=self._pace, daemon=True)

    def start(self):
        self._pacer.start()

    def stop(self):
        self._stopping.set()
        self._pacer.join()

    def drain(self):
        """Waits for the calls in flight."""
        for placed in list(self._placed):
            placed.result(timeout=120)

    def _pace(self):
        for number in itertools.count():
            if self._stopping.wait(1 / self._rate):
                return
            order = self.orders[f"order-{number}"] = Order(self._rng.choice(SHAPES), number)
            self._placed.append(self._callers.submit(self._place, order, self._rng.randrange(6)))

    def _place(self, order, choice):
        instance_id = f"order-{order.number}"
        order.acknowledged = self._call(
            choice, "start", order.shape, order.number, instance_id=instance_id
        )
        if not order.acknowledged:
            return
        self._call(choice + 1, "status", instance_id)
        for item in EVENTS if order.shape == "events" else ():
            if self._call(choice + item, "raise_workflow_event", instance_id, "item", data=item):
                order.events.append(item)

    def _call(self, choice, method, *args, **kwargs):
        failure = None
        try:
            with self.app.client(choice) as client:
                getattr(client, method)(*args, **kwargs)
        except grpc.RpcError as error:
            failure = f"{method}: {error.code().name}: {error.details()}"
        except ValueError as error:  # Its sidecar was killed, and the channel closed with it.
            failure = f"{method}: {error}"
        self.calls.append(failure)
        return failure is None
