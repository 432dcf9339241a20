"""What each route takes. An unknown name is refused: a misspelt filter would match everything."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from itertools import islice
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, PlainValidator, ValidationError
from pydantic.alias_generators import to_camel
from pydantic_core import from_json

from perdure.instants import Instant
from perdure.units import parse_duration
from perdure_sidecar.api.errors import ApiError
from perdure_sidecar.api.management.views import EPOCH, STALL_REASONS, STATUSES
from perdure_sidecar.core.causes import KEY_DIGITS
from perdure_sidecar.core.limits import MAX_CHOICES
from perdure_sidecar.core.records import MAX_NAME_BYTES, Status
from perdure_sidecar.stores.protocol import Query

MAX_JSON_TOKENS = 200
"""The strings, commas and opening brackets of a body, which is a flat object of a few fields."""
MAX_OUTPUT_TOKENS = 200_000
"""The same for the output that `resolve` gives an activity, which is parsed to check it."""
MAX_PERIOD_HOURS = 366 * 24
_JSON_TOKEN = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"?|[\[{,]', re.DOTALL)


def malformed(message: str) -> ApiError:
    return ApiError(400, "ERR_MALFORMED_REQUEST", message)


def _instant(text: object) -> Instant:
    try:
        moment = datetime.fromisoformat(str(text))
        if moment.tzinfo:
            return (moment.astimezone(UTC) - EPOCH) // timedelta(microseconds=1)
    except (ValueError, OverflowError):
        pass
    raise ValueError(
        "it is not an RFC 3339 time. Write it as 2030-01-31T09:00:00Z; in a URL, + is %2B"
    )


def _one_of(known: Mapping[str, int], text: object) -> int:
    name = str(text).strip().upper()
    if name not in known:
        raise ValueError(f"{str(text)[:40]!r} is not known. Use one of {', '.join(known)}")
    return known[name]


def _statuses(text: object) -> frozenset[Status]:
    return frozenset(
        Status(_one_of(STATUSES, name)) for name in str(text).split(",", MAX_CHOICES - 1)
    )


def _cause_key(text: str) -> str:
    if not re.fullmatch(f"[0-9a-f]{{{KEY_DIGITS}}}", text):
        raise ValueError("it is not the key of a cause. Copy one from the overview")
    return text


def _period(text: object) -> float:
    with suppress(ValueError):
        if 60 <= (seconds := parse_duration(str(text))) <= MAX_PERIOD_HOURS * 3600:
            return seconds
    raise ValueError(f"it is not a duration from 1m to {MAX_PERIOD_HOURS}h. Write it like 90m")


def _has_more_tokens(json: bytes, most: int) -> bool:
    return any(islice(_JSON_TOKEN.finditer(json), most, None))


def _json_text(text: str) -> str:
    if _has_more_tokens(text.encode(), MAX_OUTPUT_TOKENS):
        raise ValueError("it holds too many values. Give a reference to the data")
    try:
        from_json(text, allow_inf_nan=False)
    except ValueError:
        raise ValueError(
            "it does not hold JSON, which would fail the workflow. Encode the value first"
        ) from None
    return text


Name = Annotated[str, Field(min_length=1, max_length=MAX_NAME_BYTES)]
Time = Annotated[Instant, PlainValidator(_instant)]
Statuses = Annotated[frozenset[Status], PlainValidator(_statuses)]
StallReason = Annotated[int, PlainValidator(lambda text: _one_of(STALL_REASONS, text))]


class _Request(BaseModel):
    # Built on first use, as most sidecars are never asked.
    model_config = ConfigDict(alias_generator=to_camel, extra="forbid", defer_build=True)

    @classmethod
    def _known(cls) -> str:
        return ", ".join(field.alias or to_camel(name) for name, field in cls.model_fields.items())

    @classmethod
    @contextmanager
    def _refusing(cls) -> Iterator[None]:
        try:
            yield
        except ValidationError as error:
            problems = error.errors(include_input=False)
            problem = next((p for p in problems if p["type"] == "extra_forbidden"), problems[0])
            if not problem["loc"]:
                raise malformed("The body is not a JSON object. Send one, in UTF-8.") from None
            name = str(problem["loc"][0])[:40]
            if problem["type"] == "extra_forbidden":
                raise malformed(f"This route has no {name!r}. It takes {cls._known()}.") from None
            if problem["type"] == "missing":
                raise malformed(f"{name!r} is missing. Give it.") from None
            cause = problem["msg"].removeprefix("Value error, ")
            raise malformed(f"{name!r} is not valid: {cause[0].lower()}{cause[1:]}.") from None


class Parameters(_Request):
    """The query parameters that every GET route accepts.

    `ManagementApi` calls `read`, which raises `ApiError` for an unknown, repeated or invalid
    parameter.
    """

    payload_limit: int = Field(4096, ge=0)

    @classmethod
    def read(cls, query: Mapping[str, str]) -> Self:
        """An empty parameter is an absent one, as a form with a blank field sends it."""
        given: dict[str, str] = {}
        for name, value in query.items():
            if name in given:
                raise malformed(f"{name[:40]!r} is given twice. Give it once.")
            given[name] = value
        with cls._refusing():
            return cls.model_validate({name: value for name, value in given.items() if value})


class OfInstance(Parameters):
    """The parameters of the `instance` and `explain` routes, which read one instance."""

    id: Name


class OfHistory(OfInstance):
    """The parameters of the `history` route: an instance and a range of its events."""

    start: int = Field(0, ge=0, alias="from")
    limit: int = Field(1000, ge=1, le=20_000)


class OfRerun(OfInstance):
    """The parameters of the `rerun-plan` route. Without an `eventId`, it proposes one."""

    event_id: int | None = Field(None, ge=0, lt=2**31)


class Paged(Parameters):
    """The base of the parameters of every route that lists."""

    limit: int = Field(50, ge=1, le=1000)
    cursor: str | None = None


class OfReminders(Paged):
    """The parameters of the `reminders` route, which lists an app's or an instance's reminders."""

    id: Name | None = None


class Filters(Parameters):
    """The parameters of the `total` route. An instance must match every filter given."""

    status: Statuses | None = None
    name: Name | None = None
    id_prefix: Name | None = None
    parent: Name | None = None
    stall_reason: StallReason | None = None
    created_after: Time | None = None
    created_before: Time | None = None
    ended_after: Time | None = None
    ended_before: Time | None = None
    cause: Annotated[str, AfterValidator(_cause_key)] | None = None
    """No store can apply this one, so it is not part of the `query`."""
    sort: Literal["created", "ended"] | None = None

    def query(self) -> Query:
        bounds_end = self.ended_after is not None or self.ended_before is not None
        return Query(
            statuses=self.status,
            created_from=self.created_after,
            created_to=self.created_before,
            name=self.name,
            id_prefix=self.id_prefix,
            parent_id=self.parent,
            stall_reason=self.stall_reason,
            ended_from=self.ended_after,
            ended_to=self.ended_before,
            by_end=self.sort == "ended" if self.sort else bounds_end,
        )


class OfInstances(Filters, Paged):
    """The parameters of the `instances` route."""

    details: bool = True
    """False saves a read for each row, which then has no custom status or failure."""


class OfStats(Parameters):
    """The parameters of the `stats` route: how far back to look, and optionally at which name."""

    period: Annotated[float, PlainValidator(_period)] = 3600.0
    name: Name | None = None


class Body(_Request):
    """The base of every POST route's JSON body.

    `ManagementApi` calls `read`, which raises `ApiError` for an unknown field or a wrong type.
    """

    @classmethod
    def read(cls, body: bytes) -> Self:
        # Parsing would build an object for each value, and then an error for each unknown key.
        if _has_more_tokens(body, MAX_JSON_TOKENS):
            raise malformed(
                "The body has too many keys or values, or is nested too deeply. Send a flat object "
                f"with no keys but {cls._known()}, and any payload as a string."
            )
        with cls._refusing():
            return cls.model_validate_json(body, strict=True)


class Start(Body):
    """The body of the `start` route. Without an `id`, the sidecar generates one."""

    name: Name
    id: str | None = None
    input: str | None = None
    start_at: Time | None = None
    id_reuse: Literal["reject"] | None = None


class Target(Body):
    """The body of the `retry` route, and the base of the others that act on one instance.

    If `createdAt` or `status` is given and the instance no longer matches it, the action is
    refused.
    """

    id: Name
    created_at: Time | None = None
    status: Statuses | None = None


class Rerun(Target):
    """The body of the `rerun` route, which starts a new instance from an event of an old one.

    With `once`, it is refused if the old one has been rerun before.
    """

    event_id: int = Field(0, ge=0, lt=2**31)
    new_id: str | None = None
    input: str | None = None
    once: bool = False


class RaiseEvent(Target):
    """The body of the `raise-event` route: the event's name and its optional payload.

    With `orStart`, that workflow is first started if none is live under the ID.
    """

    name: Name
    input: str | None = None
    or_start: Name | None = None
    start_input: str | None = None
    id_reuse: Literal["reject"] | None = None


class WithReason(Target):
    """The body of the `suspend` and `resume` routes, with an optional reason for the history."""

    reason: str | None = None


class Terminate(Target):
    """The body of the `terminate` route. By default, child workflows are terminated too."""

    output: str | None = None
    recursive: bool = True


class Resolve(Target):
    """The body of the `resolve` route: an activity's task ID, and its `output` or its `error`."""

    task: int = Field(ge=0, lt=2**31)
    output: Annotated[str, AfterValidator(_json_text)] | None = None
    error: Annotated[str, Field(min_length=1)] | None = None


class Purge(Target):
    """The body of the `purge` route. With `force`, an unfinished instance is purged too."""

    force: bool = False
    recursive: bool = True
