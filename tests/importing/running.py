"""Runs an import in the test's own process."""

from perdure.clock import SystemClock
from perdure_sidecar.core.policy import Policy
from perdure_sidecar.importing.importer import Importer
from perdure_sidecar.importing.sources.opening import open_source
from perdure_sidecar.importing.target import Target

SHOP = Policy("shop")


class Report:
    """`at` maps a stage to what happens when it begins."""

    def __init__(self, at=()):
        self.problems, self._at = {}, dict(at)

    def begin(self, stage, total):
        self._at.get(stage, lambda: None)()

    def done(self, count):
        pass

    def failed(self, instance_id, problem):
        self.problems[instance_id] = problem


async def run_import(component, store, *, policy=SHOP, clock=None, blob_stores=None, at=()):
    """Returns the tally, and the problems by instance."""
    source, report = await open_source(component), Report(at)
    try:
        target = Target(store, blob_stores, policy, clock or SystemClock())
        return await Importer(source, target, report).run(), report.problems
    finally:
        await source.close()
