"""Dapr Configuration and Component files, read as their authors meant them.

What has no bearing on workflows is passed over. What would restrict or protect a sidecar is
enforced or refused. What looks like a slip that loses meaning is an error.
"""

from perdure.manifests.app import App, load_app, load_configuration
from perdure.manifests.problems import Location, ManifestError, Problem
from perdure.manifests.schema.access import ApiSpec
from perdure.manifests.schema.component import Component, ComponentInfo, ResolvedComponent
from perdure.manifests.schema.configuration import Configuration
from perdure.manifests.schema.metrics import MetricsSettings
from perdure.manifests.schema.workflow import OffloadSettings, WorkflowSettings

__all__ = [
    "ApiSpec",
    "App",
    "Component",
    "ComponentInfo",
    "Configuration",
    "Location",
    "ManifestError",
    "MetricsSettings",
    "OffloadSettings",
    "Problem",
    "ResolvedComponent",
    "WorkflowSettings",
    "load_app",
    "load_configuration",
]
