"""Why a request is refused. Parts of these messages are matched by SDKs and apps."""


class WorkflowError(Exception):
    """A refusal that a caller can act on. Unless it is `Unavailable`, nothing was changed."""


class InvalidRequest(WorkflowError):
    pass


class TooLarge(WorkflowError):
    pass


class Unsupported(WorkflowError):
    pass


class NoSuchInstance(WorkflowError):
    """The target of an event, a terminate, a suspend, a resume or a purge does not exist."""

    @classmethod
    def named(cls, instance_id: str) -> "NoSuchInstance":
        return cls(f"no such instance exists: {instance_id!r}. Check the ID and the app ID.")


class NotFound(WorkflowError):
    """A history, or the instance or event to rerun from, does not exist."""


class AlreadyExists(WorkflowError):
    pass


class NotFinished(WorkflowError):
    """A purge met an instance that is still running."""


class Unavailable(WorkflowError):
    """A passing condition: the store is failing, or the sidecar is overloaded or stopping."""


class PayloadUnavailable(Unavailable):
    """An offloaded payload cannot be stored or fetched."""


class PayloadCorrupt(WorkflowError):
    """What was fetched is not what was stored, and fetching it again will not help."""


def detached(error: WorkflowError) -> WorkflowError:
    """A copy to keep or pass on. The original's frames hold payloads, often in a cycle that only a
    full collection would free, and a caller that retries leaves one behind each time."""
    cause: BaseException | None = error
    while cause is not None:
        cause.__traceback__ = None
        cause = cause.__context__
    return type(error)(*error.args)
