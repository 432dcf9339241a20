"""Activity outcomes that this sidecar has accepted, and has not committed yet."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from perdure.instants import Instant
from perdure.wire import state_pb2 as st
from perdure_sidecar.core.code import lacks_activity
from perdure_sidecar.core.instance import Instance
from perdure_sidecar.core.ledger import TaskKey

MAX_KEPT_BYTES = 64 << 20
"""The most that is kept of outcomes whose commit has failed."""
KEPT_SECONDS = 300
"""From its last failure. By then its sender has gone, and the activity is run again."""


@dataclass(slots=True)
class _Outcome:
    result: st.Result
    failure: bool
    provisional: bool
    """Its time has yet to be compared with the clock of its instance, which was not in memory."""
    failed_at: float | None = None
    size: int = 0


class AcceptedOutcomes:
    """Keeps each outcome's place in its instance's order, from its arrival until it is stored.

    In that time it may be folded, queued for a commit, or with a sender who waits for the store to
    come back. `InstanceCache` shows them to every draft, so that nothing later overtakes them.
    """

    def __init__(self) -> None:
        self._outcomes: dict[str, dict[TaskKey, _Outcome]] = {}
        self._kept_size = 0

    def of(self, instance: Instance | None) -> Mapping[TaskKey, st.Result]:
        """Those of its open activities. A worker that lacks the code has not given an outcome."""
        if instance is None or instance.id not in self._outcomes:
            return {}
        activities = instance.ledger.activities
        return {
            key: each.result
            for key, each in self._outcomes[instance.id].items()
            if key in activities
            and not (each.failure and lacks_activity(each.result.response, activities[key].name))
        }

    def add(
        self,
        instance_id: str,
        key: TaskKey,
        result: st.Result,
        instance: Instance | None,
        now: Instant,
    ) -> None:
        """Sets `accepted_at`, unless an earlier owner has. A repeat gets the first one's time."""
        outcomes = self._outcomes.setdefault(instance_id, {})
        provisional = False
        if known := outcomes.get(key):
            self._kept_size -= known.size
        # A failure may only have said that a worker lacked the code, and another has answered now.
        if known and (not known.failure or known.result.response == result.response):
            result.accepted_at, provisional = known.result.accepted_at, known.provisional
        elif not result.accepted_at:
            latest = next(reversed(outcomes.values())).result.accepted_at if outcomes else 0
            result.accepted_at = max(now, latest + 1, instance.header.clock + 1 if instance else 0)
            provisional = instance is None
        outcomes[key] = _Outcome(result, result.response.HasField("failureDetails"), provisional)

    def loaded(self, instance: Instance) -> None:
        """An earlier owner's clock may have been ahead, and all that it stored came first."""
        latest = instance.header.clock
        for outcome in self._outcomes.get(instance.id, {}).values():
            if outcome.provisional:
                latest = outcome.result.accepted_at = max(outcome.result.accepted_at, latest + 1)
                outcome.provisional = False

    def remove(self, instance_id: str, key: TaskKey) -> None:
        outcomes = self._outcomes.get(instance_id, {})
        if outcome := outcomes.pop(key, None):
            self._kept_size -= outcome.size
            if not outcomes:
                del self._outcomes[instance_id]

    def keep(self, instance_id: str, key: TaskKey, now: float) -> None:
        """Its commit has failed, and its sender will try again."""
        if outcome := self._outcomes.get(instance_id, {}).get(key):
            size = 1000 + outcome.result.ByteSize()
            self._kept_size += size - outcome.size
            outcome.failed_at, outcome.size = now, size
            if self._kept_size > MAX_KEPT_BYTES:
                self.remove(instance_id, key)

    def forget(self, now: float, owns: Callable[[str], bool]) -> None:
        """Drops the kept outcomes that will not be sent here again."""
        for instance_id, outcomes in list(self._outcomes.items()):
            longest = KEPT_SECONDS if owns(instance_id) else 0
            for key, outcome in list(outcomes.items()):
                if outcome.failed_at is not None and now - outcome.failed_at >= longest:
                    self.remove(instance_id, key)
