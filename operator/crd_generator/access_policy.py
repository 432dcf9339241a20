"""The schema of a WorkflowAccessPolicy.

It has no validation rules, since the API server finds them too costly for lists within lists. An
unknown key is kept, so that it is refused: pruning a misspelt `requires` would grant too much.
"""

from typing import Any

from crd_generator.status import ACCESS_POLICY_COLUMNS, ACCESS_POLICY_STATUS
from perdure.manifests import WorkflowAccessPolicy
from perdure.manifests.schema.access_policy import LONGEST_NAME, ONE_APP_ID

_Schema = dict[str, Any]

_KEPT = ("description", "type", "enum", "required", "minItems", "maxItems")


def version() -> _Schema:
    written = WorkflowAccessPolicy.model_json_schema()
    schema = _structural(written, written["$defs"], "")
    schema["description"] = "Which other apps may use an app's workflows and activities."
    schema["properties"] |= {
        "apiVersion": {"type": "string"},
        "kind": {"type": "string"},
        "metadata": {"type": "object"},
        "status": ACCESS_POLICY_STATUS,
    }
    return {
        "name": "v1alpha1",
        "served": True,
        "storage": True,
        "additionalPrinterColumns": ACCESS_POLICY_COLUMNS,
        "subresources": {"status": {}},
        "schema": {"openAPIV3Schema": schema},
    }


def _structural(written: _Schema, models: _Schema, key: str) -> _Schema:
    """Pydantic's schema, with no reference or default, which Kubernetes does not take."""
    written = models.get(written.get("$ref", "").rpartition("/")[2], {}) | written
    schema = {each: written[each] for each in _KEPT if each in written}
    if "properties" in written:
        fields = written["properties"].items()
        schema["properties"] = {name: _structural(each, models, name) for name, each in fields}
        schema["x-kubernetes-preserve-unknown-fields"] = True
    elif "items" in written:
        schema["items"] = _structural(written["items"], models, key)
    elif "enum" not in written:
        schema |= {"minLength": 1, "maxLength": LONGEST_NAME}
        schema |= {"pattern": ONE_APP_ID} if key in ("appID", "scopes") else {}
    return schema
