"""What this sidecar knows about one unresolved activity. It outlives its instance's residency."""

from dataclasses import dataclass, field
from enum import Enum, auto
from math import inf

from perdure.jobs import Trigger
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core.ledger import TaskKey
from perdure_sidecar.runtime.workers import Work


class Stage(Enum):
    ARMED = auto()
    """Its `run-activity` reminder will start it."""
    WAITING = auto()
    """For a worker, for a retry, or for another host's claim to end."""
    RUNNING = auto()
    """With a worker of this sidecar."""
    REMOTE = auto()
    """With another replica."""
    DELIVERING = auto()
    """Its outcome is here, and not yet known to be committed."""


@dataclass(slots=True, eq=False)
class Run:
    instance_id: str
    key: TaskKey
    name: str
    stage: Stage
    work: Work | None = None
    triggers: tuple[Trigger, ...] = field(default=())
    place: tuple[int, float] = (0, 0.0)
    """Its order and time of arrival in the queue, which every later attempt keeps."""
    failures: int = 0
    obstructed_since: float = inf
    escalated_by: str | None = None
    request: pb.ActivityRequest | None = None
    """Only for one that another sidecar sent here, and only until a worker has it."""
