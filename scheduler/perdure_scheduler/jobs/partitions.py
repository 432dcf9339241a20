"""Which replica fires which jobs: a pure function of the replicas that hold a lease.

Two replicas that briefly disagree may both fire a job, which at-least-once delivery allows.
"""

import hashlib
from collections.abc import Collection

PARTITION_COUNT = 32
"""Part of the stored format."""


def partition_of(shard: int) -> int:
    return shard % PARTITION_COUNT


def assign(replicas: Collection[bytes]) -> dict[int, bytes]:
    """Shares differ by at most one, and few partitions move when a replica comes or goes."""
    if not replicas:
        return {}
    share, larger_shares = divmod(PARTITION_COUNT, len(replicas))
    bids = sorted(
        (hashlib.sha256(b"%d/%s" % (partition, replica)).digest(), partition, replica)
        for partition in range(PARTITION_COUNT)
        for replica in replicas
    )
    owners: dict[int, bytes] = {}
    held = dict.fromkeys(replicas, 0)
    for _, partition, replica in bids:
        if partition in owners or held[replica] > share:
            continue
        if held[replica] == share:
            if not larger_shares:
                continue
            larger_shares -= 1
        owners[partition] = replica
        held[replica] += 1
    return owners
