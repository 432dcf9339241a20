"""The keys of a Configuration and of a Component, and the chart's values, from their schemas.

`tests/operator/test_crds.py` checks that the CRDs have the keys that a sidecar reads.
"""

import json
from collections import defaultdict

import yaml


def observe(tree, _directory):
    found = defaultdict(set)
    for file in (tree / "crds").glob("*.yaml"):
        spec = yaml.safe_load(file.read_text())["spec"]
        for version in spec["versions"]:
            schema = version["schema"]["openAPIV3Schema"]
            _walk(found, f"{spec['names']['kind']} {spec['group']}/{version['name']} ", schema, {})
    schema = json.loads((tree / "charts" / "perdure" / "values.schema.json").read_text())
    _walk(found, "chart values ", schema, schema["definitions"])
    return {path.strip(): facts for path, facts in found.items()}


def _walk(found, path, schema, definitions):
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]]
    for choice in schema.get("enum", ()):
        found[path].add(f"may be {json.dumps(choice)}")
    for key, inner in schema.get("properties", {}).items():
        # A CRD also lists the keys that are often misplaced, so that they can be reported.
        if not inner.get("description", "").startswith("Refused here"):
            found[path].add(key)
            _walk(found, f"{path}.{key}", inner, definitions)
    if "items" in schema:
        _walk(found, f"{path}[]", schema["items"], definitions)
