"""The `limits` route adds up what every replica reports, and names those that report nothing."""

import asyncio

from perdure_sidecar.api.management import limits
from perdure_sidecar.cluster import uses
from perdure_sidecar.core.policy import ActivityPolicy, MaxRunning, Rate, WorkflowPolicy
from perdure_sidecar.runtime.settings import Limit
from tests.recovery.lab import now, simulated


async def read(sidecar, behind=""):
    return await sidecar.process.call(limits.read, sidecar.engine, limits.OfLimits(behind=behind))


def figures(entries, *names):
    return [tuple(entry[name] for name in names) for entry in entries]


@simulated(schedulers=1)
async def test_every_replica_gives_the_whole_apps_figures(lab):
    policy = {
        "workflow_policies": (WorkflowPolicy("att*", max_running=MaxRunning("att*", 9)),),
        "activity_policies": (ActivityPolicy("ship", rate_limit=Rate("ship", 1, 3600)),),
    }
    sidecars = await lab.deploy(
        3, policy=policy, global_activity_limit=Limit(None, {"mail": 2}), activity_limit=Limit(5)
    )
    ids = []
    for number, name in enumerate(["mail"] * 6 + ["ship"] * 3 + ["mail"] * 2):
        ids.append(lab.id_on(sidecars[number % 3]))
        await lab.start(ids[-1], "attempt", {"name": name, "seconds": 500})
        await asyncio.sleep(1)

    for sidecar in sidecars:
        use = await read(sidecar)
        assert figures(use["limits"], "key", "inFlight", "effective", "waiting", "full") == [
            ("app/activity/mail", 2, 2, 4, True),
            ("sidecar/activity/", 2, 15, 7, False),
        ]
        assert figures(use["rateLimits"], "count", "perSeconds", "waiting") == [(1, 3600, 3)]
        assert figures(use["maxRunning"], "limit", "running", "waiting") == [(9, 9, 2)]
        assert (use["workers"], use["unanswered"], use["waiters"]) == (3, [], [])
        assert len({replica["address"] for replica in use["replicas"]} - {None}) == 3
        for key, waiting in {
            "app/activity/mail": ids[2:6],
            "rate/activity/ship": ids[6:9],
            "maxRunning/workflow/att*": ids[9:],
        }.items():
            assert [each["id"] for each in (await read(sidecar, key))["waiters"]] == waiting


@simulated(schedulers=1)
async def test_an_old_replica_and_a_silent_one_are_named_within_the_deadline(lab):
    asked, old, silent = await lab.deploy(3)
    del old.engine._peers._handlers.unary[uses.USE]
    silent.engine._peers._handlers.unary[uses.USE] = lambda *_: asyncio.sleep(100)

    began = now()
    use = await read(asked)

    assert now() - began < uses.USE_TIMEOUT_SECONDS + 0.1
    assert (use["workers"], len(use["replicas"])) == (1, 1)
    problems = {each["address"]: each["problem"] for each in use["unanswered"]}
    peers = asked.engine._peers._roster.peers
    assert "older release" in problems[peers[old.engine.context.member_id].address]
    assert "did not answer" in problems[peers[silent.engine.context.member_id].address]
