"""An answer that never arrives must not keep its slot under a limit for ever."""

import asyncio

from perdure_sidecar.runtime.settings import Limit
from tests.recovery.lab import both_paths, simulated
from tests.recovery.meddling import HeldTurns
from tests.simulation.loop import until


@both_paths
@simulated()
async def test_the_turn_of_a_terminated_workflow_gives_up_its_slot(lab, fast_path):
    [sidecar] = await lab.deploy(fast_path=fast_path, workflow_limit=Limit(1))
    held = HeldTurns(sidecar)
    await lab.start("lost", "chain", {"steps": 0})
    await held.caught()
    held.stop_holding()
    await lab.call("terminate", "lost", None, True)
    await lab.start("next", "chain", {"steps": 0})
    assert await lab.output("next", within=70) == []


@both_paths
@simulated()
async def test_a_turn_is_sent_again_however_often_its_answer_is_lost(lab, fast_path):
    [sidecar] = await lab.deploy(fast_path=fast_path)
    held = HeldTurns(sidecar)
    await lab.start("w", "chain", {"steps": 0})
    await held.caught(2, within=70)
    held.stop_holding()
    assert await lab.output("w", within=600) == []
    assert len(held.answers) == 2


@simulated(schedulers=1)
async def test_an_answer_that_went_astray_reaches_a_sidecar_that_was_cut_off(lab):
    giver, other = await lab.deploy(2)
    held = HeldTurns(giver)
    await lab.start(lab.id_on(giver), "chain", {"steps": 0})
    await held.caught()
    held.stop_holding()
    lab.world.network.isolate(giver.name)
    await until(lambda: not other.engine._peers._roster.peers, 15)
    await other.process.call(other.engine.turn_answered, held.answers[0], "worker")
    await asyncio.sleep(5)
    assert giver.engine._dispatcher.turns.out == 1
    lab.world.network.heal(giver.name)
    await until(lambda: giver.engine._dispatcher.turns.out == 0, 15)
