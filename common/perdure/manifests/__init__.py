"""Reads and validates Dapr Configuration and Component manifests.

Settings that have no bearing on workflows are ignored. Settings that restrict or protect a sidecar
are either enforced or refused. A likely typo that would silently lose a setting is an error.

`source` parses YAML, `schema` has the models, and `checks` validates the one against the other.
The entry points are `app` for files, `delivered` for Kubernetes and `offline` for validation.
"""

from perdure.manifests.app import App, load_app, load_configuration
from perdure.manifests.problems import Location, ManifestError
from perdure.manifests.schema.access import ApiSpec
from perdure.manifests.schema.access_policy import WorkflowAccessPolicy
from perdure.manifests.schema.component import Component, ResolvedComponent
from perdure.manifests.schema.configuration import Configuration
from perdure.manifests.schema.workflow import OffloadSettings

__all__ = [
    "ApiSpec",
    "App",
    "Component",
    "Configuration",
    "Location",
    "ManifestError",
    "OffloadSettings",
    "ResolvedComponent",
    "WorkflowAccessPolicy",
    "load_app",
    "load_configuration",
]
