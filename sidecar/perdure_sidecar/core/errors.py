"""The errors with which a request is refused. SDKs and apps match parts of their messages.

The class names are sent between sidecars and stored in receipts, so they must not change.
"""


class WorkflowError(Exception):
    """A refusal that the caller can act on.

    Unless it is `Unavailable`, the request changed nothing. The API layer maps each subclass to a
    gRPC code and an HTTP status.
    """


class InvalidRequest(WorkflowError):
    """The request is malformed or cannot apply to its target, so repeating it will not help.

    The core and the workflow client raise it, for an empty name or an invalid rerun for example.
    """


class TooLarge(WorkflowError):
    """A request's payload is over the size limit. The workflow client raises it before any
    write."""


class Unsupported(WorkflowError):
    """The request needs a feature, or a stored format, that this release does not have.

    The core and the workflow client raise it, and leave data in a newer format unchanged.
    """


class NoSuchInstance(WorkflowError):
    """The target of an event, a terminate, a suspend, a resume or a purge does not exist.

    It is separate from `NotFound` because daprd gives it a different status code.
    """

    @classmethod
    def named(cls, instance_id: str) -> "NoSuchInstance":
        return cls(f"no such instance exists: {instance_id!r}. Check the ID and the app ID.")


class NotFound(WorkflowError):
    """The workflow client was asked for a history, or to rerun something, that does not exist."""


class AlreadyExists(WorkflowError):
    """A start or a rerun names an instance id that cannot be reused now.

    `commands.apply` refuses with it, and leaves the existing instance as it was.
    """


class NotFinished(WorkflowError):
    """A purge that was not forced found an instance still running, and left it alone."""


class WorkflowAccessPolicyDenied(WorkflowError):
    """The target app's WorkflowAccessPolicy does not allow the request.

    Its name is Dapr's type for the failure of a denied activity or child workflow.
    """


class Unavailable(WorkflowError):
    """A temporary failure: the store is failing, or the sidecar is overloaded or stopping.

    Any layer may raise it. The request may or may not have taken effect, and the caller should
    retry. It is never stored in a receipt.
    """


class PayloadUnavailable(Unavailable):
    """The payload pipeline cannot store or fetch an offloaded payload at present.

    A client gets it as a temporary error. A workflow that needs the payload stalls and is retried.
    """


class PayloadTampered(PayloadUnavailable):
    """Takes the place of `PayloadCorrupt` where history is signed, so that the workflow stalls.

    Otherwise whoever can write to the target could make a workflow fail.
    """


class PayloadCorrupt(WorkflowError):
    """The payload pipeline fetched a blob that is not what was stored, so a retry will not help.

    A workflow that needs the payload fails.
    """


def detached(error: WorkflowError) -> WorkflowError:
    """Returns a copy of the error with no traceback, to keep or pass on.

    A traceback's frames hold payloads, often in a reference cycle that only a full garbage
    collection frees. Without this, a caller that retries would leave one behind on each attempt.
    """
    cause: BaseException | None = error
    while cause is not None:
        cause.__traceback__ = None
        cause = cause.__context__
    return type(error)(*error.args)
