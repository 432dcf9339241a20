"""One process's unreliable connection to a state store or to etcd."""

import asyncio
from contextlib import aclosing

from perdure_scheduler.kv.protocol import Unavailable
from perdure_sidecar.stores.protocol import StoreUnavailable, StoreUnreachable
from tests.simulation.loop import outside


class Link:
    """A request that has been sent takes effect even if its sender dies or gives up."""

    failure: type
    outage: type | None = None
    """What it raises in place of `failure` while it is down."""

    def __init__(self, server, rng):
        self._server = server
        self._rng = rng
        self.down = False
        self.error_rate = 0.0
        self.on_request = None
        self.refuses = lambda method, *args: False
        """For a test that wants one particular request to fail."""

    def __getattr__(self, method):
        target = getattr(self._server, method)
        if not callable(target):
            return target

        async def call(*args, **kwargs):
            async def arrive(delay):
                await asyncio.sleep(delay)
                return await target(*args, **kwargs)

            rng = self._rng
            fault = None
            if self.error_rate and rng.random() < self.error_rate:
                fault = rng.choice(("request lost", "reply lost", "late"))
            if self.down or fault == "request lost" or self.refuses(method, *args):
                await asyncio.sleep(rng.uniform(0.001, 0.2))
                failure = self.outage if self.down and self.outage else self.failure
                raise failure("simulated: the request was lost")
            request = outside(arrive(rng.uniform(0.5, 3) if fault == "late" else self._latency()))
            request.add_done_callback(_retrieve)
            if self.on_request:
                self.on_request(method)
            if fault:
                await asyncio.sleep(rng.uniform(0.02, 0.3))
                raise self.failure("simulated: the outcome is unknown")
            result = await asyncio.shield(request)
            await asyncio.sleep(self._latency())
            return result

        return call

    def _latency(self):
        return self._rng.uniform(0.0002, 0.004)


def _retrieve(task):
    if not task.cancelled():
        task.exception()


class StoreLink(Link):
    failure = StoreUnavailable
    outage = StoreUnreachable


class EtcdLink(Link):
    failure = Unavailable

    async def watch(self, prefix, after):
        async with aclosing(self._server.watch(prefix, after)) as changes:
            async for batch in changes:
                await asyncio.sleep(self._latency())
                if self.down or self._rng.random() < self.error_rate:
                    raise Unavailable("simulated: the watch broke")
                yield batch
