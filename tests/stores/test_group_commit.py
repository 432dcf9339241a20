import asyncio

import async_solipsism
import pytest

from perdure_sidecar.core.records import Section
from perdure_sidecar.stores import group_commit
from perdure_sidecar.stores.group_commit import GroupCommit
from perdure_sidecar.stores.protocol import StoreUnavailable
from tests.support.store_records import create


def run(writes, seconds_per_batch=1, close_after=None):
    """On a virtual clock. Returns the batches, each caller's outcome and the time taken."""
    batches = []

    async def apply(batch):
        batches.append(list(batch))
        await asyncio.sleep(seconds_per_batch)
        return [None] * len(batch)

    async def scenario():
        commits = GroupCommit(lambda write: write.instance_id, apply, timeout=10)
        calls = asyncio.gather(*map(commits.commit, writes), return_exceptions=True)
        if close_after is not None:
            await asyncio.sleep(close_after)
            await commits.close()
        results = [result and type(result) for result in await calls]
        return batches, results, asyncio.get_running_loop().time()

    with asyncio.Runner(loop_factory=async_solipsism.EventLoop) as runner:
        return runner.run(scenario())


def test_a_batch_is_bounded_by_count():
    batches, _, _ = run([create(str(n)) for n in range(600)])
    assert list(map(len, batches)) == [256, 256, 88]


def test_a_batch_is_bounded_by_size_and_a_huge_write_goes_alone():
    sizes = {"a": 1, "b": 1, "c": 9, "d": 3, "e": 2}
    writes = [create(i, [(Section.INBOX, 0, bytes(size << 20))]) for i, size in sizes.items()]
    assert run(writes)[0] == [["a", "b"], ["c"], ["d"], ["e"]]


def test_an_instance_appears_once_in_a_batch():
    assert run([create(i) for i in "abaca"])[0] == [["a", "b", "c"], ["a"], ["a"]]


def test_a_write_that_has_waited_past_its_deadline_is_never_sent():
    batches, results, _ = run([create("a")] * 4, seconds_per_batch=6)
    assert len(batches) == 2
    assert results == [None, None, StoreUnavailable, StoreUnavailable]


def test_the_queue_is_bounded(monkeypatch):
    monkeypatch.setattr(group_commit, "MAX_WAITING_WRITES", 2)
    assert run([create(i) for i in "abc"])[1] == [None, None, StoreUnavailable]


def test_close_ends_on_time_and_answers_everyone_when_the_store_hangs():
    _, results, elapsed = run([create("a")] * 2, seconds_per_batch=1000, close_after=1)
    assert results == [StoreUnavailable] * 2
    assert elapsed == pytest.approx(1 + group_commit.CLOSE_GRACE)


@pytest.mark.parametrize("fault", [KeyError("bug"), asyncio.CancelledError(), "no outcomes"])
def test_an_unexpected_error_fails_its_batch_as_unknown_and_the_next_batch_runs(fault, caplog):
    faults = [fault]

    async def apply(batch):
        if not faults:
            return [None] * len(batch)
        if isinstance(faults.pop(), str):
            return []
        raise fault

    async def scenario():
        commits = GroupCommit(lambda write: write, apply, timeout=10)
        calls = asyncio.gather(*map(commits.commit, [create()] * 2), return_exceptions=True)
        return await asyncio.wait_for(calls, 60)

    with asyncio.Runner(loop_factory=async_solipsism.EventLoop) as runner:
        first, second = runner.run(scenario())
    assert (type(first), second) == (StoreUnavailable, None)
    assert "Traceback" in caplog.text
