"""The stock SDK's clients and worker, pointed at a deployment."""

import asyncio
import inspect
import json
import logging
from contextlib import ExitStack, contextmanager

from dapr.ext.workflow import DaprWorkflowClient, WorkflowRuntime, WorkflowStatus, aio
from dapr.ext.workflow.logger import LoggerOptions

from tests.support.waiting import TIMEOUT_SECONDS, eventually

QUIET = LoggerOptions(log_level=logging.CRITICAL, log_handler=logging.NullHandler())


def endpoint(address):
    host, port = address.rsplit(":", 1)
    return {"host": host, "port": port, "logger_options": QUIET}


class Client:
    """Has the SDK client's methods. With `kind="async"`, each runs the async client to its end."""

    def __init__(self, address, kind="sync"):
        self._loop = asyncio.new_event_loop() if kind == "async" else None
        if self._loop:

            async def connect():
                return aio.DaprWorkflowClient(**endpoint(address))

            self._sdk = self._loop.run_until_complete(connect())
        else:
            self._sdk = DaprWorkflowClient(**endpoint(address))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self._loop:
            # The async client has no public way to close.
            self._loop.run_until_complete(self._sdk._DaprWorkflowClient__obj.aclose())
            self._loop.close()
        else:
            self._sdk.close()

    def __getattr__(self, name):
        method = getattr(self._sdk, name)

        def call(*args, **kwargs):
            result = method(*args, **kwargs)
            if inspect.isasyncgen(result):
                result = _collect(result)
            if inspect.isawaitable(result):
                return self._loop.run_until_complete(asyncio.wait_for(result, 2 * TIMEOUT_SECONDS))
            return result

        return call

    def start(self, name, value=None, **options):
        return self.schedule_new_workflow(name, input=value, **options)

    def finished(self, instance_id):
        return self.wait_for_workflow_completion(instance_id, timeout_in_seconds=TIMEOUT_SECONDS)

    def output(self, instance_id):
        state = self.finished(instance_id)
        assert state.runtime_status == WorkflowStatus.COMPLETED, str(state)
        return json.loads(state.serialized_output or "null")

    def run(self, name, value=None, **options):
        return self.output(self.start(name, value, **options))

    def status(self, instance_id):
        state = self.get_workflow_state(instance_id, fetch_payloads=False)
        return state and state.runtime_status.name

    def reaches(self, instance_id, status):
        """Waits for a status (None: gone), and returns the state."""

        def check():
            assert self.status(instance_id) == status, instance_id
            return True

        eventually(check)
        return self.get_workflow_state(instance_id)

    def kinds(self, instance_id):
        return [event.event_type.value for event in self.get_workflow_history(instance_id)]


async def _collect(generator):
    return [item async for item in generator]


def fresh(function):
    """The SDK marks what it registers, and refuses to register it with a second runtime."""
    return lambda ctx, value: function(ctx, value)


@contextmanager
def workers(deployment, register, **options):
    """One SDK worker for each sidecar. `register(runtime)` gives it its code."""
    others = deployment.connected_workers()
    options.setdefault("maximum_thread_pool_workers", 64)
    with ExitStack() as stack:
        for sidecar in deployment.sidecars:
            runtime = WorkflowRuntime(**endpoint(sidecar.grpc_address), **options)
            register(runtime)
            runtime.start()
            stack.callback(runtime.shutdown)
        deployment.await_workers(others + len(deployment.sidecars))
        yield
    deployment.await_workers(others)
