"""What the runtime asks of the app's other sidecars, and the answers when there are none."""

from typing import Protocol

from perdure.wire import peers_pb2 as wire
from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb


class OwnerUnreachable(Exception):
    """`Peers.forward` got no answer from the instance's owner.

    The command may or may not have arrived. `Router` catches it and sends the command again.
    """


class AppAbsent(OwnerUnreachable):
    """No sidecar of the command's app is running. The message gives the remedy.

    `Router` does not wait for the app, and raises `Unavailable` at once.
    """


class Peers(Protocol):
    """The other sidecars, as the runtime sees them. `Replica` implements it, and so does `Alone`.

    `Router` forwards commands through it, `Completions` relays answers, and dispatching reports its
    load. Only the coroutines ever wait, and each has a deadline.
    """

    async def forward(self, command: st.Command) -> st.Reply:
        """One attempt at the instance's owner, in any app. Raises `OwnerUnreachable`."""

    async def require(self, kind: str) -> None:
        """Raises a `WorkflowError` unless every replica shows that it knows this command."""

    def is_absent(self, app_id: str) -> bool:
        """As far as is known. Asking keeps that knowledge fresh."""

    async def relay(
        self, member_id: str, answer: pb.WorkflowResponse | pb.ActivityResponse
    ) -> bool:
        """Passes a worker's answer to the sidecar that gave out the work, if it can."""

    @property
    def knows_every_worker(self) -> bool:
        """Whether every other replica has said which workers it has."""

    async def slot_holders(self, query: wire.SlotQuery) -> list[wire.SlotHolders.Holder]:
        """Asks every other replica, and leaves out those that do not answer."""

    async def with_other_uses(self, own: wire.ReplicaUse, behind: str) -> list[wire.ReplicaUse]:
        """Adds every other replica's report, or why it has none, and gives each its address."""

    def workers_changed(self) -> None:
        """A worker has connected to this sidecar or left it."""

    def load_changed(self) -> None:
        """This sidecar has more or less room for activities than before."""

    def report_usage(self) -> None:
        """Tells the scheduler how many permits this sidecar wants, ahead of the next heartbeat."""


class Alone:
    """The `Peers` of a sidecar that runs with no scheduler, which `Engine` uses by default.

    It reaches nobody, and refuses a call to another app with the remedy.
    """

    knows_every_worker = True

    def __init__(self, app_id: str) -> None:
        self._app_id = app_id

    async def forward(self, command: st.Command) -> st.Reply:
        if self.is_absent(command.app_id):
            raise AppAbsent(
                f"App {command.app_id!r} cannot be reached from a sidecar that runs on its own. "
                "Start both apps' sidecars with the same --scheduler-host-address."
            )
        raise OwnerUnreachable("the sidecar is starting or stopping")

    async def require(self, kind: str) -> None:
        pass

    def is_absent(self, app_id: str) -> bool:
        return app_id != self._app_id

    async def relay(
        self, member_id: str, answer: pb.WorkflowResponse | pb.ActivityResponse
    ) -> bool:
        return False

    async def slot_holders(self, query: wire.SlotQuery) -> list[wire.SlotHolders.Holder]:
        return []

    async def with_other_uses(self, own: wire.ReplicaUse, behind: str) -> list[wire.ReplicaUse]:
        return [own]

    def workers_changed(self) -> None:
        pass

    def load_changed(self) -> None:
        pass

    def report_usage(self) -> None:
        pass
