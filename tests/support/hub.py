"""The task hub's client calls, on the SDK's own stubs, for what the SDK's client does not show."""

import json
import uuid
from contextlib import contextmanager

import grpc
import pytest
from dapr.ext.workflow._durabletask.internal import protos as pb
from dapr.ext.workflow._durabletask.internal.orchestrator_service_pb2_grpc import (
    TaskHubSidecarServiceStub,
)
from google.protobuf.wrappers_pb2 import StringValue

from tests.support.waiting import TIMEOUT_SECONDS, eventually


def new_id(prefix="wf"):
    return f"{prefix}-{uuid.uuid4().hex[:16]}"


def payload(value):
    return None if value is None else StringValue(value=json.dumps(value))


def kinds(events):
    return [event.WhichOneof("eventType") for event in events]


def only(events, kind):
    """The bodies of the events of one kind."""
    return [getattr(event, kind) for event in events if event.HasField(kind)]


def status_code(name):
    return pb.OrchestrationStatus.Value(f"ORCHESTRATION_STATUS_{name}")


@contextmanager
def refused(code, text=""):
    with pytest.raises(grpc.RpcError) as caught:
        yield
    assert caught.value.code().name == code, caught.value.details()
    assert text in caught.value.details()


class Hub:
    """One connection of its own."""

    def __init__(self, address, options=()):
        own = [("grpc.use_local_subchannel_pool", 1), ("grpc.max_receive_message_length", -1)]
        self.channel = grpc.insecure_channel(address, [*own, *options])
        self.stub = TaskHubSidecarServiceStub(self.channel)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self.channel.close()

    def call(self, method, request):
        return getattr(self.stub, method)(request, timeout=TIMEOUT_SECONDS, wait_for_ready=True)

    def start(self, name, value=None, instance_id=None, **fields):
        request = pb.CreateInstanceRequest(
            instanceId=instance_id or new_id(), name=name, input=payload(value), **fields
        )
        return self.call("StartInstance", request).instanceId

    def state(self, instance_id):
        request = pb.GetInstanceRequest(instanceId=instance_id, getInputsAndOutputs=True)
        reply = self.call("GetInstance", request)
        return reply.workflowState if reply.exists else None

    def status(self, instance_id):
        if (state := self.state(instance_id)) is None:
            return None
        name = pb.OrchestrationStatus.Name(state.workflowStatus)
        return name.removeprefix("ORCHESTRATION_STATUS_")

    def reaches(self, instance_id, status):
        """Waits for a status (None: gone), and returns the state."""

        def check():
            assert self.status(instance_id) == status, instance_id
            return True

        eventually(check)
        return self.state(instance_id)

    def finished(self, instance_id):
        request = pb.GetInstanceRequest(instanceId=instance_id, getInputsAndOutputs=True)
        return self.call("WaitForInstanceCompletion", request).workflowState

    def output(self, instance_id):
        state = self.finished(instance_id)
        assert state.workflowStatus == status_code("COMPLETED"), state
        return json.loads(state.output.value or "null")

    def history(self, instance_id):
        request = pb.GetInstanceHistoryRequest(instanceId=instance_id)
        return list(self.call("GetInstanceHistory", request).events)

    def records(self, instance_id, kind, count=1):
        """Waits until history has that many events of a kind."""
        eventually(lambda: kinds(self.history(instance_id)).count(kind) >= count)

    def ids(self):
        return list(self.call("ListInstanceIDs", pb.ListInstanceIDsRequest()).instanceIds)

    def raise_event(self, instance_id, name, value=None):
        request = pb.RaiseEventRequest(instanceId=instance_id, name=name, input=payload(value))
        self.call("RaiseEvent", request)

    def terminate(self, instance_id, **fields):
        self.call("TerminateInstance", pb.TerminateRequest(instanceId=instance_id, **fields))

    def suspend(self, instance_id, **fields):
        self.call("SuspendInstance", pb.SuspendRequest(instanceId=instance_id, **fields))

    def resume(self, instance_id, **fields):
        self.call("ResumeInstance", pb.ResumeRequest(instanceId=instance_id, **fields))

    def purge(self, instance_id=None, **fields):
        request = pb.PurgeInstancesRequest(instanceId=instance_id, **fields)
        return self.call("PurgeInstances", request).deletedInstanceCount
