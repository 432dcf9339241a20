"""A turn of another replica's instance, for which only a worker here has the code."""

import asyncio

from perdure.wire import peers_pb2 as wire
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.runtime.dispatch.workers import Work, Worker


class HostedTurn(Work):
    """Passes a finished work item to one worker, and that worker's answer back to the owner.

    `Dispatcher.host_turn` creates it. It counts against the owner's limits and not this sidecar's,
    and the owner decides what the answer means.
    """

    __slots__ = ("_item", "reply")

    def __init__(self, request: wire.RemoteTurn) -> None:
        super().__init__(request.name, request.instance_id, None)
        self.counted = False
        self._item = request.item
        self.reply: asyncio.Future[wire.RemoteAnswer] = asyncio.get_running_loop().create_future()

    async def render(self, worker: Worker) -> bytes:
        worker.forget(self.instance_id)
        # Of two tokens in one message, the later one counts.
        return self._item + pb.WorkItem(completionToken=self.token).SerializeToString()

    def answered(self, response: pb.WorkflowResponse) -> None:
        self._settle(wire.RemoteAnswer(response=response))

    def lost(self) -> None:
        self._settle(wire.RemoteAnswer())

    def _settle(self, answer: wire.RemoteAnswer) -> None:
        if not self.reply.done():
            self.reply.set_result(answer)
