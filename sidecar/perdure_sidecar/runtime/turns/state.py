"""What this sidecar knows about an instance for which it is running turns."""

from dataclasses import dataclass, field
from enum import Enum, auto

from perdure.jobs import Trigger
from perdure_sidecar.runtime.turns.work import TurnWork


class Attempt(Enum):
    """How one try at a turn ended. `TurnDriver` repeats a failed one after a back-off."""

    IDLE = auto()
    DONE = auto()
    FAILED = auto()


@dataclass(slots=True)
class Drive:
    """One instance's run of turns, from a wake until nothing is left. `TurnDriver` owns it.

    It lives only in memory, so the next run asks every worker afresh.
    """

    instance_id: str
    notified: bool = True
    triggers: list[Trigger] = field(default_factory=list)
    work: TurnWork | None = None
    forced: bool = False
    """The next turn runs even if there is nothing new for it."""
    stalled_on: list[str] = field(default_factory=list)
    """The ids of the workers whose code could not take this turn."""
    stale_answers: int = 0
    times_taken_back: int = 0
