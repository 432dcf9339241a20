"""What is known of the code that a worker lacks. No SDK announces what it has."""

from collections.abc import Iterable

from perdure_sidecar.core.records import MAX_NAME_BYTES

MAX_MISSING_NAMES = 256


class MissingNames:
    """The workflows, or the activities, that one worker has said that it does not have.

    Only the latest are kept. Forgetting one costs no more than asking that worker again.
    """

    def __init__(self, names: Iterable[str] = ()) -> None:
        self.names = dict.fromkeys(names)

    def __contains__(self, name: str) -> bool:
        return name[:MAX_NAME_BYTES] in self.names

    def note(self, name: str, is_missing: bool) -> None:
        self.names.pop(name := name[:MAX_NAME_BYTES], None)
        if is_missing:
            self.names[name] = None
            if len(self.names) > MAX_MISSING_NAMES:
                del self.names[next(iter(self.names))]
