"""Generates the CustomResourceDefinitions from the models that a sidecar reads manifests with.

`python -m crd_generator.generate DIRECTORY...` writes them. The schemas have no
defaults and prune nothing under `spec`, so a resource reads back as it was written.
"""

import inspect
import sys
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import yaml
from pydantic.alias_generators import to_camel
from pydantic.fields import FieldInfo

from crd_generator import access_policy
from crd_generator.status import COLUMNS, STATUS
from perdure.manifests import Component, Configuration
from perdure.manifests.schema import model as fields
from perdure.manifests.schema.model import ClosedModel, Model, Resource
from perdure.manifests.schema.workflow import (
    LONGEST_KEY_PREFIX,
    LONGEST_RATE_INTERVAL,
    SMALLEST_THRESHOLD,
    ActivityPolicySpec,
    HistorySize,
    PayloadOffload,
    RateLimit,
    WorkflowPolicySpec,
)

Schema = dict[str, Any]

MAX_ITEMS = 1000
"""In one list. The API server takes no rule on the items of a list that has no bound."""

_HEADER = "# Generated from perdure.manifests by `make crds`. Do not edit.\n"
_ANYTHING: Schema = {"x-kubernetes-preserve-unknown-fields": True}
_RULES = "x-kubernetes-validations"

_DURATION = "self.matches('^[+-]?(0|([0-9.]+([nu\u00b5\u03bcm]?s|m|h))+)$')"
_DURATION_ADVICE = (
    "Write it like 90s, 1.5h or 2h45m. There is no unit for days: a day is 24h and a week 168h."
)
_SIZE = "self.matches('^[+]?[0-9.]+([kMGTPE]|[KMGTPE]i|[eE][+]?[0-9])?$')"


def _rule(rule: str, message: str) -> Schema:
    return {"rule": rule, "message": message}


def _number_or_text(if_number: str, if_text: str, message: str) -> Schema:
    rule = f"type(self) == int ? {if_number} : (self == '' || {if_text})"
    return {"x-kubernetes-int-or-string": True, "maxLength": 64, _RULES: [_rule(rule, message)]}


# `kubectl explain` shows <Object> for whatever may be written either with quotes or without, and a
# schema with one type would refuse the other. So the description gives the type.
_INTEGER: Schema = {"description": "Type: integer, with or without quotes."}
_A_DURATION: Schema = {"description": "Type: duration, such as 90s or 2h45m."}
_A_SIZE: Schema = {"description": "Type: size, such as 1024 or 256Ki."}
_BOOLEAN: Schema = {"description": "Type: boolean, with or without quotes."}

_SCALARS: list[tuple[Any, Schema]] = [
    (fields.Text, {"type": "string"}),
    (fields.Verbatim, _ANYTHING),
    (fields.Number, {"type": "number"}),
    # A schema has no type for "true or false, quoted or not".
    (fields.Flag, _BOOLEAN | _ANYTHING | {"enum": [True, False, "true", "false"]}),
    (
        fields.Int32,
        _INTEGER
        | _number_or_text(
            f"self >= {-(2**31)} && self < {2**31}",
            f"int(self) >= {-(2**31)} && int(self) < {2**31}",
            f"must be a whole number under {2**31}. Write plain digits, as in 100.",
        ),
    ),
    (
        fields.Count,
        _INTEGER
        | _number_or_text(
            f"self > 0 && self < {2**31}",
            f"int(self) > 0 && int(self) < {2**31}",
            f"must be a whole number above zero and under {2**31}. Write plain digits, as in 10.",
        ),
    ),
    (
        fields.Priority,
        _INTEGER
        | _number_or_text(
            f"self >= 1 && self <= {fields.LOWEST_PRIORITY}",
            f"int(self) >= 1 && int(self) <= {fields.LOWEST_PRIORITY}",
            f"is not a priority. Write 1, which goes first, to {fields.LOWEST_PRIORITY}.",
        ),
    ),
    (
        fields.Duration,
        _A_DURATION
        | _number_or_text(
            "self == 0",
            f"{_DURATION} && duration(self) >= duration('0s')",
            f"must be a duration of 0s or more. {_DURATION_ADVICE}",
        ),
    ),
    (
        fields.PositiveDuration,
        _A_DURATION
        | _number_or_text(
            "false",
            f"{_DURATION} && duration(self) > duration('0s')",
            f"must be a duration above zero. {_DURATION_ADVICE}",
        ),
    ),
    (
        fields.SignedDuration,
        _A_DURATION
        | _number_or_text("self == 0", _DURATION, f"must be a duration. {_DURATION_ADVICE}"),
    ),
    (
        fields.Size,
        _A_SIZE
        | _number_or_text(
            "self > 0",
            f"{_SIZE} && quantity(self).isGreaterThan(quantity('0'))",
            "must be a size above zero. Write bytes, or a number followed by Ki, Mi, Gi, k, M or "
            "G, as in 256Ki.",
        ),
    ),
]


_NARROWER: dict[tuple[type[Model], str], Schema] = {
    (ActivityPolicySpec, "name"): {"minLength": 1},
    (WorkflowPolicySpec, "name"): {"minLength": 1},
    (PayloadOffload, "threshold"): _number_or_text(
        f"self >= {SMALLEST_THRESHOLD}",
        f"{_SIZE} && !quantity(self).isLessThan(quantity('{SMALLEST_THRESHOLD}'))",
        "must be a size of 1Ki or more. Write bytes, or a number followed by Ki, Mi, Gi, k, M or "
        "G, as in 256Ki.",
    ),
    (PayloadOffload, "key_prefix"): {
        "maxLength": LONGEST_KEY_PREFIX,
        _RULES: [
            _rule(
                "self == '' || (self.matches('^[A-Za-z0-9_.-]+(/[A-Za-z0-9_.-]+)*$') && "
                "!self.matches('(^|/)[.][.]?(/|$)'))",
                "cannot start a key. Write ASCII letters, digits, '-', '_' and '.', with single "
                "slashes between segments, none of which is '.' or '..'.",
            )
        ],
    },
}
"""Fields that take less than their type does."""


def _schema(annotation: Any) -> Schema:
    for known, schema in _SCALARS:
        if annotation == known:
            return dict(schema)
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType):
        (present,) = (each for each in arguments if each is not NoneType)
        return _schema(present)
    if origin is Annotated:
        return _schema(arguments[0])
    if origin is Literal:
        rule = f"self.lowerAscii() in {['', *arguments]}"
        choice = _rule(rule, f"is not a known choice. Write {' or '.join(arguments)}.")
        return {"type": "string", "maxLength": 64, _RULES: [choice]}
    if origin is list:
        return {"type": "array", "maxItems": MAX_ITEMS, "items": _schema(arguments[0])}
    if origin is dict:
        return {"type": "object", "additionalProperties": _schema(arguments[1])}
    if annotation is str:
        return {"type": "string"}
    if issubclass(annotation, Model):
        return _object(annotation)
    raise TypeError(f"{annotation} has no schema. Add one to _SCALARS.")


def _properties(model: type[Model], skipped: tuple[str, ...] = ()) -> Schema:
    # Pydantic takes `Annotated` apart, and with it what tells a duration from other text.
    declared: dict[str, Any] = {}
    for base in reversed(model.__mro__):
        declared |= inspect.get_annotations(base)
    properties = {
        to_camel(name): _described(field, _schema(declared[name]))
        | _bounds(field)
        | _NARROWER.get((model, name), {})
        for name, field in model.model_fields.items()
        if name not in skipped
    }
    required = [to_camel(name) for name, field in model.model_fields.items() if field.is_required()]
    return {"type": "object", "properties": properties} | (
        {"required": required} if required else {}
    )


def _described(field: FieldInfo, schema: Schema) -> Schema:
    """A type's own description follows the field's."""
    description = " ".join(filter(None, (field.description, schema.get("description"))))
    return {"description": description} | {k: v for k, v in schema.items() if k != "description"}


def _bounds(field: FieldInfo) -> Schema:
    low = [each.gt for each in field.metadata if hasattr(each, "gt")]
    high = [each.le for each in field.metadata if hasattr(each, "le")]
    if not (low and high):
        return {}
    message = f"must be above {low[0]} and at most {high[0]}. Write it like {field.default}."
    return {_RULES: [_rule(f"self > {float(low[0])} && self <= {float(high[0])}", message)]}


def _object(model: type[Model]) -> Schema:
    schema = _properties(model) | _ANYTHING
    properties, rules = schema["properties"], []
    for key in model.unused:
        properties[key] = {"description": "Legal in Dapr. Perdure does not use it.", **_ANYTHING}
    # A rule reads only keys that the schema has, and `kubectl explain` lists them all. So the
    # operator refuses a Configuration's misplaced keys. A Component has no status to report them.
    for key, place in model.misplaced.items() if model.__module__ == Component.__module__ else ():
        properties[key] = {"description": f"Refused here: it belongs {place}.", **_ANYTHING}
        rules.append(_rule(f"!{_has(key)}", f"{key} is in the wrong place. Put it {place}."))
    if issubclass(model, ClosedModel):
        # Pruning would drop a misspelt key silently for every client but kubectl. A rule cannot
        # read a key that the schema lacks, but the object's size counts it.
        known = " + ".join(f"({_has(key)} ? 1 : 0)" for key in properties)
        message = f"has a key that is not known. Use only {', '.join(model.written_fields())}."
        rules.append(_rule(f"size(dyn(self)) == {known}", message))
    if model is HistorySize:
        rules.append(_ratios_in_order())
    if model is RateLimit:
        rules.append(_rate_not_too_slow())
    return schema | ({_RULES: rules} if rules else {})


def _has(key: str) -> str:
    return f"has(dyn(self).{key})"


def _ratios_in_order() -> Schema:
    default = HistorySize()
    return _rule(
        f"(has(self.suggestRatio) ? self.suggestRatio : {default.suggest_ratio}) <= "
        f"(has(self.warnRatio) ? self.warnRatio : {default.warn_ratio})",
        f"suggestRatio ({default.suggest_ratio} if unset) is above warnRatio "
        f"({default.warn_ratio} if unset). Lower the first or raise the second.",
    )


def _rate_not_too_slow() -> Schema:
    return _rule(
        "!has(self.per) || !has(self.count) || type(self.per) == int || self.per == '' || "
        f"duration(self.per).getSeconds() <= int(self.count) * {LONGEST_RATE_INTERVAL}",
        "is less than one an hour. Raise the rate, or use a schedule.",
    )


def _definition(model: type[Resource], description: str, columns: list[Schema]) -> Schema:
    kind = model.__name__
    schema = {"description": description, **_properties(model, skipped=("metadata",))}
    schema["properties"]["metadata"] = {"type": "object"}
    age = {"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}
    version = {"name": "v1alpha1", "served": True, "storage": True}
    version["additionalPrinterColumns"] = [*columns, age]
    if model is Configuration:
        schema["properties"]["status"] = STATUS
        version["subresources"] = {"status": {}}
    return _named(kind, f"{kind.lower()}s", version | {"schema": {"openAPIV3Schema": schema}})


def _named(kind: str, plural: str, version: Schema) -> Schema:
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.dapr.io"},
        "spec": {
            "group": "dapr.io",
            "scope": "Namespaced",
            "names": {
                "kind": kind,
                "listKind": f"{kind}List",
                "singular": kind.lower(),
                "plural": plural,
                "categories": ["dapr"],
            },
            "versions": [version],
        },
    }


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def files() -> dict[str, str]:
    """The text of each file, by its name."""
    definitions = (
        _definition(Configuration, "The settings of the sidecars that name it.", COLUMNS),
        _definition(
            Component,
            "A state store, a secret store or another service that sidecars use.",
            [{"name": "Type", "type": "string", "jsonPath": ".spec.type"}],
        ),
        _named("WorkflowAccessPolicy", "workflowaccesspolicies", access_policy.version()),
    )
    return {
        f"{each['spec']['names']['plural']}.yaml": _HEADER
        + yaml.dump(each, Dumper=_Dumper, sort_keys=False, width=100)
        for each in definitions
    }


if __name__ == "__main__":
    for directory in map(Path, sys.argv[1:]):
        directory.mkdir(parents=True, exist_ok=True)
        for file_name, text in files().items():
            (directory / file_name).write_text(text, encoding="utf-8")
