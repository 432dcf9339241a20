import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from perdure.limits import effective_limit
from perdure_scheduler.limits.shares import Demand, apportion

quick = settings(derandomize=True, deadline=None)
counts = st.integers(0, 200)


@pytest.mark.parametrize(
    ("configured", "replicas", "effective"),
    [(100, 3, 99), (200, 3, 198), (5, 3, 3), (2, 3, 2), (1, 3, 1), (100, 1, 100)],
)
def test_a_limit_is_floor_divided_over_the_schedulers(configured, replicas, effective):
    assert effective_limit(configured, replicas) == effective


@quick
@given(st.integers(1, 10_000), st.integers(1, 9))
def test_the_effective_limit_is_never_zero_and_never_more(configured, replicas):
    assert max(1, configured - replicas + 1) <= effective_limit(configured, replicas) <= configured


@quick
@given(st.integers(1, 300), st.lists(st.builds(Demand, counts, counts, counts), min_size=1))
def test_shares_stay_within_the_limit_waste_nothing_and_are_fair(limit, demands):
    shares = apportion(limit, demands)
    usable = sum(max(demand.wanted, demand.capacity) for demand in demands)
    assert sum(shares) == min(limit, usable)
    for demand, share in zip(demands, shares, strict=True):
        if share < demand.wanted:
            assert max(shares) <= share + 1
            assert all(other <= c.wanted for c, other in zip(demands, shares, strict=True))
