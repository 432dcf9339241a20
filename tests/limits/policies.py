"""An app in the simulation whose policies a test sets and edits."""

import asyncio
from dataclasses import replace

from perdure.limits import ACTIVITY, WORKFLOW
from perdure_sidecar.core.policy import ActivityPolicy, Rate, WorkflowPolicy


def activity(name, count=0, per=1, **fields):
    return ActivityPolicy(name, rate_limit=Rate(name, count, per) if count else None, **fields)


def workflow(name, count=0, per=1, **fields):
    return WorkflowPolicy(name, rate_limit=Rate(name, count, per) if count else None, **fields)


def _fields(entries):
    return {
        "activity_policies": tuple(e for e in entries if isinstance(e, ActivityPolicy)),
        "workflow_policies": tuple(e for e in entries if isinstance(e, WorkflowPolicy)),
    }


def _audit(lab, entries):
    lab.world.rates.lift()
    for entry in (entry for entry in entries if entry.rate_limit):
        kind = ACTIVITY if isinstance(entry, ActivityPolicy) else WORKFLOW
        lab.world.rates.enforce(lab.app, kind, entry.rate_limit)


async def deploy(lab, *entries, sidecars=1, window=None, **settings):
    """From here on, the audit fails any window that passes one of the rates."""
    policy = _fields(entries) | {"activities_per_worker": window}
    deployed = await lab.deploy(sidecars, policy=policy, **settings)
    _audit(lab, entries)
    return deployed


async def edit(lab, *entries):
    lab.world.rates.lift()
    for sidecar in lab.app.sidecars:
        sidecar.reconfigure(policy=replace(sidecar.settings.policy, **_fields(entries)))
    await asyncio.sleep(0.1)
    _audit(lab, entries)


async def fan(lab, instance_id, name, steps, seconds=0):
    await lab.start(instance_id, "fan", {"name": name, "steps": steps, "seconds": seconds})
    return instance_id


def received(sidecar, kind=ACTIVITY):
    return [item for item in sidecar.worker.received if item.kind == kind]
