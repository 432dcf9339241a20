"""What every part of the runtime is given."""

import asyncio
from dataclasses import dataclass, field
from random import Random
from typing import TYPE_CHECKING

from perdure.clock import Clock
from perdure.instants import Instant
from perdure.placement import SHARD_COUNT, shard_of
from perdure.randomness import Backoff, new_id
from perdure.tasks import Tasks
from perdure_sidecar.payloads.pipeline import Pipeline
from perdure_sidecar.runtime.metrics import Metrics
from perdure_sidecar.runtime.retry import ThrottledLog
from perdure_sidecar.runtime.settings import Settings
from perdure_sidecar.stores.breaker import CircuitBreaker

if TYPE_CHECKING:
    from perdure_sidecar.signing.signer import Signer  # It loads `cryptography`.


@dataclass(slots=True)
class Context:
    """The dependencies that `Engine` gives every part of the runtime, and of `cluster/`.

    All time, randomness and storage are reached through it, which is what lets a seed replay a
    simulation exactly. Only the engine changes the settings and shards, so read them afresh after
    an await.
    """

    settings: Settings
    store: CircuitBreaker
    clock: Clock
    rng: Random
    metrics: Metrics
    payloads: Pipeline
    log: ThrottledLog
    member_id: str
    """Identifies this process. It is part of every completion token."""
    signer: "Signer | None" = None
    """None unless history is signed."""
    tasks: Tasks = field(default_factory=Tasks)
    shards: frozenset[int] = frozenset()
    """The shards that this sidecar owns now."""
    taken_at: dict[int, Instant] = field(default_factory=dict)
    """When it last took each shard."""

    def owns(self, instance_id: str) -> bool:
        return len(self.shards) == SHARD_COUNT or shard_of(instance_id) in self.shards

    def predates_ownership(self, instance_id: str, at: Instant) -> bool:
        """Whether an earlier owner may have acted on what the instance has owed since `at`."""
        return at < self.taken_at.get(shard_of(instance_id), 0)

    def new_id(self) -> str:
        return new_id(self.rng)

    def backoff(self, longest: float = 2.0) -> Backoff:
        return Backoff(self.rng, longest=longest)

    async def before_retry(self, delay: float) -> None:
        """Sleeps, and then waits for as long as the state store would refuse the work again."""
        await asyncio.sleep(delay)
        await self.store.may_retry()

    def ms_since(self, monotonic: float) -> float:
        return (self.clock.monotonic() - monotonic) * 1000
