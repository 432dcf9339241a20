"""Starts orders at a steady rate, and checks each one's output before its retention ends."""

import heapq
import json
import time

import grpc

SHORT_NAP = 2
TIME_TO_FINISH = 60
"""Seconds, beyond an order's nap."""


class Load:
    """Every fourth order takes the long nap, which begins as a distant alarm."""

    def __init__(self, clients, rate, long_nap):
        self._clients, self._rate, self._long_nap = clients, rate, long_nap
        self._unchecked = []
        self._began = time.monotonic()
        self.started = self.completed = self.rounds = 0
        self.problems = []
        clients[0].start("eternal", 0, instance_id="eternal")

    def start_due(self):
        while self.started < (time.monotonic() - self._began) * self._rate:
            number, self.started = self.started, self.started + 1
            nap = SHORT_NAP if number % 4 else self._long_nap
            plan = {"number": number, "nap": nap}
            try:
                self._client(number).start("order", plan, instance_id=f"order-{number}")
            except grpc.RpcError as error:
                self.problems.append(f"order-{number} was refused: {error.details()}")
                continue
            due = time.monotonic() + nap
            heapq.heappush(self._unchecked, (due + 2, number, due + TIME_TO_FINISH))

    def check_due(self):
        while self._unchecked and self._unchecked[0][0] <= (now := time.monotonic()):
            _, number, deadline = heapq.heappop(self._unchecked)
            state = self._client(number + 1).get_workflow_state(f"order-{number}")
            status = state.runtime_status.name if state else "lost"
            if status in ("PENDING", "RUNNING") and now < deadline:
                heapq.heappush(self._unchecked, (now + 2, number, deadline))
            elif status != "COMPLETED":
                self.problems.append(f"order-{number} is {status}")
            elif json.loads(state.serialized_output) != 2 * number + 1:
                self.problems.append(f"order-{number} returned {state.serialized_output}")
            else:
                self.completed += 1

    def finish(self):
        self._clients[0].raise_workflow_event("eternal", "stop")
        self.rounds = self._clients[0].output("eternal")
        while self._unchecked:
            time.sleep(0.1)
            self.check_due()

    def _client(self, number):
        return self._clients[number % len(self._clients)]
