"""The base of the manifest models, and their field types.

A field takes either the text from a file or the typed value that the Kubernetes API returns.
A validator's message is a cause and a remedy, as two sentences.
"""

import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic.alias_generators import to_camel

from perdure.manifests.problems import quoted
from perdure.units import parse_bool, parse_duration, parse_quantity

LOWEST_PRIORITY = 5


class Model(BaseModel):
    """The base of every manifest model: immutable, with camelCase keys.

    A null or empty value counts as unset. `checks.models` validates documents against its
    subclasses, and the operator generates the CRDs from them, with each field's docstring as its
    description.
    """

    model_config = ConfigDict(
        alias_generator=to_camel,
        serialize_by_alias=True,
        frozen=True,
        use_attribute_docstrings=True,
        hide_input_in_errors=True,
        defer_build=True,
    )

    unused: ClassVar[tuple[str, ...]] = ()
    """Keys that are legal in Dapr and mean nothing here."""
    misplaced: ClassVar[Mapping[str, str]] = {}
    """Keys that people indent wrongly, and where each belongs."""

    @classmethod
    def written_fields(cls) -> dict[str, Any]:
        """Each field's type, by the key that a manifest uses for it."""
        fields = cls.model_fields.items()
        return {field.alias or to_camel(name): field.annotation for name, field in fields}

    @model_validator(mode="before")
    @classmethod
    def _drop_unset(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {k: v for k, v in data.items() if v not in (None, "") and k not in cls.unused}


class ClosedModel(Model):
    """A model that refuses unknown keys.

    It is the base for sections where ignoring a misspelt key could lose a setting that matters.
    """

    model_config = ConfigDict(extra="forbid")


def _scalar_text(value: Any) -> Any:
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, int | float) else value


def _trimmed(value: Any) -> Any:
    return value.strip() if isinstance(value, str) else _scalar_text(value)


def _flag(value: Any) -> Any:
    return parse_bool(value) if isinstance(value, str) else value


def _number(value: Any) -> Decimal:
    text = _trimmed(value)
    if not isinstance(text, str):
        raise ValueError("this is not a number. Write one, such as 100.")
    if re.fullmatch(r"[+-]?0[0-9]+", text):
        raise ValueError(f"{quoted(text)} could be octal or decimal. Drop the leading zero.")
    digits = r"[0-9]{1,20}(_[0-9]{3}){0,6}"
    if not re.fullmatch(rf"[+-]?({digits}(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]{{1,2}})?", text):
        raise ValueError(f"{quoted(text)} is not a number. Write plain digits, as in 1000 or 0.5.")
    return Decimal(text)


def _int32(value: Any) -> int:
    number = _number(value)
    if not -(2**31) <= number < 2**31:
        raise ValueError(f"the number is out of range. Keep it under {2**31}.")
    if number != int(number) or re.fullmatch(r"\s*[1-9][0-9]{0,2}\.000\s*", str(value)):
        raise ValueError(f"{quoted(str(value))} is not a whole number. Write digits only.")
    return int(number)


def _duration(text: str) -> str:
    if parse_duration(text) < 0:
        raise ValueError(f"{text!r} is negative. Write 0s or more, or leave the key out.")
    return text


def _positive_duration(text: str) -> str:
    if parse_duration(text) <= 0:
        raise ValueError(f"{quoted(text)} is not above zero. Write a time such as 5m or 6h.")
    return text


def _count(number: int) -> int:
    if number <= 0:
        raise ValueError(f"{number} is not above zero. Write 1 or more, or leave the key out.")
    return number


def _priority(number: int) -> int:
    if not 1 <= number <= LOWEST_PRIORITY:
        raise ValueError(f"{number} is not a priority. Write 1, which goes first, to 5.")
    return number


def _signed_duration(text: str) -> str:
    parse_duration(text)
    return text


def _size(text: str) -> str:
    if parse_quantity(text) <= 0:
        raise ValueError(f"{text!r} is not above zero. Write a size such as 256Ki.")
    return text


AnyCase = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
Verbatim = Annotated[str, BeforeValidator(_scalar_text)]
Text = Annotated[str, BeforeValidator(_trimmed)]
Flag = Annotated[bool, BeforeValidator(_flag)]
Int32 = Annotated[int, BeforeValidator(_int32)]
Count = Annotated[Int32, AfterValidator(_count)]
Priority = Annotated[Int32, AfterValidator(_priority)]
Number = Annotated[float, BeforeValidator(lambda value: float(_number(value)))]
Duration = Annotated[Text, AfterValidator(_duration)]
PositiveDuration = Annotated[Text, AfterValidator(_positive_duration)]
SignedDuration = Annotated[Text, AfterValidator(_signed_duration)]
Size = Annotated[Text, AfterValidator(_size)]


class ObjectMeta(Model):
    """The `metadata` of a resource.

    Only the name and namespace are kept; the fields that Kubernetes adds are ignored.
    """

    unused = (
        *("labels", "annotations", "uid", "resourceVersion", "generation", "creationTimestamp"),
        *("managedFields", "ownerReferences", "finalizers", "selfLink", "generateName"),
    )
    misplaced: ClassVar = {"scopes": "at the top, beside spec", "spec": "at the top"}

    name: Text = ""
    """The resource's name."""
    namespace: Text = ""
    """Only sidecars in this namespace load the resource. Empty means all."""


class Resource(Model):
    """The fields that `Configuration` and `Component` share with every Kubernetes resource.

    All have defaults, since Dapr accepts a Configuration file that has only `spec`.
    """

    unused = ("status",)

    api_version: Text = "dapr.io/v1alpha1"
    """Always dapr.io/v1alpha1."""
    kind: Text = ""
    """Configuration or Component."""
    metadata: ObjectMeta = Field(default_factory=ObjectMeta)
    """The name and namespace."""
