"""What the runtime asks of the app's other sidecars, and the answers when there are none."""

from typing import Protocol

from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.runtime.runs import Run


class OwnerUnreachable(Exception):
    """The command may or may not have arrived."""


class AppAbsent(OwnerUnreachable):
    """No sidecar of the command's app is running. The message gives the remedy."""


class Peers(Protocol):
    @property
    def has_worker(self) -> bool:
        """Whether another replica could run an activity."""

    async def forward(self, command: st.Command) -> st.Reply:
        """One attempt at the instance's owner, in any app. Raises `OwnerUnreachable`."""

    def is_absent(self, app_id: str) -> bool:
        """As far as is known. Asking keeps that knowledge fresh."""

    async def relay(
        self, member_id: str, answer: pb.WorkflowResponse | pb.ActivityResponse
    ) -> bool:
        """Passes a worker's answer to the sidecar that gave out the work, if it can."""

    def offload(self, run: Run, load: float) -> bool:
        """Sends it to a replica that has room and fewer activities a worker than `load`."""

    async def outwait_claims(self, run: Run) -> None:
        """Returns once no other host can be running this activity, or it no longer waits."""

    def run_ended(self, run: Run, resolved: bool) -> None: ...

    def workers_changed(self) -> None: ...


class Alone:
    has_worker = False

    def __init__(self, app_id: str) -> None:
        self._app_id = app_id

    async def forward(self, command: st.Command) -> st.Reply:
        if self.is_absent(command.app_id):
            raise AppAbsent(
                f"App {command.app_id!r} cannot be reached from a sidecar that runs on its own. "
                "Start both apps' sidecars with the same --scheduler-host-address."
            )
        raise OwnerUnreachable("the sidecar is starting or stopping")

    def is_absent(self, app_id: str) -> bool:
        return app_id != self._app_id

    async def relay(
        self, member_id: str, answer: pb.WorkflowResponse | pb.ActivityResponse
    ) -> bool:
        return False

    def offload(self, run: Run, load: float) -> bool:
        return False

    async def outwait_claims(self, run: Run) -> None:
        pass

    def run_ended(self, run: Run, resolved: bool) -> None:
        pass

    def workers_changed(self) -> None:
        pass
