"""Two leaders overlap after a wipe of etcd, and each tells the same sidecars what they may run."""

from math import inf

from perdure.limits import ACTIVITY, LimitKey
from perdure_scheduler.limits.accounts import Account, PermitAllocator
from perdure_sidecar.runtime.settings import Limit
from tests.recovery.lab import simulated


class Leader:
    def __init__(self, name, sidecars, binding_from):
        self._allocator = PermitAllocator(name, 1, binding_from)
        self._accounts = {sidecar: Account() for sidecar in sidecars}

    def receive_usage(self):
        for permits, account in self._accounts.items():
            usage = permits.usage()
            for use in usage.uses:
                use.wanted = use.capacity = 4
            account.record_usage(usage)

    def send_allowances(self, now, to=None):
        self._allocator.rebalance(list(self._accounts.values()), True, now)
        for permits, account in self._accounts.items():
            if to in (None, permits):
                permits.allow(account.sent, inf)

    def settle(self, now):
        for _ in range(5):
            self.receive_usage()
            self.send_allowances(now)


def held(*sidecars):
    key = LimitKey(ACTIVITY)
    return [use.permits for s in sidecars for use in s.usage().uses if LimitKey.of(use.key) == key]


@simulated()
async def test_a_new_leader_does_not_give_back_permits_that_the_old_one_has_moved(lab):
    app = lab.world.app()
    sidecars = [app.add_sidecar(global_activity_limit=Limit(4)) for _ in range(2)]
    await lab.world.ready()
    first, second = both = [sidecar.engine._permits for sidecar in sidecars]
    for permits in both:
        permits._shared = True
    Leader("old", [first], 0).settle(0)
    assert held(*both) == [4, 0]

    new = Leader("new", both, binding_from=5)
    new.receive_usage()
    Leader("old", both, 0).settle(1)
    assert held(*both) == [2, 2]

    for now in (2, 5):
        new.send_allowances(now, to=first)
        assert held(first, second) == [2, 2]
    new.settle(6)
    assert sum(held(*both)) == 4
