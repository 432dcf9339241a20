"""The schema of each status, and the columns that `kubectl get` takes from it."""

from typing import Any

_Schema = dict[str, Any]


def _of(kind: str, description: str = "", **more: Any) -> _Schema:
    return ({"description": description} if description else {}) | {"type": kind, **more}


def _record(description: str = "", /, **properties: _Schema) -> _Schema:
    return _of("object", description, properties=properties)


def _texts(description: str) -> _Schema:
    return _of("array", description, items=_of("string"))


_CONDITION = _record(
    type=_of("string"),
    status=_of("string"),
    reason=_of("string"),
    message=_of("string"),
    observedGeneration=_of("integer"),
    lastTransitionTime=_of("string", format="date-time"),
)
_LIMIT = _record(
    kind=_of("string", "workflow or activity."),
    name=_of("string", "Absent if the limit covers every name."),
    scope=_of("string", "app, for all of an app's replicas together, or sidecar, for each."),
    configured=_of("integer"),
    shares=_of("integer", "How many schedulers the limit is divided among."),
    share=_of("integer", "How many permits each of those schedulers grants."),
    effective=_of("integer", "How many can execute at once, after the limit is divided."),
)
_POLICY = _record(
    kind=_of("string", "workflow or activity."),
    name=_of("string", "The entry's glob."),
    settings=_of("string", "What the entry sets."),
)
_GROUP = _record(
    gates=_texts("The feature gates that these sidecars started with."),
    componentsChanged=_of("boolean", "Whether they need a restart for a changed Component."),
    pods=_texts("The names of their pods."),
    unlisted=_of("integer", "How many more pods there are than are named."),
)

STATUS = _record(
    "The settings that are in effect, as the operator reports them.",
    observedGeneration=_of("integer", "The generation that the operator last checked."),
    conditions=_of(
        "array",
        "Accepted, ReferencesResolved, SidecarsCurrent and, only if false, SidecarsInjected.",
        items=_CONDITION,
    ),
    problems=_texts("Why a sidecar would refuse this generation."),
    warnings=_texts("What is accepted, but may not do what was meant."),
    unresolvedReferences=_texts("Components that are named here and cannot be used."),
    fastPath=_record(
        "Whether running sidecars use the fast path or, if none runs, whether one would.",
        state=_of("string", "On, Off or Mixed."),
        reason=_of("string"),
        message=_of("string"),
    ),
    limits=_of("array", "The concurrency limits in effect.", items=_LIMIT),
    policies=_of("array", "The policies by name, in the order of matching.", items=_POLICY),
    retention=_of(
        "object", "How long a finished instance is kept.", additionalProperties=_of("string")
    ),
    sidecars=_record(
        "The sidecars that are connected to the operator and use this Configuration.",
        running=_of("integer"),
        needRestart=_of("integer", "How many have an outdated feature gate or Component."),
        podsToRestart=_texts("The first few of the pods that need a restart."),
    ),
    podsWithoutSidecar=_texts(
        "The first few pods that name this Configuration and lack a sidecar."
    ),
    summary=_record(
        "Short forms for the columns of `kubectl get`.",
        limits=_of("string"),
        retention=_of("string"),
    ),
    lastGood=_of("string", "The last accepted generation as JSON, for an operator that restarts."),
    reportedBy=_of("string", "The operator replica that wrote this."),
    operators=_of(
        "object",
        "The sidecars that each operator replica serves.",
        additionalProperties=_of("array", items=_GROUP),
    ),
)

_ACCEPTED = '.status.conditions[?(@.type=="Accepted")]'
_RESOLVED = '.status.conditions[?(@.type=="ReferencesResolved")]'

COLUMNS: list[_Schema] = [
    {"name": "Accepted", "type": "string", "jsonPath": f"{_ACCEPTED}.status"},
    {"name": "Resolved", "type": "string", "jsonPath": f"{_RESOLVED}.status"},
    {"name": "Fast-Path", "type": "string", "jsonPath": ".status.fastPath.state"},
    {"name": "Why", "type": "string", "jsonPath": ".status.fastPath.reason"},
    {"name": "Limits", "type": "string", "jsonPath": ".status.summary.limits"},
    {"name": "Retention", "type": "string", "jsonPath": ".status.summary.retention"},
    {"name": "Sidecars", "type": "integer", "jsonPath": ".status.sidecars.running"},
    {"name": "To-Restart", "type": "integer", "jsonPath": ".status.sidecars.needRestart"},
    {"name": "Message", "type": "string", "jsonPath": f"{_ACCEPTED}.message", "priority": 1},
]

ACCESS_POLICY_STATUS = _record(
    "Whether the policy is in effect, as the operator reports it.",
    observedGeneration=_of("integer", "The generation that the operator last checked."),
    conditions=_of("array", "Accepted and Enforced.", items=_CONDITION),
    problems=_texts("Why a sidecar refuses this generation."),
    sidecars=_record(
        "The sidecars that are connected to the operator, and whose apps are in the scopes.",
        running=_of("integer"),
        needUpgrade=_of("integer", "How many are of a release that enforces no policy."),
        podsToUpgrade=_texts("The first few of the pods that enforce no policy."),
    ),
    scopesWithoutSidecars=_texts("The apps in the scopes that have no sidecar connected."),
    operators=_of(
        "object",
        "The sidecars that each operator replica serves.",
        additionalProperties=_record(
            running=_of("integer"),
            needUpgrade=_of("integer"),
            podsToUpgrade=_texts("The first few of the pods that enforce no policy."),
            apps=_texts("The apps of these sidecars that the scopes name."),
        ),
    ),
)

_ENFORCED = '.status.conditions[?(@.type=="Enforced")]'

ACCESS_POLICY_COLUMNS: list[_Schema] = [
    {"name": "Accepted", "type": "string", "jsonPath": f"{_ACCEPTED}.status"},
    {"name": "Enforced", "type": "string", "jsonPath": f"{_ENFORCED}.status"},
    {"name": "Why", "type": "string", "jsonPath": f"{_ENFORCED}.reason"},
    {"name": "Sidecars", "type": "integer", "jsonPath": ".status.sidecars.running"},
    {"name": "Message", "type": "string", "jsonPath": f"{_ACCEPTED}.message", "priority": 1},
    {"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"},
]
