"""Gives the operator the right to read Secrets in the namespaces that it serves, and no others.

RBAC cannot select namespaces by label, so each gets a RoleBinding. The chart's admission policy
refuses one in a namespace that the selector does not match, whatever this code asks for.
"""

import logging
from contextlib import suppress

from perdure.together import wait_at_most
from perdure_operator.catalog import Catalog
from perdure_operator.kube import (
    CLUSTER_ROLES,
    ROLE_BINDINGS,
    Conflict,
    Kube,
    KubeError,
    NotFound,
    Object,
    path_of,
)

log = logging.getLogger(__name__)

ROLE = "perdure-secret-reader"
"""The chart's ClusterRole, and each RoleBinding."""

_PERIOD = 30.0
_FIRST_RETRY_DELAY = 0.5
_RBAC = "rbac.authorization.k8s.io"


class SecretGrants:
    """Keeps one RoleBinding in each served namespace. It runs only with a namespace selector."""

    def __init__(self, kube: Kube, catalog: Catalog, namespace: str) -> None:
        self._kube, self._catalog, self._namespace = kube, catalog, namespace
        self.tried = False
        """Until the first attempt has ended, a sidecar might be refused its Secrets."""

    async def run(self) -> None:
        await self._catalog.synced()
        delay, last_failure = _FIRST_RETRY_DELAY, ""
        while True:
            self._catalog.selection_changed.clear()
            try:
                await self.keep()
                wait, delay, last_failure = _PERIOD, _FIRST_RETRY_DELAY, ""
            except KubeError as error:
                if str(error) != last_failure:
                    log.warning("cannot keep its right to read Secrets: %s", error)
                # Admission learns of a namespace's new label a moment after the operator does.
                wait, delay, last_failure = delay, min(2 * delay, _PERIOD), str(error)
            self.tried = True
            await wait_at_most(wait, self._catalog.selection_changed.wait())

    async def keep(self) -> None:
        """Raises the last `KubeError`, once it has tried every namespace."""
        role = await self._kube.request("GET", path_of(CLUSTER_ROLES, None, ROLE))
        listed = await self._kube.request(
            "GET", path_of(ROLE_BINDINGS, None), field_selector=f"metadata.name={ROLE}"
        )
        bound = {each["metadata"]["namespace"] for each in listed["items"] or ()}
        served, failure = self._catalog.selected, None
        for namespace in sorted(served ^ bound):
            try:
                with suppress(Conflict, NotFound):  # Another replica was first.
                    if namespace in served:
                        await self._kube.create(ROLE_BINDINGS, namespace, self._binding(role))
                    else:
                        await self._kube.request("DELETE", path_of(ROLE_BINDINGS, namespace, ROLE))
            except KubeError as error:
                if not error.status:
                    raise
                if "is being terminated" not in str(error):
                    failure = error
        if failure:
            raise failure

    def _binding(self, role: Object) -> Object:
        reference = {"kind": "ClusterRole", "name": ROLE}
        # With the role as their owner, they go when the chart is uninstalled.
        owner = reference | {"apiVersion": f"{_RBAC}/v1", "uid": role["metadata"]["uid"]}
        account = {"kind": "ServiceAccount", "name": "perdure-operator"}
        return {
            "metadata": {"name": ROLE, "ownerReferences": [owner]},
            "roleRef": reference | {"apiGroup": _RBAC},
            "subjects": [account | {"namespace": self._namespace}],
        }
