"""Keeps the catalog's WorkflowAccessPolicies in step with the cluster.

Their CRD may be missing, and may come later, so they are not read with the other resources.
"""

import asyncio
import logging
from collections.abc import Callable

from perdure_operator.catalog import Catalog
from perdure_operator.kube import ACCESS_POLICIES, Kube, KubeError, NotFound, Object, path_of

log = logging.getLogger(__name__)

LIST_PERIOD = 30.0
RETRY_PERIOD = 2.0
"""Also how soon a CRD that was missing is noticed."""
_SHORTEST_PERIOD = 0.25


class PolicyFeed:
    """Lists the policies again whenever one has changed. The process runs it.

    A list that fails changes nothing, so only a deletion ever ends a policy. Delivery waits for
    `synced`, and the health check reads `why_not_ready`.
    """

    def __init__(self, kube: Kube, catalog: Catalog) -> None:
        self._kube, self._catalog = kube, catalog
        self._failure = ""
        self.synced = asyncio.Event()
        self.on_read: Callable[[], None] = lambda: None
        self.resources: list[Object] = []
        self.has_status = False
        """Whether their CRD has a status subresource. Dapr's own has none."""

    @property
    def why_not_ready(self) -> str | None:
        if self.synced.is_set():
            return None
        return f"the WorkflowAccessPolicies have not been read yet. {self._failure}".strip()

    async def run(self) -> None:
        while True:
            try:
                if version := await self._list():
                    await asyncio.sleep(_SHORTEST_PERIOD)
                    await self._kube.wait_for_change(ACCESS_POLICIES, version, LIST_PERIOD)
                    self._failure = ""
                    continue
            except KubeError as error:
                if str(error) != self._failure:
                    log.warning("cannot read the WorkflowAccessPolicies: %s", error)
                self._failure = str(error)
            await asyncio.sleep(RETRY_PERIOD)

    async def _list(self) -> str:
        """Returns the list's version, which is empty if there is no CRD."""
        try:
            listed = await self._kube.request("GET", path_of(ACCESS_POLICIES, None))
        except NotFound:
            listed = {"items": [], "metadata": {"resourceVersion": ""}}
        resources = list(listed["items"] or ())
        if resources:
            self.has_status = await self._kube.has_status(ACCESS_POLICIES)
        for resource in resources:
            resource["metadata"].pop("managedFields", None)
        self.resources = resources
        self._catalog.put_access_policies(resources)
        self.synced.set()
        self.on_read()
        return str(listed["metadata"]["resourceVersion"])
