"""How the SDKs' workers differ, in one table. A worker's user agent says which SDK it is."""

from typing import NamedTuple

from perdure.wire import taskhub_pb2 as pb


class ReceiveLimit(NamedTuple):
    """The largest gRPC message that an SDK's worker accepts by default.

    It is inferred from the worker's user agent. Turns and activities are measured against it, so
    that a workflow stalls before it is sent a message that would break the worker's stream.
    """

    sdk: str
    size: int


class Words(NamedTuple):
    """The error messages with which one SDK reports that it cannot run what it was sent.

    The errors' types are no use: Go's and Java's are generic, and minifiers rename JavaScript's.
    """

    no_workflow: str
    """The whole message, with `{}` for the name."""
    no_activity: str
    """The whole message, with `{}` for the name."""
    divergence: tuple[str, ...] = ()
    """How its reports of non-determinism begin."""


class Traits(NamedTuple):
    """What one SDK's worker can be sent safely. `Worker` and `Dispatcher` read it.

    The defaults are those of a worker that follows the protocol and uses gRPC's own limits.
    """

    receive_limit: ReceiveLimit
    words: Words | None = None
    most_turns: int = 100
    most_activities: int = 10_000
    most_items: int = 10_100
    """Turns and activities together."""
    runs_at_once: int = 100
    """How many activities it runs at once with default settings on one core. The rest wait."""
    answers_by_task_id: bool = False
    """Its answers carry no token, and it sends those of a lost stream on the next one."""
    quits_if_first_stream_fails: bool = False
    """Once one stream has ended cleanly, it reconnects after any failure.

    Only such a worker's stream is ended with OK. After that status, .NET 1.17 and later reconnect
    only once their activities have ended.
    """
    not_sent: frozenset[str] = frozenset({"executionStalled", "eventSent"})
    """The kinds of event that are left out of its turns, because they may fail the workflow.

    No SDK needs `executionStalled`. .NET 1.16 fails on it, and so do older releases of the others,
    which their user agents do not tell apart.
    """
    overlooks_added_steps: bool = False
    """It may ask for a step that new code has added as if that came next, and report nothing.

    JavaScript records nothing for a wait. Java compares only ids, and discards its own reports.
    """
    repeats_sent_events: bool = False
    """It can send an event but fails on `eventSent`, so it asks for the event in every turn."""
    gives_up_on_answers: bool = False
    """It drops an answer that the sidecar has not taken within 30 s, and keeps its stream."""


_HISTORY_MISMATCH = (
    "A previous execution called ",
    "Failed to restore orchestration state due to a history mismatch: ",
)

UNKNOWN = Traits(ReceiveLimit("this worker's SDK", 4 << 20), gives_up_on_answers=True)
PYTHON = Traits(
    ReceiveLimit("the Python SDK", 2**31),
    Words(
        "A '{}' orchestrator was not registered.",
        "Activity function named '{}' was not registered!",
        _HISTORY_MISMATCH,
    ),
    runs_at_once=5,
    gives_up_on_answers=True,
)
_NODE = Traits(
    ReceiveLimit("the JavaScript SDK", 128 << 20),
    Words(
        "Orchestrator '{}' does not exist.",
        "Activity function '{}' is not registered.",
        _HISTORY_MISMATCH,
    ),
    answers_by_task_id=True,
    quits_if_first_stream_fails=True,
    overlooks_added_steps=True,
)
# Dapr's JavaScript worker runs 10 items and silently drops whatever it is sent beyond 110. It keeps
# what earlier streams gave it, so there has to be room for the leftovers of a few of those.
JAVASCRIPT = _NODE._replace(most_turns=32, most_activities=24, most_items=32, runs_at_once=10)
GO = Traits(
    ReceiveLimit("the Go SDK", 4 << 20),
    Words(
        "workflow named '{}' is not registered",
        "no task activity named '{}' was registered",
        ("a previous execution called ",),
    ),
)
# Go's releases from before orchestrators were renamed to workflows.
_OLDER_GO_WORDS = Words(
    "orchestrator named '{}' is not registered", "no task activity named '{}' was registered"
)
JAVA = Traits(
    ReceiveLimit("the Java SDK", 4 << 20),
    Words(
        "No factory found for orchestrator: {}",
        "No activity task named '{}' is registered.",
        ("Non-deterministic orchestrator detected: ",),
    ),
    overlooks_added_steps=True,
    repeats_sent_events=True,
)
DOTNET = Traits(
    ReceiveLimit("the .NET SDK", 4 << 20),
    Words("Workflow '{}' is not registered in this app.", "Activity '{}' not found"),
    not_sent=frozenset({"executionStalled"}),
)
# 1.17.0 and 1.17.1 have the same user agent as this, and lose nothing by being taken for it.
DOTNET_1_16 = DOTNET._replace(
    words=Words(
        "No orchestrator task named '{}' was found.",
        "No activity task named '{}' was found.",
        ("Non-Deterministic workflow detected: ",),
    ),
)

_BY_USER_AGENT = {
    "dapr-js-sdk": JAVASCRIPT,
    "dapr-sdk-dotnet": DOTNET,
    "grpc-dotnet": DOTNET_1_16,
    "grpc-node-js": _NODE,
    "grpc-go": GO,
    "grpc-java": JAVA,
    "grpc-python": PYTHON,
}
# A proxy can replace the user agent, so a failure is compared with the words of every SDK.
_WORDS = [*(traits.words for traits in _BY_USER_AGENT.values() if traits.words), _OLDER_GO_WORDS]


def traits_of(user_agent: str) -> Traits:
    return next((traits for name, traits in _BY_USER_AGENT.items() if name in user_agent), UNKNOWN)


# Every SDK puts words of its own in front of a child's or an activity's error when it passes that
# on, so none of the three matches a parent that merely failed with it.


def lacks_workflow(failure: pb.TaskFailureDetails, name: str) -> bool:
    """Whether a workflow's failure is the SDK saying that it has no workflow called `name`."""
    return any(failure.errorMessage == words.no_workflow.format(name) for words in _WORDS)


def lacks_activity(failure: pb.TaskFailureDetails, name: str) -> bool:
    """Whether an activity's failure is the SDK saying that it has no activity called `name`."""
    return any(failure.errorMessage == words.no_activity.format(name) for words in _WORDS)


def reports_divergence(failure: pb.TaskFailureDetails) -> bool:
    """Whether a workflow's failure is the SDK saying that the code does not match the history."""
    return any(failure.errorMessage.startswith(words.divergence) for words in _WORDS)
