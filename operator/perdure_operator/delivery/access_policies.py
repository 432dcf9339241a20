"""Selects the WorkflowAccessPolicies that one sidecar is sent."""

import json
from typing import NamedTuple

from perdure.delivery import MAX_POLICY_BYTES
from perdure.manifests import delivered
from perdure.manifests.checks.access_policies import may_cover
from perdure.wire import operator_pb2 as wire
from perdure_operator.catalog import Catalog
from perdure_operator.delivery.identity import Caller

_TOO_MUCH = (
    f"The app's policies are larger than {MAX_POLICY_BYTES >> 20} MiB together. Make them smaller."
)


class Target(NamedTuple):
    """A connected sidecar, as a policy's status counts it."""

    pod: str
    app_id: str
    enforces: bool
    """False for the first release, which knows of no policies."""


def policies_for(caller: Caller, catalog: Catalog) -> wire.AccessPolicies:
    """Invalid ones are sent too, since the sidecar must not take them for absent."""
    policies, room = wire.AccessPolicies(), MAX_POLICY_BYTES - len(_TOO_MUCH) - 1024
    for resource in catalog.access_policies(caller.identity.namespace):
        if not may_cover(resource.get("scopes"), caller.identity.app_id):
            continue
        name = resource["metadata"]["name"]
        is_too_deep = delivered.is_too_deep(resource)  # It could not be turned into JSON.
        text = ". ".join(delivered.TOO_DEEP) if is_too_deep else _json(resource)
        room -= len(name) + len(text) + 16
        if room < 0:
            policies.problems[name] = _TOO_MUCH
            policies.problems[""] = _TOO_MUCH  # It stands for the rest, so that their calls wait.
            break
        (policies.problems if is_too_deep else policies.resources)[name] = text
    return policies


def _json(resource: delivered.Resource) -> str:
    return json.dumps(delivered.essentials(resource), sort_keys=True)
