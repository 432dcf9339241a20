"""A random name for the store's contents, which changes when the store is wiped."""

from random import Random

from perdure.randomness import new_id
from perdure_scheduler.kv.protocol import KeyValue, Put, RevisionIs, Transaction, get

INCARNATION_KEY = b"perdure/incarnation"


async def incarnation(kv: KeyValue, rng: Random) -> bytes:
    """Reads the name, making one if the store has none. Fence writes on it with `ValueIs`."""
    while (entry := await get(kv, INCARNATION_KEY)) is None:
        fresh = Put(INCARNATION_KEY, new_id(rng).encode())
        await kv.commit(Transaction([RevisionIs(INCARNATION_KEY, 0)], [fresh]))
    return entry.value
