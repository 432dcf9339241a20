"""Dapr's metadata API: what this sidecar is, and the attributes that its app has set."""

from collections.abc import Callable, Sequence
from importlib.metadata import version

from perdure.wire import dapr_api_pb2 as api
from perdure_sidecar.api.backend import Backend
from perdure_sidecar.api.errors import ApiError

MAX_ATTRIBUTES = 1000
MAX_ATTRIBUTE_BYTES = 1 << 20
"""For all keys and values together."""


class MetadataApi:
    """Answers Dapr's metadata calls for both the HTTP and the gRPC server.

    The attributes that the app sets are limited in number and size, and last until the sidecar
    stops.
    """

    def __init__(
        self,
        backend: Backend,
        app_id: str,
        features: Sequence[str],
        components: Sequence[api.RegisteredComponents],
        policy_names: Callable[[], Sequence[str]] = tuple,
    ) -> None:
        self.app_id = app_id
        self._backend = backend
        self._features = features
        self._components = components
        self._policy_names = policy_names
        self._attributes: dict[str, str] = {}

    def get(self) -> api.GetMetadataResponse:
        ready, schedulers = self._backend.ready, self._backend.schedulers()
        metadata = api.GetMetadataResponse(
            id=self.app_id,
            runtime_version=version("perdure"),
            enabled_features=self._features,
            registered_components=self._components,
            extended_metadata=self._attributes,
            actor_runtime=api.ActorRuntime(
                runtime_status=api.ActorRuntime.RUNNING if ready else api.ActorRuntime.INITIALIZING,
                host_ready=ready,
            ),
            scheduler=api.MetadataScheduler(connected_addresses=schedulers) if schedulers else None,
        )
        metadata.MergeFrom(self.workflows())
        return metadata

    def workflows(self) -> api.GetMetadataResponse:
        """Beside a daprd, this is the only part of the metadata that is Perdure's."""
        return api.GetMetadataResponse(
            workflows=api.MetadataWorkflows(connected_workers=self._backend.connected_workers),
            workflow_access_policies=[
                api.MetadataWorkflowAccessPolicy(name=name) for name in self._policy_names()
            ],
        )

    def set(self, key: str, value: str) -> None:
        if not key:
            raise ApiError(400, "ERR_MALFORMED_REQUEST", "The attribute has no key. Give one.")
        attributes = self._attributes | {key: value}
        size = sum(len(text.encode()) for pair in attributes.items() for text in pair)
        if len(attributes) > MAX_ATTRIBUTES or size > MAX_ATTRIBUTE_BYTES:
            raise ApiError(
                413,
                "ERR_METADATA_TOO_LARGE",
                f"A sidecar keeps at most {MAX_ATTRIBUTES} attributes, of {MAX_ATTRIBUTE_BYTES} "
                "bytes in all. Overwrite one, or store less.",
            )
        self._attributes = attributes
