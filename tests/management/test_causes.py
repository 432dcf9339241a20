"""Grouping failures by cause when there are too many to read at once, or they are encrypted."""

from collections import Counter
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from perdure.instants import SECOND
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.api.management import lists, requests, stats
from perdure_sidecar.core.causes import Cause, cause_of
from perdure_sidecar.core.history import chunk_of
from perdure_sidecar.core.records import UNREADABLE, Section, Status
from perdure_sidecar.payloads.encryption import AesCipher, EncryptedStore
from perdure_sidecar.runtime.commands import failures
from perdure_sidecar.runtime.commands.inspection import Inspector
from perdure_sidecar.stores.memory import MemoryStore
from tests.support.store_records import create, following

NOW = 1_900_000_000 * SECOND


def history(error_type, quoted=True, message="the gateway is down"):
    """An activity fails, and then the workflow does, with that failure or with one of its own."""
    cause = {"errorType": error_type, "errorMessage": message}
    wrapped = {"errorType": "TaskFailedError", "errorMessage": f"#1 failed: {message}"}
    own = {"errorType": "KeyError", "errorMessage": "'sku'"}
    return [
        pb.HistoryEvent(eventId=1, taskScheduled={"name": "charge"}),
        pb.HistoryEvent(eventId=-1, taskFailed={"taskScheduledId": 1, "failureDetails": cause}),
        pb.HistoryEvent(eventId=2, taskScheduled={"name": "refund"}),
        pb.HistoryEvent(eventId=-1, taskCompleted={"taskScheduledId": 2}),
        pb.HistoryEvent(
            eventId=3,
            executionCompleted={
                "workflowStatus": pb.ORCHESTRATION_STATUS_FAILED,
                "failureDetails": wrapped if quoted else own,
            },
        ),
    ]


def entries(error_type):
    return [(Section.HISTORY, 0, chunk_of([e.SerializeToString() for e in history(error_type)]))]


def failed(number, error_type):
    times = {"created_at": number, "updated_at": NOW - number}
    return create(f"f{number}", entries(error_type), status=Status.FAILED, **times)


def engine_on(store):
    """Its clock moves a second whenever it is read, so every scan runs out of time."""
    clock = SimpleNamespace(now=lambda: NOW, monotonic=iter(range(10**9)).__next__)
    inspector = Inspector(SimpleNamespace(store=store, clock=clock), None, None, None)
    return SimpleNamespace(inspector=lambda: inspector)


async def grouped(engine):
    found = await stats.stats(engine, requests.OfStats.read({}))
    groups = Counter({group["errorType"]: group["count"] for group in found["failures"]})
    return groups, sum(each["count"] for each in found["unreadFailures"])


@pytest.mark.parametrize("message", ["the gateway is down", ""])
def test_a_step_is_blamed_only_for_a_failure_that_ended_the_workflow(message):
    assert cause_of(history("Timeout", message=message)) == Cause("Timeout", "charge")
    assert cause_of(history("Timeout", quoted=False, message=message)) == Cause("KeyError")


async def test_each_call_reads_more_causes_and_says_how_many_are_left(monkeypatch):
    monkeypatch.setattr(failures, "_PAGE", 7)
    store = MemoryStore()
    writes = [failed(n, "Rare" if n in (3, 29) else "Common") for n in range(30)]
    for write in writes:
        await store.commit(write)
    engine, left = engine_on(store), 30
    while left:
        groups, unread = await grouped(engine)
        assert (groups.total() + unread, unread < left) == (30, True)
        left = unread
    assert groups == {"Common": 28, "Rare": 2}

    await store.commit(following(writes[0], put=entries("Another"), execution_id="e2"))
    monkeypatch.setattr(failures, "MAX_EXAMINED", 10)
    assert await grouped(engine) == ({"Another": 1, "Common": 8, "Rare": 1}, 20)

    cold, ids, asked = engine_on(store), [], {"cause": Cause("Rare", "charge").key}
    assert not (await lists.total(cold, requests.Filters.read(asked)))["exact"]
    while asked.get("cursor", "") is not None:
        page = await lists.instances(cold, requests.OfInstances.read(asked))
        ids, asked["cursor"] = ids + [row["id"] for row in page["instances"]], page["next"]
    assert ids == ["f29", "f3"]


@pytest.mark.parametrize(("key", "shown"), [(b"k" * 16, "SecretError"), (b"x" * 16, UNREADABLE)])
async def test_only_the_key_reveals_an_encrypted_cause(key, shown):
    plain, clock = MemoryStore(), SimpleNamespace(monotonic=lambda: 0)
    await EncryptedStore(plain, AesCipher(b"k" * 16), clock).commit(failed(0, "SecretError"))
    assert await grouped(engine_on(EncryptedStore(plain, AesCipher(key), clock))) == ({shown: 1}, 0)
    assert "Secret" not in repr(await plain.load("f0", tuple(Section)))


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.integers(NOW, 2 * NOW), st.floats(60, requests.MAX_PERIOD_HOURS * 3600))
def test_the_intervals_cover_the_period_and_little_more(now, seconds):
    spans = stats.intervals_of(now, seconds)
    assert 0 <= now - round(seconds * SECOND) - spans.start < spans.length
    assert 0 <= spans.last_instant - now < spans.length
    assert spans.number <= 61
