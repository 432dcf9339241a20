"""The structures that let a commit cost the same however much an instance holds."""

from random import Random

import pytest

from perdure_sidecar.core import layered, timers
from perdure_sidecar.core.event_waits import EventWaits
from perdure_sidecar.core.history import History


@pytest.mark.parametrize("seed", range(20))
def test_a_copy_behaves_like_a_dict_and_leaves_its_original_alone(seed, monkeypatch):
    monkeypatch.setattr(layered, "SMALL", 4)
    rng, table, model, earlier = Random(seed), {}, {}, []
    for step in range(300):
        key, choice = rng.randrange(40), rng.random()
        if choice < 0.3:
            earlier.append((table, list(model.items())))
            table = layered.copy_of(table)
        elif choice < 0.55:
            assert table.pop(key, None) == model.pop(key, None)
        elif choice < 0.65 and key not in model:
            table, model = layered.with_first({key: step}, table), {key: step} | model
        else:
            table[key] = model[key] = step
        assert (list(table.items()), len(table)) == (list(model.items()), len(model))
        assert (list(reversed(table)), key in table) == (list(reversed(model)), key in model)
    assert any(isinstance(old, layered.Layered) for old, _ in earlier)
    assert all(list(old.items()) == items for old, items in earlier)


@pytest.mark.parametrize("order", [sorted, lambda times: sorted(times, reverse=True), list])
def test_timers_leave_the_heap_earliest_first(order):
    heap, times = None, order(Random(0).choices(range(500), k=2000))
    for timer_id, at in enumerate(times):
        heap = timers.push(heap, timers.Timer(at, 0, 0), timer_id)
    popped = []
    while heap:
        popped.append((heap.first[0].fire_at, heap.first[1]))
        heap = timers.pop(heap)
    assert popped == sorted((at, timer_id) for timer_id, at in enumerate(times))


@pytest.mark.parametrize("seed", range(20))
def test_an_event_cancels_the_oldest_timeout_of_its_name_unless_one_has_fired_since(seed):
    rng, waits, model = Random(seed), EventWaits(), {}
    for timer_id in range(200):
        name, choice = rng.choice("aAb"), rng.random()
        if choice < 0.5:
            waits.add(timer_id, name)
            model[timer_id] = name.lower(), True
        elif choice < 0.6 and model:
            waits.timed_out(fired := rng.choice(list(model)))
            ended, _ = model.pop(fired)
            model = {i: (n, cancellable and n != ended) for i, (n, cancellable) in model.items()}
        else:
            oldest = next((i for i, (n, _) in model.items() if n == name.lower()), None)
            cancellable = oldest is not None and model.pop(oldest)[1]
            assert waits.event_raised(name) == (oldest if cancellable else None)
        assert [(i, waits.is_cancellable(i)) for i in waits.open] == [
            (i, cancellable) for i, (_, cancellable) in model.items()
        ]


def test_a_history_is_unchanged_by_those_that_extend_it():
    base = History().extended(b"a", 2)
    failed, retried = base.extended(b"b", 1), base.extended(b"c", 1)
    assert [each.since(0) for each in (base, failed, retried)] == [
        [b"a"],
        [b"a", b"b"],
        [b"a", b"c"],
    ]
    assert (base.since(2), retried.since(2)) == ([], [b"c"])
