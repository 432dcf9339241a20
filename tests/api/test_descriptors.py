"""Our .proto files against the installed SDK's."""

from concurrent.futures import Future

import pytest
from dapr.ext.workflow._durabletask.internal import orchestrator_service_pb2
from dapr.proto.runtime.v1 import dapr_pb2

from perdure.wire import dapr_api_pb2, taskhub_pb2
from perdure_sidecar.api.backend import Backend
from perdure_sidecar.api.long_polls import LongPolls
from perdure_sidecar.api.taskhub import TaskHub

OUR_OWN_VALUES = {
    "STATE_UNREADABLE",
    "REPLAY_DIVERGED",
    "PAYLOAD_UNAVAILABLE",
    "WORKER_KEEPS_CRASHING",
    "CODE_NOT_AVAILABLE",
    "HISTORY_TAMPERED",
}
SIGNING = {"attestation", "signerCertificate", "rawSignatures", "signingCertChains"}


def declared(file):
    """The top-level messages and enums of a file and of everything it imports, by name."""
    found = {}
    for dependency in file.dependencies:
        found |= declared(dependency)
    return found | dict(file.message_types_by_name) | dict(file.enum_types_by_name)


ONLY_IN_GO = "WorkflowSchedule"
"""The conformance suite sends every field of these messages through the Go SDK."""

THEIRS = {
    taskhub_pb2: declared(orchestrator_service_pb2.DESCRIPTOR),
    dapr_api_pb2: declared(dapr_pb2.DESCRIPTOR),
}


def pairs(kind):
    return [
        pytest.param(ours, theirs[name], id=name)
        for module, theirs in THEIRS.items()
        for name, ours in getattr(module.DESCRIPTOR, kind).items()
        if ONLY_IN_GO not in name
    ]


def shape(field):
    target, oneof = field.message_type or field.enum_type, field.containing_oneof
    return {
        "number": field.number,
        "type": (field.type, target and target.name),
        "repeated": field.is_repeated,
        "has presence": field.has_presence,
        "oneof": oneof.name if oneof and len(oneof.fields) > 1 else None,
    }


def assert_same_enum(ours, theirs):
    for value in ours.values:
        if value.name in OUR_OWN_VALUES:
            assert value.number not in theirs.values_by_number
        else:
            assert value.number == theirs.values_by_name[value.name].number


def assert_same_message(ours, theirs):
    for field in ours.fields:
        # Only the Go SDK has the first so far, and the second is Perdure's own.
        if field.name in ("instanceIdPrefix", "resolvedByHand"):
            assert field.number not in theirs.fields_by_number
        else:
            assert shape(field) == shape(theirs.fields_by_name[field.name]), field.name
    for nested in ours.nested_types:
        assert_same_message(nested, theirs.nested_types_by_name[nested.name])
    for nested in ours.enum_types:
        assert_same_enum(nested, theirs.enum_types_by_name[nested.name])


@pytest.mark.parametrize(("ours", "theirs"), pairs("message_types_by_name"))
def test_fields_match(ours, theirs):
    assert_same_message(ours, theirs)


@pytest.mark.parametrize(("ours", "theirs"), pairs("enum_types_by_name"))
def test_enum_values_match(ours, theirs):
    assert_same_enum(ours, theirs)


def test_the_task_hub_lacks_only_the_fields_of_history_signing():
    missing = {
        f"{name}.{field.name}"
        for name, ours in taskhub_pb2.DESCRIPTOR.message_types_by_name.items()
        if ONLY_IN_GO not in name
        for field in THEIRS[taskhub_pb2][name].fields
        if field.name not in ours.fields_by_name and field.name not in SIGNING
    }
    assert missing == set()


def test_every_task_hub_method_is_served():
    (service,) = orchestrator_service_pb2.DESCRIPTOR.services_by_name.values()
    theirs = {f"/{service.full_name}/{m.name}": m.server_streaming for m in service.methods}
    handlers = TaskHub(Backend(Future()), LongPolls(), None).handlers()
    assert {path: handler.streams_replies for path, handler in handlers.items()} == theirs
