"""The WorkflowAccessPolicy resource."""

import re
from typing import Annotated, ClassVar, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from perdure.manifests.problems import quoted
from perdure.manifests.schema.model import ClosedModel, Resource, Text
from perdure.name_globs import compile_glob

LONGEST_NAME = 256
MAX_ENTRIES = 100
MAX_REQUIRED_EVENTS = 20
ONE_APP_ID = r"^[^\s*?\[\],/]+$"
"""Rules out what people write for several apps, which would match none."""

Operation = Literal["schedule", "terminate", "raise", "pause", "resume", "purge", "get", "rerun"]
EventType = Literal[
    "activity.started",
    "activity.completed",
    "workflow.started",
    "workflow.completed",
    "event.raised",
]


def _name(text: str) -> str:
    if not 0 < len(text) <= LONGEST_NAME:
        raise ValueError(f"it has {len(text)} characters. Write 1 to {LONGEST_NAME}.")
    return text


def _glob(text: str) -> str:
    compile_glob(text)
    return text


def _app_id(text: str) -> str:
    if not re.fullmatch(ONE_APP_ID, text):
        raise ValueError(
            f"{quoted(text)} is not an app ID. Give each app an item of its own, with no wildcard "
            "and no namespace."
        )
    return text


Name = Annotated[Text, AfterValidator(_name)]
Glob = Annotated[Name, AfterValidator(_glob)]
AppId = Annotated[Name, AfterValidator(_app_id)]


class CallerSpec(ClosedModel):
    """An app to which a rule grants access."""

    app_id: AppId = Field(alias="appID")
    """The exact ID of an app in this namespace."""


class RequiredEventSpec(ClosedModel):
    """An event that has to be in the history which the caller propagates."""

    event_type: EventType
    """What happened. A workflow here is a child of the one whose history it is."""
    name: Name
    """The exact name of the activity, the child workflow or the event."""
    app_id: AppId = Field(alias="appID")
    """The app in whose history it has to be."""


class ActivityEntry(ClosedModel):
    """The activities that a rule's callers may schedule."""

    name: Glob
    """An activity's name, or a glob."""
    requires: list[RequiredEventSpec] = Field(default_factory=list, max_length=MAX_REQUIRED_EVENTS)
    """Events that have to be in the caller's signed, propagated history, in this order."""


class WorkflowEntry(ActivityEntry):
    """What a rule's callers may do with some workflows."""

    name: Glob
    """A workflow's name, or a glob."""
    operations: list[Operation] = Field(min_length=1, max_length=8)
    """What the callers may do."""

    @model_validator(mode="after")
    def _requires_only_schedule(self) -> Self:
        if self.requires and set(self.operations) != {"schedule"}:
            raise ValueError(
                "requires applies only to schedule. Put the other operations in another entry."
            )
        return self


class RuleSpec(ClosedModel):
    """Grants some apps access to some workflows and activities."""

    misplaced: ClassVar = dict.fromkeys(("operations", "requires"), "in an entry, beside its name")

    callers: list[CallerSpec] = Field(min_length=1, max_length=MAX_ENTRIES)
    """The apps that are granted access."""
    workflows: list[WorkflowEntry] = Field(default_factory=list, max_length=MAX_ENTRIES)
    """The workflows that they may act on."""
    activities: list[ActivityEntry] = Field(default_factory=list, max_length=MAX_ENTRIES)
    """The activities that they may schedule."""

    @model_validator(mode="after")
    def _grants_something(self) -> Self:
        if not (self.workflows or self.activities):
            raise ValueError("the rule grants nothing. Add workflows or activities, or remove it.")
        return self


class AccessPolicySpec(ClosedModel):
    """A WorkflowAccessPolicy's `spec`."""

    misplaced: ClassVar = {"scopes": "at the top, beside spec"}

    rules: list[RuleSpec] = Field(default_factory=list, max_length=MAX_ENTRIES)
    """What other apps may do. Whatever no rule of any policy allows is denied."""


class WorkflowAccessPolicy(Resource):
    """Says which other apps may use the workflows and activities of the apps in its scopes.

    The sidecar, the operator and `perdure validate` all read this model. An unknown key under
    `spec` is refused, since a misspelt `requires` would grant more than was meant.
    """

    misplaced: ClassVar = {"rules": "under spec", "namespace": "under metadata"}

    spec: AccessPolicySpec = Field(default_factory=AccessPolicySpec)
    """The rules."""
    scopes: list[AppId] = Field(default_factory=list)
    """The apps that it protects. Empty means all."""
