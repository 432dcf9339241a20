"""Running an activity on another replica of the app, which is called delegating it.

The replica that owns the instance delegates, and the one whose worker runs the activity hosts it.
`cluster/` carries the messages between the two protocols here.
"""

from collections.abc import Iterator, Mapping
from typing import Protocol

from perdure.wire import peers_pb2 as wire
from perdure.wire import taskhub_pb2 as pb
from perdure.wire.deliveries_pb2 import Deliveries
from perdure_sidecar.core.ledger import TaskKey
from perdure_sidecar.runtime.activities.state import Run


class ActivityHosts(Protocol):
    """The other replicas, as places to run activities.

    `ActivityDriver` calls it, and `Replica` implements it. Only `wait_for_claims` ever waits.
    """

    @property
    def has_worker(self) -> bool:
        """Whether another replica could run an activity."""

    def delegate(self, run: Run, load: float, *, needs_code: bool) -> bool:
        """Sends it to a replica that has room, and fewer than `load` activities for each worker.

        With `needs_code`, a replica whose workers all lack the activity is passed over.
        """

    def is_with(self, run: Run, member_id: str) -> bool:
        """Whether it has been delegated to that replica."""

    async def wait_for_claims(self, run: Run) -> None:
        """Returns once no other host can be running this activity, or it no longer waits."""

    def run_ended(self, run: Run, resolved: bool) -> None:
        """This sidecar has forgotten the run. `resolved` says that it needs no further attempt."""


class NoHosts:
    """The `ActivityHosts` of a sidecar that runs on its own: every activity stays here."""

    has_worker = False

    def delegate(self, run: Run, load: float, *, needs_code: bool) -> bool:
        return False

    def is_with(self, run: Run, member_id: str) -> bool:
        return False

    async def wait_for_claims(self, run: Run) -> None:
        pass

    def run_ended(self, run: Run, resolved: bool) -> None:
        pass


class ActivityPort(Protocol):
    """This sidecar's activities, as `cluster/` may use them for hosting, delegating and claims.

    `ActivityDriver` implements it, and describes each method. A run's stage changes only through
    these calls, so the driver's guarantees hold for delegated activities too.
    """

    @property
    def can_run(self) -> bool: ...

    def __iter__(self) -> Iterator[Run]: ...

    def runs_of(self, instance_id: str) -> Mapping[TaskKey, Run]: ...

    def is_current(self, run: Run) -> bool: ...

    def describe_load(self, report: wire.HostReport) -> None: ...

    def host(self, request: pb.ActivityRequest, past: Deliveries) -> Run | None: ...

    async def request(self, run: Run) -> pb.ActivityRequest | None: ...

    def requeue(self, run: Run) -> None: ...

    def restart(self, run: Run) -> None: ...

    def attempt_failed(self, run: Run) -> None: ...
