"""What this sidecar knows about one unresolved activity."""

from dataclasses import dataclass, field
from enum import Enum, auto
from math import inf

from perdure.instants import Instant
from perdure.jobs import Trigger
from perdure.wire import taskhub_pb2 as pb
from perdure.wire.deliveries_pb2 import Deliveries
from perdure_sidecar.core.ledger import TaskKey
from perdure_sidecar.runtime.dispatch.workers import Work


class Stage(Enum):
    """Where an unresolved activity is. `Run.move_to` allows only the changes in `TRANSITIONS`.

    `ActivityDriver` changes it, and `cluster/` reads it to know which activities to claim.
    """

    ARMED = auto()
    """Its `run-activity` reminder will start it."""
    WAITING = auto()
    """It waits for a worker, for a retry, or for another host's claim to end."""
    RUNNING = auto()
    """A worker of this sidecar has it."""
    REMOTE = auto()
    """It has been delegated to another replica."""
    DELIVERING = auto()
    """Its outcome is here, and not yet known to be committed."""


TRANSITIONS = {
    Stage.ARMED: (Stage.WAITING, Stage.RUNNING, Stage.DELIVERING),
    Stage.WAITING: (Stage.ARMED, Stage.RUNNING, Stage.REMOTE, Stage.DELIVERING),
    Stage.RUNNING: (Stage.ARMED, Stage.WAITING, Stage.DELIVERING),
    Stage.REMOTE: (Stage.ARMED, Stage.WAITING, Stage.DELIVERING),
    Stage.DELIVERING: (),
}
"""Where a run can go from each stage. Nothing follows an outcome, so none is ever replaced."""


@dataclass(slots=True, eq=False)
class Run:
    """One unresolved activity, through all of its attempts. `ActivityDriver` owns it.

    It lives only in memory, and stays there when its instance is unloaded. After a crash,
    `Reconciler` makes a new one from the stored state.
    """

    instance_id: str
    key: TaskKey
    name: str
    stage: Stage = Stage.ARMED
    work: Work | None = None
    triggers: tuple[Trigger, ...] = field(default=())
    place: tuple[int, float] = (0, 0.0)
    """Its order and time of arrival in the queue, which every later attempt keeps."""
    workflow: tuple[str, int] | None = None
    """The name and the inherited priority of its workflow, if that is of this app."""
    failures: int = 0
    past: Deliveries = field(default_factory=Deliveries)
    """What became of its earlier hand-overs. It is replaced, and never edited."""
    timeout: float | None = None
    """The seconds that its latest hand-over is allowed."""
    deadline: Instant = 0
    """When they end, or 0."""
    answer_token: str = ""
    is_missing: bool = False
    """The answer that is being delivered says that the worker lacks the activity."""
    blocked_since: float = inf
    escalated_by: str | None = None
    request: pb.ActivityRequest | None = None
    """Only for one that another sidecar sent here, and only until a worker has it."""

    @property
    def is_here(self) -> bool:
        """Whether this sidecar runs it or has its outcome, so that nobody else need run it."""
        return self.stage is Stage.RUNNING or (
            self.stage is Stage.DELIVERING and not self.is_missing
        )

    def move_to(self, stage: Stage) -> None:
        if stage is not self.stage and stage not in TRANSITIONS[self.stage]:
            raise RuntimeError(f"An activity cannot go from {self.stage.name} to {stage.name}.")
        self.stage = stage
