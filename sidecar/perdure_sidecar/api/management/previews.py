"""The routes that say what an action would do, so that a person can be told before it is done."""

import asyncio
from collections.abc import Sequence

from perdure.wire import state_pb2 as st
from perdure_sidecar.api.management import requests, views
from perdure_sidecar.api.management.reads import existing
from perdure_sidecar.api.management.views import Json
from perdure_sidecar.core import rerun_plans
from perdure_sidecar.core.errors import InvalidRequest, NoSuchInstance, Unavailable, WorkflowError
from perdure_sidecar.core.failed_steps import Step
from perdure_sidecar.core.records import TERMINAL, Status
from perdure_sidecar.core.restore import read_header
from perdure_sidecar.runtime.engine import Engine

MAX_PLANNED_STEPS = 20
"""For each list of a plan, in which steps that are alike count as one."""


async def rerun_plan(engine: Engine, asked: requests.OfRerun) -> Json:
    summary = (await existing(engine, asked.id)).summary
    if summary.status not in TERMINAL:
        raise InvalidRequest(f"{asked.id!r} has not finished. Wait for it, or terminate it first.")
    if summary.parent_id is not None:
        raise InvalidRequest(
            f"{asked.id!r} is a child of {summary.parent_id!r}, and only the root of a tree can be "
            "rerun. Rerun that instead."
        )
    events = (await engine.workflows().history(asked.id, restored=False)).events
    plan = await asyncio.to_thread(rerun_plans.plan, asked.id, events, asked.event_id)
    failure = plan.failure
    return {
        "from": plan.start and _step(plan.start),
        "failed": failure and _step(failure.step),
        "doubtful": bool(failure and failure.is_doubtful),
        "kept": _listed(plan.kept),
        "alongside": _listed(plan.alongside),
        "later": _listed(plan.later),
        "repeats": _listed(plan.repeats),
        **views.rerun_links(read_header(summary) or st.Header()),
    }


def _step(step: Step) -> Json:
    return {"eventId": step.event_id, "kind": step.kind, "name": step.name, "outcome": step.outcome}


def _listed(steps: Sequence[rerun_plans.Alike]) -> Json:
    shown = [
        {"kind": each.kind, "name": each.name, "outcome": each.outcome, "count": each.times}
        for each in steps[:MAX_PLANNED_STEPS]
    ]
    return {"steps": shown, "more": sum(each.times for each in steps[MAX_PLANNED_STEPS:])}


async def family(engine: Engine, asked: requests.OfInstance) -> Json:
    workflows, is_complete = engine.workflows(), True
    try:
        tree = await workflows.tree(asked.id, skip_unreachable=False)
    except Unavailable:
        tree, is_complete = await workflows.tree(asked.id, skip_unreachable=True), False
    if not tree:
        raise NoSuchInstance.named(asked.id)
    own, *below = tree
    return {
        "appId": own.app_id,
        "finished": not own.live,
        "stalled": own.stalled,
        "waitingParent": await _waiting_parent(engine, own),
        "descendants": [
            {
                "id": each.instance_id,
                "appId": each.app_id,
                "finished": not each.live,
                "started": bool(each.execution_id),
            }
            for each in below
        ],
        "complete": is_complete,
    }


async def _waiting_parent(engine: Engine, child: st.Relative) -> Json | None:
    """The parent that would see this workflow fail if it were ended now."""
    origin = child.origin
    if not (child.live and child.HasField("origin")) or origin.detached:
        return None
    try:
        parent = await engine.workflows(origin.app_id).get(origin.instance_id, payloads=False)
    except WorkflowError:
        pass  # Its app is away, or does not say. It is told all the same.
    else:
        if parent is None or Status(parent.workflowStatus) in TERMINAL:
            return None
        present = parent.executionId.value
        if origin.execution_id and present and origin.execution_id != present:
            return None
    return {"id": origin.instance_id, "appId": origin.app_id or child.app_id}
