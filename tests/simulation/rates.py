"""Counts hand-overs as they leave a sidecar, and checks every window against the rate."""

import asyncio
from collections import defaultdict
from dataclasses import replace
from fnmatch import fnmatchcase

from perdure.limits import ACTIVITY, WORKFLOW
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core.policy import ActivityPolicy, Rate, WorkflowPolicy
from perdure_sidecar.core.records import Status

LONGEST_SENDING = 30
"""Seconds that work which has its token may take to reach a worker, in a storm."""


def impose(app, count, per):
    """Gives the scenario's commonest work a rate, and some of it a priority."""
    of_activities, of_chains = Rate("[em]*", count, per), Rate("chain", count, per)
    activities = (
        ActivityPolicy(of_activities.glob, rate_limit=of_activities),
        ActivityPolicy("mail", priority=5),
    )
    workflows = (
        WorkflowPolicy(of_chains.glob, rate_limit=of_chains),
        WorkflowPolicy("family", priority=1),
    )
    app.policy = replace(
        app.policy,
        activity_policies=app.policy.activity_policies + activities,
        workflow_policies=app.policy.workflow_policies + workflows,
    )
    app.world.rates.enforce(app, ACTIVITY, of_activities)
    app.world.rates.enforce(app, WORKFLOW, of_chains)


def excess(times, count, per):
    """By how much the fullest window that ends with the last hand-over passes its bound."""
    last = times[-1]
    return max(n - count * ((last - at) / per + 1) for n, at in enumerate(reversed(times), 1))


class Rates:
    def __init__(self, world):
        self._world = world
        self._enforced = {}
        self._seen = set()
        self.network_is_bad = False
        self.times = defaultdict(list)
        """Of the hand-overs, by (app id, kind, glob)."""

    def enforce(self, app, kind, rate):
        """From now on. Earlier hand-overs no longer count."""
        self._enforced[app.id, kind, rate.glob] = rate
        self.times.pop((app.id, kind, rate.glob), None)

    def lift(self):
        self._enforced.clear()

    def sent(self, sidecar, raw):
        if not self._enforced:
            return
        item, now = pb.WorkItem.FromString(raw), asyncio.get_running_loop().time()
        kind, name = self._what(sidecar.app, item)
        if item.completionToken in self._seen:  # The same turn, in case its answer was lost.
            return
        self._seen.add(item.completionToken)
        # The permits of a sidecar that is cut off go to the others, whatever it had reserved.
        if self._world.bodies.leases_can_lapse and sidecar.lost_lease_since(now - LONGEST_SENDING):
            return
        # Another replica paid for it, and cannot know how late a bad network makes it. A turn is
        # paid for as it leaves its owner.
        out = sidecar.engine.permit_holder().out()
        is_hosted = any(work.token == item.completionToken and not work.order for work in out)
        if is_hosted and (kind == WORKFLOW or self.network_is_bad):
            return
        for key, rate in self._enforced.items():
            if key[:2] == (sidecar.app.id, kind) and fnmatchcase(name, rate.glob):
                self.times[key].append(now)
                over = excess(self.times[key], rate.count, rate.per)
                self._world.audit.check(over < 1e-6, f"{key} passed its rate by {over:.2f}")

    def _what(self, app, item):
        if item.HasField("activityRequest"):
            return ACTIVITY, item.activityRequest.name
        request = item.workflowRequest
        execution = app.store.executions.get(request.executionId.value)
        name = max((event.executionStarted.name for event in request.newEvents), default="")
        is_first = name and execution and execution.status == Status.PENDING
        return (WORKFLOW if is_first else None), name
