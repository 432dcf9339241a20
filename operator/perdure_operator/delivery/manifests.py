"""Selects what one sidecar may be sent."""

import json
import logging
from dataclasses import dataclass

from perdure import delivery
from perdure.manifests import Configuration, ManifestError, delivered
from perdure.manifests.problems import quoted
from perdure.wire import operator_pb2 as wire
from perdure_operator.catalog import Catalog
from perdure_operator.delivery.identity import Caller
from perdure_operator.delivery.secrets import Secrets, Undeliverable
from perdure_operator.kube import KubeError

log = logging.getLogger(__name__)

MAX_SPARES = 32
"""Spares are Components that are sent only because earlier payloads may be stored in them."""
MAX_SECRETS = 32
"""The limit applies to what an app needs, and again to its spares. Each Secret costs a request."""
_MAX_BYTES = delivery.MAX_UPDATE_BYTES - 1024


@dataclass(frozen=True, slots=True)
class View:
    """The Configuration and Components that apply to one caller, without their secrets.

    Making one needs no request, so `Delivery` compares views to see whether it must send an update.
    """

    configuration: delivered.Resource | None
    components: list[delivered.Resource]
    unusable: str = ""
    """Why the Configuration's offload target is refused. A starting sidecar finds that itself."""

    @classmethod
    def of(cls, caller: Caller, catalog: Catalog) -> "View":
        namespace, app_id = caller.identity.namespace, caller.identity.app_id
        written = catalog.written(namespace, caller.configuration)
        components = delivered.in_scope(catalog.components(namespace), app_id)
        return cls(
            delivered.essentials(written) if written else None,
            [delivered.essentials(component) for component in components],
            catalog.unusable(namespace, caller.configuration),
        )


async def manifests_for(
    caller: Caller, view: View, secrets: Secrets
) -> tuple[wire.Manifests, frozenset[str]]:
    """Returns the manifests and the feature gates they enable. Retry after a `KubeError`."""
    namespace = caller.identity.namespace
    try:
        if caller.configuration and view.configuration is None:
            raise Undeliverable(
                f"There is no Configuration {quoted(caller.configuration)} in the namespace "
                f"{namespace}. Apply it, or correct the pod's dapr.io/config annotation."
            )
        configuration = delivered.read_configuration(view.configuration, caller.beside_daprd)
        components = delivered.needed(view.components, configuration)
        wanted = delivered.secrets_wanted(components, configuration)
        if len(wanted) > MAX_SECRETS:
            raise Undeliverable(
                f"The app's state and offload Components refer to more than {MAX_SECRETS} "
                "secrets. Use fewer."
            )
        manifests = wire.Manifests(
            configuration=_json(delivered.overlaid(view.configuration))
            if view.configuration
            else "",
            components=map(_json, components),
            secrets=await secrets.read(wanted),
            unmarked_stores=delivered.unmarked_stores(view.components),
        )
        if manifests.ByteSize() > _MAX_BYTES:
            raise Undeliverable(
                "The app's Configuration, Components and secrets are larger than "
                f"{delivery.MAX_UPDATE_BYTES >> 20} MiB together. Make them smaller."
            )
        await _add_spares(manifests, view, configuration, secrets)
        if not caller.beside_daprd:
            others = [each for each in view.components if _json(each) not in manifests.components]
            more = wire.Manifests(other_components=map(delivered.label, others[:MAX_SPARES]))
            if manifests.ByteSize() + more.ByteSize() <= _MAX_BYTES:
                manifests.MergeFrom(more)
    except (Undeliverable, ManifestError) as problem:
        return wire.Manifests(problem=str(problem)), frozenset()
    except KubeError:
        raise
    except Exception as error:
        log.exception("cannot prepare an app's manifests", extra={"app": str(caller.identity)})
        cause = f"The operator failed on this app's manifests, with {type(error).__name__}."
        return wire.Manifests(
            problem=f"{cause} Undo the last change, and see its log."
        ), frozenset()
    return manifests, frozenset(configuration.enabled_features())


def _json(resource: delivered.Resource) -> str:
    return json.dumps(resource, sort_keys=True)


async def _add_spares(
    manifests: wire.Manifests, view: View, configuration: Configuration, secrets: Secrets
) -> None:
    """A broken spare never stops the sidecar, since it may have nothing to do with workflows."""
    allowance = MAX_SECRETS
    for group in delivered.spares(view.components, MAX_SPARES):
        sent = [(secret.name, secret.key) for secret in manifests.secrets]
        wanted = [w for w in delivered.secrets_wanted(group, configuration) if w not in sent]
        more = wire.Manifests(
            components=[text for text in map(_json, group) if text not in manifests.components]
        )
        if len(wanted) <= allowance:
            allowance -= len(wanted)
            try:
                more.secrets.extend(await secrets.read(wanted))
            except Undeliverable as problem:
                log.info("sending a Component without its secrets: %s", problem)
        if manifests.ByteSize() + more.ByteSize() <= _MAX_BYTES:
            manifests.MergeFrom(more)
